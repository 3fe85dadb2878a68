"""One round of any kind: hold images out, train, measure, ask the gate, consolidate.

Invariants:

- No round trains on a guard image, on its near-duplicates or on its group.
- A refused round leaves its images and their new labels in the catalogue, waiting. Only answers
  change a label that rounds rely on all the same, and those to random questions join the guard set.
- No round trains on an unlabelled image that the teacher finds foreign.
"""

from edgecdl.data.sets import Images, Labelled
from edgecdl.model.inference import embed_all
from edgecdl.rounds import evidence
from edgecdl.rounds.candidate import Candidate, Outcome
from edgecdl.rounds.consolidation import consolidate
from edgecdl.rounds.field import Field
from edgecdl.rounds.labelled import learn
from edgecdl.rounds.sets import Sets
from edgecdl.rounds.unlabelled import adapt
from edgecdl_runtime.errors import InputError


def run(candidate: Candidate, images: Images, field: Field) -> Outcome:
    """The `images` are in the catalogue already."""
    state, catalogue = candidate.state, candidate.sets.catalogue
    remembered = {item.domain for item in catalogue}  # the others have been forgotten
    state.domains = {name: best for name, best in state.domains.items() if name in remembered}
    _guard_random_answers(candidate.sets)
    items, naming = dict(catalogue.items), catalogue.naming
    if candidate.request.kind == "learn":
        outcome = learn(candidate, images)
    elif candidate.request.kind == "adapt":
        outcome = adapt(candidate, images, field)
    else:
        outcome = _edit(candidate)
    if outcome.reasons:
        catalogue.items, catalogue.naming = items, naming
        if not candidate.request.answers:  # a person has looked at each of those images again
            catalogue.restore_those_in_use()
    elif candidate.request.kind == "learn":
        catalogue.note_taught()
    return outcome


def _guard_random_answers(sets: Sets) -> None:
    """They are a fair sample of their domain. One of a new class is needed for training."""
    catalogue = sets.catalogue
    drawn = [item for item in catalogue if item.asked == "random" and item.role == "waiting"]
    answers = sets.labelled(item for item in drawn if catalogue.read(item).by_person).images
    catalogue.update(answers[~sets.trained_on(answers)].keys.tolist(), role="guard")


def _edit(candidate: Candidate) -> Outcome:
    """A new name changes no number. With fewer classes, the GMM and its limits are refitted."""
    state, sets, request = candidate.state, candidate.sets, candidate.request
    count = len(state.model.head.classes)
    candidate.take_number(request.edit)
    if len(state.model.head.classes) < 2:
        raise InputError("a model needs at least two classes, and this would leave fewer")
    if len(state.model.head.classes) < count:
        none = Labelled(images := sets.images([]), images.keys)
        consolidate(state, sets, "", none, embed_all(state.model, images), candidate.replay())
    accuracy = candidate.accuracy(evidence.on_guard(state, sets.guards()))
    return Outcome(request.config, guard=accuracy, edit=request.edit)
