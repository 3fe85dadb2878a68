"""Tell near-duplicates apart from different pictures, by small thumbnails.

Two pictures are near-duplicates when no cell of their thumbnails differs by more than
`TOLERANCE`. That survives sensor noise, re-encoding and a change of exposure, while a small
object before a fixed camera changes its cell and so makes a different picture. Thumbnails
of dim or flat pictures are stretched first, or all night frames would count as one.
"""

import numpy as np
from numpy.typing import NDArray

from edgecdl_runtime.frames.images import Pixels

SIDE = 16
CELLS = 3 * SIDE**2
TOLERANCE = 10  # levels out of 255
_CONTRAST = 40  # the standard deviation that a flatter thumbnail is stretched to
_MAX_STRETCH = 6
_FLAT = 3 * TOLERANCE  # the range of a blank picture's cells; a codec leaves blotches in black
_FIRST_LOOK = slice(7, None, 49)  # a few cells from all over, which rule most pictures out
_VACANT = 2**14  # far from any cell's value

Thumbnail = NDArray[np.int16]


def thumbnail(pixels: Pixels) -> Thumbnail:
    """Return the colours of SIDE × SIDE cells, less the picture's brightness, as one vector."""
    edges = np.arange(SIDE + 1) * len(pixels) // SIDE
    bands = np.stack([band.sum(0, np.uint16) for band in np.split(pixels, edges[1:-1])])
    areas = np.outer(np.diff(edges), np.diff(edges))[..., None]
    cells = np.add.reduceat(bands, edges[:-1], 1, np.uint32) / areas
    # About the noise left in a cell. Stretched past one level, it would tell copies apart.
    rows = pixels[edges[:-1]].astype(np.int16)
    grain = np.abs(np.diff(rows, axis=1)).mean() * SIDE / len(pixels)
    stretch = 1 / min(max(cells.std() / _CONTRAST, grain, 1 / _MAX_STRETCH), 1)
    centred: Thumbnail = ((cells - cells.mean()) * stretch).round().astype(np.int16).ravel()
    return centred


def alike(first: Thumbnail, second: Thumbnail) -> bool:
    return bool(np.abs(first - second).max() <= TOLERANCE)


def is_blank(cells: Thumbnail) -> bool:
    """Whether the picture is one flat colour, but for noise."""
    colours = cells.reshape(-1, 3)
    return bool((colours.max(0) - colours.min(0)).max() <= _FLAT)


class Gallery:
    """A fixed number of places for thumbnails. The one matched longest ago gives way first."""

    def __init__(self, places: int) -> None:
        self._cells = np.full((places, CELLS), _VACANT, np.int16)
        self._glimpses = self._cells[:, _FIRST_LOOK].T.copy()
        self._matched = np.zeros(places, np.int64)

    def has(self, cells: Thumbnail) -> bool:
        """Whether it holds a near-duplicate.

        A fixed camera's pictures all pass the first look. So the one matched last, often the empty
        scene, is compared whole, and the cell where it differs most rules others out too.
        """
        gaps = np.abs(self._glimpses - cells[_FIRST_LOOK, None]).max(0)
        places = np.flatnonzero(gaps <= TOLERANCE)
        while len(places):
            place = places[self._matched[places].argmax()]
            if alike(self._cells[place], cells):
                self._matched[place] = self._matched.max() + 1
                return True
            cell = np.abs(self._cells[place] - cells).argmax()
            places = places[np.abs(self._cells[places, cell] - cells[cell]) <= TOLERANCE]
        return False

    def add(self, cells: Thumbnail) -> int:
        """Return the place that it takes."""
        place = int(self._matched.argmin())
        self._cells[place], self._glimpses[:, place] = cells, cells[_FIRST_LOOK]
        self._matched[place] = self._matched.max() + 1
        return place

    def remove(self, place: int) -> None:
        self._glimpses[:, place], self._matched[place] = _VACANT, 0

    def admit(self, cells: Thumbnail) -> bool:
        """Add a picture that is neither blank nor a near-duplicate; return whether it was."""
        if is_blank(cells) or self.has(cells):
            return False
        self.add(cells)
        return True
