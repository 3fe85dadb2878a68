"""What the page shows of the current model, measured on the images that the project keeps."""

import base64
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import confusion_matrix
from torch import Tensor

from edgecdl.model.inference import classify, embed_all, logits_from
from edgecdl.project import Project
from edgecdl.report.charts import Map, class_map
from edgecdl.rounds.history import Version
from edgecdl.rounds.sets import Sets
from edgecdl.rounds.state import State
from edgecdl.store import states
from edgecdl_runtime.frames.images import encode, prepare
from edgecdl_runtime.statistics.gmm import Floats

_MATRIX_CLASSES = 20
_MAP_CLASSES = 12
_MAP_IMAGES = 400
_MISTAKES = 24
_THUMBNAIL = 112


@dataclass(frozen=True)
class Mistake:
    jpeg: str  # base64
    truth: str
    predicted: str


@dataclass(frozen=True)
class Confusion:
    classes: list[str]  # those with the most mistakes, if there are too many
    counts: list[list[int]]  # rows are true classes
    totals: list[int]
    left_out: int  # classes
    mistakes: list[Mistake]


@dataclass(frozen=True)
class Shift:
    """Where one round moved its domain's images."""

    version: Version
    classes: list[str]
    colours: list[int]  # each image's class, as the later version predicts it
    before: Map
    after: Map


def confusion(state: State, sets: Sets, *, images: bool) -> Confusion | None:
    guard, names = sets.guard(), state.model.head.classes
    if not len(guard):
        return None
    predicted = classify(state.model, guard.images)
    counts = confusion_matrix(guard.labels, predicted, labels=np.arange(len(names)))
    errors = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MATRIX_CLASSES])
    mistakes = []
    for index in (predicted != guard.labels).nonzero()[: _MISTAKES * images, 0].tolist():
        jpeg = encode(prepare(guard.images[index : index + 1].pixels()[0].numpy(), _THUMBNAIL))
        truth, given = names[guard.labels[index]], names[predicted[index]]
        mistakes.append(Mistake(base64.b64encode(jpeg).decode(), truth, given))
    return Confusion(
        classes=[names[label] for label in shown],
        counts=counts[np.ix_(shown, shown)].tolist(),
        totals=counts.sum(1)[shown].tolist(),
        left_out=len(names) - len(shown),
        mistakes=mistakes,
    )


def last_shift(project: Project, state: State, sets: Sets) -> Shift | None:
    """Return it for the round that made the current weights, if its parent is still whole."""
    version = project.versions.record(project.existing())
    while version.round.kind == "verify" and version.parent:
        version = project.versions.record(version.parent)
    if version.parent is None or project.versions.is_pruned(version.parent):
        return None
    if version.round.edit:  # its classes are not its parent's
        return None
    earlier, domain = states.load(project.versions, version.parent), version.round.domain
    own = [item for item in sets.catalogue if item.domain == domain and item.role != "waiting"]
    images = sets.images(sorted(own, key=lambda item: item.role == "replay"))[:_MAP_IMAGES]
    after = embed_all(state.model, images)
    labels = logits_from(state.model, after).argmax(1).numpy()
    shared = len(earlier.model.head.classes)
    frequent = np.argsort(-np.bincount(labels, minlength=shared)[:shared], kind="stable")
    classes = np.sort(frequent[:_MAP_CLASSES])
    if not (kept := np.isin(labels, classes)).any():
        return None
    before = embed_all(earlier.model.to(state.model.device), images)
    return Shift(
        version=version,
        classes=[state.model.head.classes[label] for label in classes],
        colours=np.searchsorted(classes, labels[kept]).tolist(),
        before=_map(earlier, classes, before[torch.from_numpy(kept)]),
        after=_map(state, classes, after[torch.from_numpy(kept)]),
    )


def _map(state: State, classes: NDArray[np.int64], embeddings: Tensor) -> Map:
    def head(points: Floats) -> Floats:
        logits: Floats = logits_from(state.model, torch.tensor(points).float()).numpy()
        return logits

    return class_map(state.known()[0], classes, embeddings.cpu().numpy(), head)
