"""Bound the memory of all requests together: the heavy ones take turns, in one thread.

A small file can decode to hundreds of megabytes, and JSON parses to thirty times its size. One
thread also reuses one heap, where each of several would keep its own peak.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from edgecdl_runtime.classifier import Prediction
from edgecdl_runtime.device import Device
from edgecdl_runtime.errors import ImageError
from edgecdl_runtime.frames.images import Picture, size_of
from edgecdl_runtime.server.metrics import Metrics

MAX_PIXELS = 50_000_000
_MAX_WEBP_PIXELS = 20_000_000  # its decoder holds five copies
_MAX_SIDE = 65_535  # resizing takes memory by the side, too
_LIGHT_PIXELS = 2_200_000  # 1080p
_LIGHT_BYTES = 2**20
_JPEG, _JPEG_SAVING = b"\xff\xd8", 4  # it is decoded at a fraction of its size

_T = TypeVar("_T")


class Lanes:
    def __init__(self, device: Device, metrics: Metrics) -> None:
        self._device, self._metrics, self._heavy = device, metrics, ThreadPoolExecutor(1)

    def parse(self, size: int, parse: Callable[[], _T]) -> _T:
        """Take the bytes of a request's JSON."""
        return parse() if size <= _LIGHT_BYTES else self._heavy.submit(parse).result()

    def predict(self, picture: Picture, camera: str | None) -> Prediction:
        if not isinstance(picture, bytes):
            return self._metrics.predict(picture, camera)
        width, height = size_of(
            picture, _MAX_WEBP_PIXELS if picture[8:12] == b"WEBP" else MAX_PIXELS
        )
        if max(width, height) > _MAX_SIDE:
            raise ImageError(f"the image has a side of over {_MAX_SIDE:,} pixels; scale it down")
        if width * height <= _LIGHT_PIXELS * (_JPEG_SAVING if picture.startswith(_JPEG) else 1):
            return self._metrics.predict(picture, camera)
        return self._heavy.submit(self._predict_and_sift, picture, camera).result()

    def _predict_and_sift(self, picture: bytes, camera: str | None) -> Prediction:
        """The buffer decodes it again for a sample, and that must not overlap the next."""
        prediction = self._metrics.predict(picture, camera)
        self._device.sift()
        return prediction
