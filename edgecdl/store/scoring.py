"""Score a version on a listing."""

from pathlib import Path

from edgecdl.data.sets import Images
from edgecdl.model.evaluation import Evaluation, score
from edgecdl.model.inference import choose_device, logits_of
from edgecdl.store import states
from edgecdl.store.inputs import read_entries
from edgecdl.store.layout import Store


def evaluate(store: Store, data: Path, version: int, device: str | None) -> Evaluation:
    """The images do not enter the library."""
    model = states.load(store.versions, version).model.to(choose_device(device))
    classes, pictures = model.head.classes, store.pictures()
    found, unreadable = read_entries(data, classes, pictures, keep=False)
    best = logits_of(model, Images.at(pictures, (key for key, _ in found))).softmax(1).max(1)
    names = (classes[label] for label in best.indices.tolist())
    predicted = list(zip(names, best.values.tolist(), strict=True))
    return score(classes, [entry for _, entry in found], predicted, unreadable)
