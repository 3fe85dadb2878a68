"""What every kind of round works on, and the steps that they share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from edgecdl.config import Config
from edgecdl.data.arrivals import NO_GROUP
from edgecdl.data.sets import Labelled
from edgecdl.methods import ranks
from edgecdl.methods.jobs import Job
from edgecdl.model.backbone import Weights
from edgecdl.model.inference import logits_of
from edgecdl.model.intervals import Estimate, independent_count
from edgecdl.model.teacher import Teacher
from edgecdl.rounds import edits, evidence
from edgecdl.rounds.gate import GuardEvidence
from edgecdl.rounds.history import Edit, Effect
from edgecdl.rounds.request import Request
from edgecdl.rounds.sets import Replay, Sets
from edgecdl.rounds.state import State
from edgecdl.rounds.teaching import Teaching

ALL_HELD_OUT = "every image is held out with the guard set; supply them together with others"


@dataclass(frozen=True)
class Outcome:
    """If there are reasons, the gate has refused the state, which must then be dropped."""

    config: Config  # that it ran with
    trained: int = 0
    held_out: int = 0  # guard and held-back images, with their like, and foreign ones
    guard: dict[str, Estimate | None] = field(default_factory=dict)  # accuracy, by domain
    reasons: list[str] = field(default_factory=list)
    new_classes: list[str] = field(default_factory=list)
    edit: Edit = field(default_factory=dict)
    teacher: str | None = None
    needs_labels: bool = False
    effect: Effect | None = None


@dataclass(frozen=True)
class Candidate:
    """Version `number` in the making. A round updates its state and its catalogue in place."""

    number: int
    parent: int | None
    request: Request
    state: State
    sets: Sets
    pretrained: Weights
    load_teacher: Callable[[], Teacher]

    def take_number(self, edit: Edit) -> None:
        """Apply an edit of the classes, and from now on read labels as the new version will."""
        catalogue = self.sets.catalogue
        catalogue.naming = catalogue.naming.child(self.number, edit)
        if edit:
            edits.apply(self.state, edit)

    def replay(self, without: Collection[int] = ()) -> Replay:
        """Draw the round's replay set. The version comes to know each domain that is in it."""
        seed = f"{self.request.seed} {self.parent}"  # so that successive rounds draw other images
        replay = self.sets.replay(self.request.config.memory, seed, without)
        for name in filter(None, dict.fromkeys([*replay.domains, self.request.domain])):
            self.state.domains.setdefault(name, {})
        return replace(replay, data=self._no_surer(replay))

    def teaching(self) -> Teaching:
        teacher = self.load_teacher().to(self.request.device)
        return Teaching(teacher, self.sets, self.request.config)

    def train(self, method: Callable[[Job], None], job: Job) -> None:
        """A method sees plain logits. The candidate is calibrated again if it is accepted."""
        self.state.model.head.temperature = 1.0
        ranks.run(method, job, self.request.seed)

    def guards(self) -> Mapping[str, Labelled]:
        """Return each domain's guard set, having noted the predictions that are to be matched."""
        guards = self.sets.guards()
        evidence.note_best(self.state, guards, self.request.config.gate.enabled)
        return guards

    def accuracy(self, guards: Sequence[GuardEvidence]) -> dict[str, Estimate | None]:
        """The images of a group count as one, since they tend to be right or wrong together."""
        measured: dict[str, Estimate | None] = dict.fromkeys(self.state.domains)
        sets = self.sets.guards()
        for found in guards:
            items = self.sets.items(sets[found.domain].images)
            worth = independent_count(-i.key if i.group == NO_GROUP else i.group for i in items)
            share = float((found.now == found.truth).mean())
            measured[found.domain] = Estimate.of(share, len(items), worth)
        return measured

    def _no_surer(self, replay: Replay) -> Labelled:
        """A model's label is replayed only as surely as the model is now, or errors harden."""
        guessed, confidence = replay.data[~replay.by_person], replay.by_person.float()
        if len(guessed):
            probabilities = logits_of(self.state.model, guessed.images).softmax(1)
            confidence[~replay.by_person] = probabilities.amax(1)
        return replace(replay.data, confidence=confidence)
