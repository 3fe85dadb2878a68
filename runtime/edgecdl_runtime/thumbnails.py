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
    planes = [Image.fromarray(plane) for plane in pixels.astype(np.float32).transpose(2, 0, 1)]
    small = [plane.resize((SIDE, SIDE), Image.Resampling.BOX) for plane in planes]
    cells = np.array(small, np.float32)
    # About the noise left in a cell. Stretched past one level, it would tell copies apart.
    grain = np.abs(np.diff(pixels.astype(np.int16), axis=1)).mean() * SIDE / len(pixels)
    stretch = 1 / np.clip(max(cells.std() / _CONTRAST, grain), 1 / _MAX_STRETCH, 1)
    centred: Thumbnail = ((cells - cells.mean()) * stretch).ravel()
    return centred
