"""One camera's regions, classified frame by frame."""

from collections.abc import Callable
from heapq import nsmallest

from PIL import Image

from edgecdl_runtime.classifier import Prediction
from edgecdl_runtime.device.run import Device
from edgecdl_runtime.device.settings import Camera
from edgecdl_runtime.frames.images import Picture, box_of, prepare, upright
from edgecdl_runtime.frames.regions import Corners
from edgecdl_runtime.frames.sources import is_live
from edgecdl_runtime.frames.thumbnails import Thumbnail, alike, thumbnail

IN_TURN = 8  # of a live camera's regions that look unchanged, so many are classified in each frame


class View:
    def __init__(
        self, device: Device, name: str, camera: Camera, is_settled: Callable[[str, str], bool]
    ) -> None:
        """`is_settled` tells whether a camera's region has the label of its last event."""
        self._device, self._name, self._regions = device, name, camera.regions
        self._takes_turns = is_live(camera.source) and len(camera.regions) > IN_TURN
        self._takes_turns &= not device.settings.events.instant  # its mark may look like no change
        self._is_settled, self._frames = is_settled, 0
        self._classified: dict[str, tuple[int, Thumbnail]] = {}  # when, and how it looked

    def classify(self, picture: Picture) -> dict[str | None, Prediction]:
        """Return predictions by region; a camera with no regions has one, under None."""
        if not self._regions:
            return {None: self._device.predict(picture, camera=self._name)}
        image = upright(picture)
        boxes = {name: box_of(region, image.size) for name, region in self._regions.items()}
        due = self._due(image, boxes) if self._takes_turns else list(boxes)
        found = self._device.predict_regions(image, [boxes[n] for n in due], camera=self._name)
        return dict(zip(due, found, strict=True))

    def _due(self, image: Image.Image, boxes: dict[str, Corners]) -> list[str]:
        """Regions that have changed, or may be changing, never wait behind those that have not."""
        size, known = self._device.classifier.card.image_size, self._classified
        looks = {name: thumbnail(prepare(image.crop(box), size)) for name, box in boxes.items()}
        still = [
            name
            for name in known
            if self._is_settled(self._name, name) and alike(looks[name], known[name][1])
        ]
        resting = set(still) - set(nsmallest(IN_TURN, still, lambda name: known[name][0]))
        due = [name for name in boxes if name not in resting]
        self._frames += 1
        known |= {name: (self._frames, looks[name]) for name in due}
        return due
