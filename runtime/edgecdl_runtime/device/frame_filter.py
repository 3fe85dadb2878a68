"""Turn classified frames into statistics, and offer the distinct ones as samples. No I/O."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.device.selection import OVERHEAD, ROLES, Claim, Sample, Selection
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.frames.images import Pixels, encode
from edgecdl_runtime.frames.thumbnails import CELLS, Gallery, Thumbnail, alike, is_blank, thumbnail
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import Statistics

_REMEMBERED = 2048  # distinct frames that a later one is compared with
_PRIOR = 10  # frames' worth of weight that the bundle has in a class's mean


@dataclass(frozen=True)
class Classified:
    pixels: Pixels
    prediction: Prediction
    classifier: Classifier


class FrameFilter:
    """For the frames of one model."""

    def __init__(self, card: Card, samples: Iterable[Sample]) -> None:
        """It starts out knowing this model's `samples`, so a restart makes no frame new again."""
        self.card = card
        self._labels = {name: number for number, name in enumerate(card.classes)}
        self._seen = Gallery(_REMEMBERED)
        self._scene = np.zeros(CELLS, np.int16)
        for sample in samples:
            if sample.model == card.gmm.model:
                self._seen.add(sample.cells)

    def sift(
        self, frames: Sequence[Classified], selection: Selection, recent: Gmm | None
    ) -> Statistics:
        """Return the frames' statistics; `recent` describes the distinct frames before them."""
        blank, frozen, distinct = 0, 0, np.zeros(len(frames), bool)
        for index, frame in enumerate(frames):
            cells = thumbnail(frame.pixels)
            if is_blank(cells):
                blank += 1
            elif alike(cells, self._scene):
                frozen += 1
            else:
                self._scene = cells
                if not self._seen.has(cells):
                    self._seen.add(cells)
                    distinct[index] = True
                self._offer(frame, cells, selection, recent)
        model, classes = self.card.gmm.model, len(self.card.classes)
        embeddings = np.stack([frame.prediction.embedding for frame in frames])
        labels = np.array([self._labels[frame.prediction.label] for frame in frames])
        fresh = Gmm.fit(model, embeddings[distinct], labels[distinct], classes)
        every = Gmm.fit(model, embeddings, labels, classes)
        return Statistics(
            frames=every, distinct=fresh.counts, blank=blank, frozen=frozen, recent=fresh, peak=0
        )

    def _offer(
        self, frame: Classified, cells: Thumbnail, selection: Selection, recent: Gmm | None
    ) -> None:
        claim = self._claim(frame.prediction, cells, recent)
        if selection.wants(claim, cells):
            image = encode(frame.pixels)
            key, size = hashlib.sha256(image).digest(), len(image) + OVERHEAD
            selection.offer(Sample(key, claim, self.card.gmm.model, cells, size, image=image))

    def _claim(self, prediction: Prediction, cells: Thumbnail, recent: Gmm | None) -> Claim:
        """A frame's content draws its role. A typical one is near the stream's class mean."""
        draw, turn = divmod(zlib.crc32(cells.tobytes()), len(ROLES))
        label = self._labels[prediction.label]
        mean = _PRIOR * self.card.gmm.means[label]
        if recent:
            mean = mean + recent.counts[label] * recent.means[label]
        distance = 1 - prediction.embedding @ mean / (np.linalg.norm(mean) + 1e-12)
        scores = (distance, prediction.confidence, draw)
        return Claim(prediction.label, ROLES[turn], float(scores[turn]))
