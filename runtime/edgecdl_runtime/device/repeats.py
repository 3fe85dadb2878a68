"""Answer for a picture that has not changed, without running the model again. No I/O.

A place is a camera, or one box of its frames. Its last prediction is repeated while its picture
differs by noise alone from the one that was classified. A model can learn marks that are fainter
than noise, so each place is also classified now and then, whatever it shows.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.frames.images import Pixels

TURN = 32  # a place is classified at least once in so many frames
_CODEC = 12  # levels by which a key frame moves single pixels
_PEAK = 8  # times the mean difference. That is 6.4 σ, which normal noise does not reach
_NOISIEST = 8  # levels of mean difference; more is another texture
_CELL, _FLICKER = 8, 5  # pixels along a side; levels by which such a cell's mean may move
_MEMORY = 64 * 2**20  # bytes of pictures, over all places


def differ_by_noise(first: Pixels, second: Pixels) -> bool:
    """Whether the difference is slight, no pixel stands out, and no cell has another colour."""
    gaps = np.maximum(first, second) - np.minimum(first, second)
    if (peak := gaps.max()) > _CODEC and not peak / _PEAK <= gaps.mean() <= _NOISIEST:
        return False
    if peak <= _FLICKER:
        return True
    side = len(first) // _CELL * _CELL
    signed = np.subtract(first[:side, :side], second[:side, :side], dtype=np.int16)
    bands = signed.reshape(-1, _CELL, side, 3).sum(1, np.int16)
    cells = bands.swapaxes(0, 1).reshape(-1, _CELL, 3 * len(bands)).sum(1, np.int16)
    return bool(np.abs(cells).max() <= _FLICKER * _CELL**2)


@dataclass(frozen=True)
class _Place:
    pixels: Pixels  # that were classified last
    prediction: Prediction
    clock: int  # counts its frames; places start apart, so that their turns are spread

    def answers_for(self, image: Pixels) -> bool:
        return (self.clock + 1) % TURN > 0 and differ_by_noise(self.pixels, image)


class Repeats:
    """For one model. Threads may share it."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self._places: OrderedDict[Hashable, _Place] = OrderedDict()
        self._most = _MEMORY // (3 * classifier.card.image_size**2)
        self._starts, self._lock = count(), threading.Lock()

    def classify(
        self, images: Sequence[Pixels], names: Sequence[Hashable]
    ) -> tuple[list[Prediction], bool]:
        """Take prepared images and their places' names. Also return whether the model ran."""
        known = {n: place for n, name in enumerate(names) if (place := self._places.get(name))}
        due = [
            n for n, image in enumerate(images) if not (n in known and known[n].answers_for(image))
        ]
        for n, found in zip(due, self.classifier.classify([images[n] for n in due]), strict=True):
            known[n] = _Place(
                images[n], found, known[n].clock if n in known else next(self._starts)
            )
        with self._lock:
            for n, name in enumerate(names):
                self._places[name] = replace(known[n], clock=known[n].clock + 1)
                self._places.move_to_end(name)
            while len(self._places) > self._most:
                self._places.popitem(last=False)
        return [known[n].prediction for n in range(len(images))], bool(due)
