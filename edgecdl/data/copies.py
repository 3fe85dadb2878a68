"""Recognise pictures again, after they have been resized or compressed. Needs no torch.

Two files are compared on a coarse grid, where compression's errors cancel and a small mark does
not. Their gap is the largest difference in any cell.
"""

import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from edgecdl.data.pictures import Pictures, png
from edgecdl_runtime.frames.images import prepare
from edgecdl_runtime.frames.thumbnails import COLOURS, thumbnail

SAME = 4  # levels out of 255. A fixed camera's different frames begin just above this
SIMILAR = 16  # the most that a rough copy differs by
_GRID = 32  # cells to a side, each of at least two pixels
_COLOUR_CELL = 4  # cells to a side that share a colour, which codecs keep less exactly
_CORRELATION = 0.8  # of two thumbnails, from which their files are compared
_NEAREST = 4  # indexed pictures that a file is compared with


class Copies:
    """An index of some `pictures`, which were read to be kept."""

    def __init__(self, pictures: Pictures, keys: Sequence[int]) -> None:
        self._pictures, self._keys = pictures, keys
        self._directions = _unit(pictures.thumbnails(keys))

    def may_be(self, thumbnails: NDArray[np.int16]) -> NDArray[np.bool_]:
        """Return which of these thumbnails (N, CELLS) are worth a look with `gaps`."""
        near: NDArray[np.bool_] = (_unit(thumbnails) @ self._directions.T).max(1) >= _CORRELATION
        return near

    def gaps(self, file: bytes) -> dict[int, int]:
        """Return an image file's gap to the indexed pictures that are most like it, by key."""
        correlations = self._directions @ _unit(thumbnail(prepare(file, self._pictures.size)))
        nearest = np.argsort(-correlations)[:_NEAREST]
        keys = [self._keys[index] for index in nearest if correlations[index] >= _CORRELATION]
        return {key: min(_gap(file, form) for form in self._forms(key)) for key in keys}

    def _forms(self, key: int) -> tuple[bytes, bytes]:
        """A picture may be stored whole, or as the model sees it."""
        return self._pictures.file(key), png(self._pictures.pixels([key])[0])


def _unit(thumbnails: NDArray[np.int16]) -> NDArray[np.float32]:
    points = thumbnails[..., :COLOURS].astype(np.float32)
    units: NDArray[np.float32] = points / (np.linalg.norm(points, axis=-1, keepdims=True) + 1e-6)
    return units


def _gap(*files: bytes) -> int:
    first, second = (Image.open(io.BytesIO(file)).convert("YCbCr") for file in files)
    grid = max(min(_GRID, min(*first.size, *second.size) // 2), _COLOUR_CELL)

    def differences(cells: int) -> NDArray[np.uint8]:
        sides = [part.resize((cells, cells), Image.Resampling.BILINEAR) for part in (first, second)]
        return np.asarray(ImageChops.difference(*sides))

    return int(max(differences(grid)[..., 0].max(), differences(grid // _COLOUR_CELL).max()))
