"""Score predictions against labelled images. Needs no torch, so it also runs on a device."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgecdl.data.listing import Entry, new_classes, read_listing
from edgecdl.data.listing.pictures import pictures_of
from edgecdl.model.intervals import Estimate, independent_count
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
    interval: tuple[float, float]  # of `accuracy`, at 90%; a group's images count as one
    calibration_error: float  # the mean gap between confidence and accuracy, in ten bins (ECE)

    @property
    def estimate(self) -> Estimate:
        low, high = self.interval
        return Estimate(value=self.accuracy, low=low, high=high, count=self.count)


def score(
    classes: Sequence[str],
    entries: Sequence[Entry],
    predicted: Sequence[tuple[str, float]],
    unreadable: int,
) -> Evaluation:
    """Take each image's predicted class and confidence. A class that the model lacks is wrong."""
    labels = [entry.label for entry in entries]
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
    for label, (prediction, _) in zip(labels, predicted, strict=True):
        confusion[index[label], index[prediction]] += 1
    totals, hits = confusion.sum(1), confusion.diagonal()
    per_class = {names[row]: float(hits[row] / totals[row]) for row in np.flatnonzero(totals)}
    right = np.array(labels) == np.array([name for name, _ in predicted])
    confidence = np.array([share for _, share in predicted])
    gaps = np.bincount(np.minimum(10 * confidence, 9).astype(int), confidence - right)
    worth = independent_count(entry.group or row for row, entry in enumerate(entries))
    found = Estimate.of(float(right.mean()), len(labels), worth)
    return Evaluation(
        accuracy=found.value,
        balanced_accuracy=float(np.mean(list(per_class.values()))),
        count=len(labels),
        per_class=per_class,
        classes=names,
        confusion=confusion.tolist(),
        unreadable=unreadable,
        interval=(found.low, found.high),
        calibration_error=round(float(np.abs(gaps).sum() / len(labels)), 3),
    )


def evaluate_export(model: Path, data: Path, backend: BackendName = "auto") -> Evaluation:
    """Score an exported model, run as a device would run it."""
    classifier = Classifier.for_many(model, backend)
    entries = read_listing(data, classifier.card.classes)
    readable, predicted = [], []
    results = classifier.predict_all(pictures_of(entries))
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, ImageError):
            _log.warning("skipped %s: %s", entry.path, result)
        else:
            predicted.append((result.label, result.confidence))
            readable.append(entry)
    return score(classifier.card.classes, readable, predicted, len(entries) - len(readable))
