"""What every kind of round works on, and the steps that they share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from edgecdl.config import Config
from edgecdl.data.sets import Labelled
from edgecdl.model.backbone import Weights
from edgecdl.rounds import edits, evidence
from edgecdl.rounds.gate import GuardEvidence
from edgecdl.rounds.history import Accuracy, Edit
from edgecdl.rounds.request import Request
from edgecdl.rounds.sets import Replay, Sets
from edgecdl.rounds.state import State

ALL_HELD_OUT = "every image is held out with the guard set; supply them together with others"


@dataclass(frozen=True)
class Outcome:
    """If there are reasons, the gate has refused the state, which must then be dropped."""

    config: Config  # that it ran with
    trained: int = 0
    held_out: int = 0  # guard and held-back images, with their like, and what the method left out
    guard_accuracy: Accuracy = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    new_classes: list[str] = field(default_factory=list)
    edit: Edit = field(default_factory=dict)


@dataclass(frozen=True)
class Candidate:
    """Version `number` in the making. A round updates its state and its catalogue in place."""

    number: int
    parent: int | None
    request: Request
    state: State
    sets: Sets
    pretrained: Weights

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
        return replay

    def guards(self) -> Mapping[str, Labelled]:
        """Return each domain's guard set, having noted the predictions that are to be matched."""
        guards = self.sets.guards()
        evidence.note_best(self.state, guards, self.request.config.gate.enabled)
        return guards

    def accuracy(self, guards: Sequence[GuardEvidence]) -> Accuracy:
        measured = {found.domain: float((found.now == found.truth).mean()) for found in guards}
        return dict.fromkeys(self.state.domains) | measured
