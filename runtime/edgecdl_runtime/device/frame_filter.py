"""Turn classified frames into statistics, and offer the distinct ones as samples. No I/O."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.device.selection import OVERHEAD, ROLES, Candidate, Claim, Selection
from edgecdl_runtime.device.visits import Visits
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.frames.images import Pixels, Region, encode, shrink
from edgecdl_runtime.frames.thumbnails import CELLS, Gallery, Thumbnail, alike, is_blank, thumbnail
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import Statistics

_REMEMBERED = 2048  # distinct frames that a later one is compared with
_PRIOR = 10  # frames' worth of weight that the bundle has in a class's mean


@dataclass(frozen=True)
class Classified:
    picture: bytes | Image.Image  # whole, since only a few are worth shrinking to a sample
    region: Region
    pixels: Pixels  # as the model saw them
    prediction: Prediction
    classifier: Classifier
    uptime: float

    @property
    def memory(self) -> int:
        """The bytes that its picture takes."""
        picture = self.picture
        return len(picture) if isinstance(picture, bytes) else 4 * picture.width * picture.height


class FrameFilter:
    """For the frames of one model."""

    def __init__(self, card: Card, samples: Iterable[Candidate]) -> None:
        """It starts out knowing this model's `samples`, so a restart makes no frame new again."""
        self.card = card
        self._labels = {name: number for number, name in enumerate(card.classes)}
        self._seen = Gallery(_REMEMBERED)
        self._scene = np.zeros(CELLS, np.int16)
        self._visits = Visits()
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
                self._visits.end()
            elif alike(cells, self._scene):
                frozen += 1
            else:
                distinct[index] = is_new = not self._seen.has(cells)
                if is_new:
                    self._seen.add(cells)
                visit = self._visits.of(cells, self._scene, frame.uptime, is_new=is_new)
                self._scene = cells
                self._offer(frame, cells, visit, selection, recent)
        model, classes = self.card.gmm.model, len(self.card.classes)
        embeddings = np.stack([frame.prediction.embedding for frame in frames])
        labels = np.array([self._labels[frame.prediction.label] for frame in frames])
        fresh = Gmm.fit(model, embeddings[distinct], labels[distinct], classes)
        every = Gmm.fit(model, embeddings, labels, classes)
        return Statistics(
            frames=every, distinct=fresh.counts, blank=blank, frozen=frozen, recent=fresh, peak=0
        )

    def _offer(
        self,
        frame: Classified,
        cells: Thumbnail,
        visit: str,
        selection: Selection,
        recent: Gmm | None,
    ) -> None:
        claim = self._claim(frame.prediction, cells, recent)
        if selection.wants(claim, cells):
            image = encode(shrink(frame.picture, self.card.image_size, frame.region))
            key, size = hashlib.sha256(image).digest(), len(image) + OVERHEAD
            selection.offer(
                Candidate(key, claim, self.card.gmm.model, cells, size, visit, image=image)
            )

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
