"""Score predictions against labelled images. Needs no torch, so it also runs on a device."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgecdl.data.listing import new_classes, read_listing
from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.classifier import Classifier
from edgecdl_runtime.errors import ImageError, InputError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    balanced_accuracy: float  # the mean of `per_class`
    count: int
    per_class: dict[str, float]  # for the classes that the images have
    classes: list[str]  # the order of `confusion`
    confusion: list[list[int]]  # rows are true classes, columns predicted ones
    unreadable: int


def score(
    classes: Sequence[str], labels: Sequence[str], predicted: Sequence[str], unreadable: int
) -> Evaluation:
    """Compare labels by name. Images of a class that the model lacks count as wrong."""
    if not set(labels) & set(classes):
        raise InputError(
            f"no readable image has one of the model's classes ({', '.join(classes[:5])}, …); "
            "name the folder that holds the class folders"
        )
    if foreign := new_classes(labels, classes):
        _log.warning("the model has no class %s; those images count as wrong", ", ".join(foreign))
    names = [*classes, *foreign]
    index = {name: number for number, name in enumerate(names)}
    confusion = np.zeros((len(names), len(names)), int)
    for label, prediction in zip(labels, predicted, strict=True):
        confusion[index[label], index[prediction]] += 1
    totals, hits = confusion.sum(1), confusion.diagonal()
    per_class = {names[row]: float(hits[row] / totals[row]) for row in np.flatnonzero(totals)}
    return Evaluation(
        accuracy=float(hits.sum() / totals.sum()),
        balanced_accuracy=float(np.mean(list(per_class.values()))),
        count=len(labels),
        per_class=per_class,
        classes=names,
        confusion=confusion.tolist(),
        unreadable=unreadable,
    )


def evaluate_export(model: Path, data: Path, backend: BackendName = "auto") -> Evaluation:
    """Score an exported model, run as a device would run it."""
    classifier = Classifier.for_many(model, backend)
    entries = read_listing(data, classifier.card.classes)
    labels, predicted = [], []
    results = classifier.predict_all(entry.path for entry in entries)
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, ImageError):
            _log.warning("skipped %s: %s", entry.path, result)
        else:
            predicted.append(result.label)
            labels.append(entry.label)
    return score(classifier.card.classes, labels, predicted, len(entries) - len(labels))
