"""Find near-duplicates among sets of images, in memory that grows with one set only."""

from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from edgecdl.data.sets import Images, Labelled
from edgecdl_runtime.frames.thumbnails import CELLS, TOLERANCE, Gallery

_Set = TypeVar("_Set", Images, Labelled)
_REMEMBERED = 16_384  # so that time grows linearly
_TELLING_CELLS = 16
_SURVEYED = 2048  # images that those cells are chosen by


class Lookalikes(Generic[_Set]):
    """An index of one set of images. Labelled ones are alike only if their labels are the same."""

    def __init__(self, images: _Set) -> None:
        points, start = np.empty((len(images), CELLS + 1)), 0
        for part in _points(images):
            points[start : start + len(part)] = part
            start += len(part)
        self._tree: KDTree = KDTree(points)
        # The few cells that vary most rule most pictures out, in a fraction of the time.
        spread = points[:_SURVEYED].std(0) if len(points) else np.zeros(CELLS)
        self._telling = spread.argsort()[-_TELLING_CELLS:]
        self._coarse: KDTree = KDTree(points[:, self._telling])

    def of(self, images: _Set) -> Tensor:
        """Return which indexed images are near-duplicates of any of `images`."""
        found = torch.zeros(self._tree.n, dtype=torch.bool)
        for part in _points(images):
            nearest, _ = self._coarse.query(
                part[:, self._telling], p=np.inf, distance_upper_bound=TOLERANCE + 1
            )
            for cells in part[np.isfinite(nearest)]:
                found[self._tree.query_ball_point(cells, TOLERANCE, p=np.inf)] = True
        return found


def one_of_each(images: Images) -> Tensor:
    """Return which images are neither blank nor near-duplicates of an earlier one."""
    seen = Gallery(min(len(images), _REMEMBERED))
    kept = [seen.admit(cells) for part in images.thumbnails() for cells in part]
    return torch.tensor(kept, dtype=torch.bool)


def _points(images: Images | Labelled) -> Iterator[NDArray[np.float64]]:
    """Yield the thumbnails in parts, with a last column that puts other labels out of reach."""
    offsets = np.zeros(len(images))
    if isinstance(images, Labelled):
        offsets, images = 2.0 * TOLERANCE * images.labels.numpy(), images.images
    for cells in images.thumbnails():
        yield np.column_stack([cells, offsets[: len(cells)]])
        offsets = offsets[len(cells) :]
