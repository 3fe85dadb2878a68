"""Recognise pictures again, after they have been resized or compressed. Needs no torch.

Two files are copies of one picture if they are near-duplicates, and no small block of their pixels
differs by more than compression explains. So a frame is not a copy of one that lacks its defect.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from edgecdl.data.pictures import Pictures
from edgecdl_runtime.frames.images import Pixels, prepare, shrink
from edgecdl_runtime.frames.thumbnails import TOLERANCE, alike, thumbnail

_BLOCK = 4  # pixels to a side, at the model's size
_SAME = 6  # levels out of 255
_ROUGHLY = 3 * TOLERANCE  # thumbnails of two decodings of one picture lie well within this


class Copies:
    """An index of some `pictures` that were read to be kept."""

    def __init__(self, pictures: Pictures, keys: Sequence[int]) -> None:
        self._pictures, self._keys = pictures, keys
        self._tree: KDTree = KDTree(pictures.thumbnails(keys))

    def may_be(self, thumbnails: NDArray[np.int16]) -> NDArray[np.bool_]:
        """Return which of these thumbnails (N, CELLS) are worth a look with `of`."""
        distances, _ = self._tree.query(thumbnails, p=np.inf, distance_upper_bound=_ROUGHLY)
        near: NDArray[np.bool_] = np.isfinite(distances)
        return near

    def of(self, file: bytes) -> set[int]:
        """Return the keys of the indexed pictures that an image file is a copy of."""
        pixels = self._decoded(file)
        near = self._tree.query_ball_point(thumbnail(pixels), _ROUGHLY, p=np.inf)
        keys = (self._keys[index] for index in near)
        return {key for key in keys if _same(pixels, self._decoded(self._pictures.file(key)))}

    def _decoded(self, file: bytes) -> Pixels:
        """Take every format the same way, through the size at which pictures are kept."""
        return prepare(shrink(file, self._pictures.size), self._pictures.size)


def _same(first: Pixels, second: Pixels) -> bool:
    blocks = [np.asarray(Image.fromarray(part).reduce(_BLOCK), int) for part in (first, second)]
    is_close = np.abs(blocks[0] - blocks[1]).max() <= _SAME
    return bool(is_close) and alike(thumbnail(first), thumbnail(second))
