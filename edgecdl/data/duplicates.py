"""Find near-duplicates among sets of images, in memory that grows with one set only."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from edgecdl.data.sets import Images
from edgecdl_runtime.thumbnails import SIDE, TOLERANCE, thumbnail


class Lookalikes:
    """An index of one set of images."""

    def __init__(self, images: Images) -> None:
        self._tree = KDTree(_thumbnails(images))

    def of(self, images: Images) -> Tensor:
        """Return which indexed images are near-duplicates of any of `images`."""
        found = torch.zeros(self._tree.n, dtype=torch.bool)
        for cells in _thumbnails(images):
            found[self._tree.query_ball_point(cells, TOLERANCE, p=np.inf)] = True
        return found


def _thumbnails(images: Images) -> NDArray[np.float64]:
    cells = np.empty((len(images), 3 * SIDE**2))
    for index, row in enumerate(images.rows.tolist()):
        cells[index] = thumbnail(images.store[row].numpy())
    return cells
