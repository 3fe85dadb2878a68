"""Tell near-duplicates apart from different pictures, by small thumbnails.

Two pictures are near-duplicates when no cell of their thumbnails differs by more than
`TOLERANCE`. That survives sensor noise, re-encoding and a change of exposure, while a small
object before a fixed camera changes its cell and so makes a different picture. Thumbnails
of dim or flat pictures are stretched first, or all night frames would count as one.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgecdl_runtime.images import Pixels

SIDE = 16
TOLERANCE = 10  # levels out of 255
_CONTRAST = 40  # the standard deviation that a flatter thumbnail is stretched to
_MAX_STRETCH = 6

Thumbnail = NDArray[np.float32]


def thumbnail(pixels: Pixels) -> Thumbnail:
    """Return the colours of SIDE × SIDE cells, less the picture's brightness, as one vector."""
    small = Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BOX)
    cells = np.asarray(small, np.float32).ravel()
    stretch = _CONTRAST / np.clip(cells.std(), _CONTRAST / _MAX_STRETCH, _CONTRAST)
    centred: Thumbnail = (cells - cells.mean()) * stretch
    return centred
