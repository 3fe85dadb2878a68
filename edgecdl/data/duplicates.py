"""Find near-duplicates among sets of images, in memory that grows with one set only."""

from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from edgecdl.data.sets import Images, Labelled
from edgecdl_runtime.frames.thumbnails import CELLS, TOLERANCE, Gallery, thumbnail

_Set = TypeVar("_Set", Images, Labelled)
_REMEMBERED = 16_384  # so that time grows linearly


class Lookalikes(Generic[_Set]):
    """An index of one set of images. Labelled ones are alike only if their labels are the same."""

    def __init__(self, images: _Set) -> None:
        self._tree: KDTree = KDTree(_thumbnails(images))

    def of(self, images: _Set) -> Tensor:
        """Return which indexed images are near-duplicates of any of `images`."""
        found = torch.zeros(self._tree.n, dtype=torch.bool)
        for cells in _thumbnails(images):
            found[self._tree.query_ball_point(cells, TOLERANCE, p=np.inf)] = True
        return found


def one_of_each(images: Images) -> Tensor:
    """Return which images are neither blank nor near-duplicates of an earlier one."""
    seen = Gallery(min(len(images), _REMEMBERED))
    kept = [seen.admit(thumbnail(pixels)) for pixels in images.each()]
    return torch.tensor(kept, dtype=torch.bool)


def _thumbnails(images: Images | Labelled) -> NDArray[np.float64]:
    """A last column puts other labels out of reach."""
    points = np.zeros((len(images), CELLS + 1))
    if isinstance(images, Labelled):
        points[:, -1], images = 2 * TOLERANCE * images.labels.numpy(), images.images
    for point, pixels in zip(points, images.each(), strict=True):
        point[:-1] = thumbnail(pixels)
    return points
