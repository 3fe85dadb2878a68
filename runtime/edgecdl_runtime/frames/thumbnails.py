"""Tell near-duplicates apart from different pictures, by small thumbnails.

A thumbnail has each cell's mean colour, and its contrast: the range of its pixels. Two pictures are
near-duplicates when no value differs by more than `TOLERANCE`, and they have the same label. That
survives sensor noise, re-encoding and a change of exposure. An object changes its cell's colour,
and a mark of a pixel or two its contrast. The colours of dim or flat pictures are stretched first,
or all night frames would count as one.
"""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from edgecdl_runtime.frames.images import Pixels

SIDE = 16
COLOURS = 3 * SIDE**2  # the values that come first
CELLS = COLOURS + SIDE**2
TOLERANCE = 10  # levels out of 255; in contrast, a factor of two
_FAINT = 12  # levels that are added to each contrast, so that noise cannot double it
_BLACK = 32  # the brightest pixel of a blank picture
_CONTRAST = 40  # the standard deviation that a flatter thumbnail is stretched to
_MAX_STRETCH = 6
_FLAT = 3 * TOLERANCE  # the range of a blank picture's cells; a codec leaves blotches in black
_FIRST_LOOK = slice(7, None, 49)  # a few cells from all over, which rule most pictures out
_VACANT = 2**14  # far from any cell's value

Thumbnail = NDArray[np.int16]


def thumbnail(pixels: Pixels) -> Thumbnail:
    """Return the colours of SIDE × SIDE cells, and then their contrasts, as one vector."""
    edges = np.arange(SIDE + 1) * len(pixels) // SIDE
    values = [_colours(pixels, edges).ravel(), _contrasts(pixels, edges).ravel()]
    return np.concatenate(values).round().astype(np.int16)


def _colours(pixels: Pixels, edges: NDArray[np.int_]) -> NDArray[np.float64]:
    """Return them less the picture's brightness."""
    bands = np.stack([band.sum(0, np.uint16) for band in np.split(pixels, edges[1:-1])])
    areas = np.outer(np.diff(edges), np.diff(edges))[..., None]
    cells = np.add.reduceat(bands, edges[:-1], 1, np.uint32) / areas
    # About the noise left in a cell. Stretched past one level, it would tell copies apart.
    rows = pixels[edges[:-1]].astype(np.int16)
    grain = np.abs(np.diff(rows, axis=1)).mean() * SIDE / len(pixels)
    stretch = 1 / min(max(cells.std() / _CONTRAST, grain, 1 / _MAX_STRETCH), 1)
    centred: NDArray[np.float64] = (cells - cells.mean()) * stretch
    return centred


def _contrasts(pixels: Pixels, edges: NDArray[np.int_]) -> NDArray[np.float64]:
    bands = np.split(pixels, edges[1:-1])
    highest = np.maximum.reduceat(np.stack([band.max(0) for band in bands]), edges[:-1], 1)
    lowest = np.minimum.reduceat(np.stack([band.min(0) for band in bands]), edges[:-1], 1)
    scaled: NDArray[np.float64] = TOLERANCE * np.log2(1 + (highest - lowest).max(2) / _FAINT)
    return scaled


def alike(first: Thumbnail, second: Thumbnail) -> bool:
    return bool(np.abs(first - second).max() <= TOLERANCE)


def is_blank(pixels: Pixels) -> bool:
    """Whether the picture is black, but for noise. Any other flat picture may be a real scene."""
    if pixels.max() > _BLACK:
        return False
    return bool(np.ptp(thumbnail(pixels)[:COLOURS].reshape(-1, 3), axis=0).max() <= _FLAT)


class Gallery:
    """A fixed number of places for thumbnails. The one matched longest ago gives way first."""

    def __init__(self, places: int) -> None:
        self._cells = np.full((places, CELLS), _VACANT, np.int16)
        self._glimpses = self._cells[:, _FIRST_LOOK].T.copy()
        self._labels, self._matched = np.zeros((2, places), np.int64)

    def has(self, cells: Thumbnail, label: Hashable = None) -> bool:
        """Whether it holds a near-duplicate.

        A fixed camera's pictures all pass the first look. So the one matched last, often the empty
        scene, is compared whole, and the cell where it differs most rules others out too.
        """
        gaps = np.abs(self._glimpses - cells[_FIRST_LOOK, None]).max(0)
        places = np.flatnonzero((gaps <= TOLERANCE) & (self._labels == hash(label)))
        while len(places):
            place = places[self._matched[places].argmax()]
            if alike(self._cells[place], cells):
                self._matched[place] = self._matched.max() + 1
                return True
            cell = np.abs(self._cells[place] - cells).argmax()
            places = places[np.abs(self._cells[places, cell] - cells[cell]) <= TOLERANCE]
        return False

    def add(self, cells: Thumbnail, label: Hashable = None) -> int:
        """Return the place that it takes."""
        place = int(self._matched.argmin())
        self._cells[place], self._glimpses[:, place] = cells, cells[_FIRST_LOOK]
        self._labels[place], self._matched[place] = hash(label), self._matched.max() + 1
        return place

    def remove(self, place: int) -> None:
        self._glimpses[:, place], self._matched[place] = _VACANT, 0

    def admit(self, cells: Thumbnail, label: Hashable = None) -> bool:
        """Add a picture unless it is a near-duplicate; return whether it was added."""
        if self.has(cells, label):
            return False
        self.add(cells, label)
        return True
