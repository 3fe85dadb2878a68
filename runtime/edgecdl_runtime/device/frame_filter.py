"""Turn classified frames into statistics, and offer the distinct ones as samples. No I/O."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.device.selection import OVERHEAD, ROLES, Candidate, Claim, Selection
from edgecdl_runtime.device.visits import Visits
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.frames.images import Detached, Pixels, Region, encode, shrink
from edgecdl_runtime.frames.regions import Corners
from edgecdl_runtime.frames.thumbnails import CELLS, Gallery, Thumbnail, alike, is_blank, thumbnail
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import Statistics

_REMEMBERED = 2048  # distinct frames that a later one is compared with
_BOXES = 1024  # whose last scene is remembered; a detector's are ever new
_PRIOR = 10  # frames' worth of weight that the bundle has in a class's mean


@dataclass(frozen=True)
class Classified:
    picture: Detached  # whole, since only a few are worth shrinking to a sample
    region: Region
    pixels: Pixels  # as the model saw them
    prediction: Prediction
    classifier: Classifier
    uptime: float
    camera: str
    box: Corners | None  # that the picture was cut from

    @property
    def memory(self) -> int:
        """The bytes that its picture takes, at the most."""
        picture = self.picture
        return len(picture) if isinstance(picture, bytes) else 4 * picture.width * picture.height


@dataclass
class _Scene:
    """What a camera, or one box of its frames, showed last."""

    pixels: int | None = None  # their checksum
    cells: Thumbnail = field(
        default_factory=lambda: np.zeros(CELLS, np.int16)
    )  # at the last change
    label: str = ""
    visits: Visits = field(default_factory=Visits)


class FrameFilter:
    """For the frames of one camera and one model."""

    def __init__(self, card: Card, samples: Iterable[Candidate]) -> None:
        """It starts out knowing this model's `samples`, so a restart makes no frame new again."""
        self.card = card
        self._labels = {name: number for number, name in enumerate(card.classes)}
        self._seen = Gallery(_REMEMBERED)
        self._scene_of = lru_cache(_BOXES)(lambda box: _Scene())
        for sample in samples:
            if sample.model == card.gmm.model:
                self._seen.add(sample.cells, sample.claim.label)

    def sift(
        self, frames: Sequence[Classified], selection: Selection, recent: Gmm | None
    ) -> Statistics:
        """Return the frames' statistics; `recent` describes the distinct frames before them."""
        blank, frozen, distinct = 0, 0, np.zeros(len(frames), bool)
        for index, frame in enumerate(frames):
            scene, checksum = self._scene_of(frame.box), zlib.crc32(frame.pixels.data)
            if is_blank(frame.pixels):
                blank += 1
                scene.visits.end()
            elif checksum == scene.pixels:
                frozen += 1  # a live sensor has noise, however still its scene
            else:
                distinct[index] = self._take(frame, scene, selection, recent)
            scene.pixels = checksum
        model, classes = self.card.gmm.model, len(self.card.classes)
        embeddings = np.stack([frame.prediction.embedding for frame in frames])
        labels = np.array([self._labels[frame.prediction.label] for frame in frames])
        fresh = Gmm.fit(model, embeddings[distinct], labels[distinct], classes)
        every = Gmm.fit(model, embeddings, labels, classes)
        return Statistics(
            frames=every, distinct=fresh.counts, blank=blank, frozen=frozen, recent=fresh, peak=0
        )

    def _take(
        self, frame: Classified, scene: _Scene, selection: Selection, recent: Gmm | None
    ) -> bool:
        """Offer a frame in which something has changed. Return whether it is distinct."""
        cells, label = thumbnail(frame.pixels), frame.prediction.label
        if label == scene.label and alike(cells, scene.cells):
            return False
        is_new = self._seen.admit(cells, label)
        visit = scene.visits.of(cells, scene.cells, frame.uptime, is_new=is_new)
        scene.cells, scene.label = cells, label
        claim = self._claim(frame, cells, recent)
        if selection.wants(claim, cells):
            image = encode(shrink(frame.picture, self.card.image_size, frame.region))
            key, size = hashlib.sha256(image).digest(), len(image) + OVERHEAD
            selection.offer(
                Candidate(key, claim, self.card.gmm.model, cells, size, visit, image=image)
            )
        return is_new

    def _claim(self, frame: Classified, cells: Thumbnail, recent: Gmm | None) -> Claim:
        """A frame's content draws its role. A typical one is near the stream's class mean."""
        draw, turn = divmod(zlib.crc32(cells.tobytes()), len(ROLES))
        prediction = frame.prediction
        label = self._labels[prediction.label]
        mean = _PRIOR * self.card.gmm.means[label]
        if recent:
            mean = mean + recent.counts[label] * recent.means[label]
        distance = 1 - prediction.embedding @ mean / (np.linalg.norm(mean) + 1e-12)
        scores = (distance, prediction.confidence, draw)
        return Claim(prediction.label, ROLES[turn], float(scores[turn]), frame.camera)
