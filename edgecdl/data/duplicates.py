"""Find near-duplicates among sets of images, in memory that grows with one set only.

Pictures that a label or the model tells apart are never near-duplicates.
"""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from edgecdl.data.sets import Images, Labelled
from edgecdl_runtime.frames.thumbnails import CELLS, TOLERANCE, Gallery

Classify = Callable[[Images], Tensor]
ImageSet = TypeVar("ImageSet", Images, Labelled)
_REMEMBERED = 16_384  # so that time grows linearly
_TELLING_CELLS = 16
_SURVEYED = 2048  # images that those cells are chosen by


class Lookalikes(Generic[ImageSet]):
    """An index of one set of images. Labelled ones are alike only if their labels are the same."""

    def __init__(self, images: ImageSet) -> None:
        points, start = np.empty((len(images), CELLS + 1)), 0
        for part in _points(images):
            points[start : start + len(part)] = part
            start += len(part)
        self._tree: KDTree = KDTree(points)
        # The few cells that vary most rule most pictures out, in a fraction of the time.
        spread = points[:_SURVEYED].std(0) if len(points) else np.zeros(CELLS)
        self._telling = spread.argsort()[-_TELLING_CELLS:]
        self._coarse: KDTree = KDTree(points[:, self._telling])

    def of(self, images: ImageSet) -> Tensor:
        """Return which indexed images are near-duplicates of any of `images`."""
        return self.both(images)[0]

    def both(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Also return which of `images` those are near-duplicates of."""
        found, theirs, start = torch.zeros(self._tree.n).bool(), torch.zeros(len(images)).bool(), 0
        for part in _points(images):
            nearest, _ = self._coarse.query(
                part[:, self._telling], p=np.inf, distance_upper_bound=TOLERANCE + 1
            )
            for row in np.flatnonzero(np.isfinite(nearest)).tolist():
                matches = self._tree.query_ball_point(part[row], TOLERANCE, p=np.inf)
                found[matches], theirs[start + row] = True, bool(matches)
            start += len(part)
        return found, theirs


def copies(images: Images, others: Images, classify: Classify) -> Tensor:
    """Return which `images` are near-duplicates of `others`. Only suspects are classified."""
    found, theirs = Lookalikes(images).both(others)
    if found.any():
        first, second = (Labelled(part, classify(part)) for part in (images[found], others[theirs]))
        found[found.clone()] = Lookalikes(first).of(second)
    return found


def one_of_each(images: Images, classify: Classify) -> Tensor:
    """Return which images are not near-duplicates of an earlier one."""
    labels = torch.zeros(len(images), dtype=torch.long)
    if (kept := _firsts(images, labels)).all():
        return kept
    suspects = Lookalikes(images).of(images[~kept])
    labels[suspects] = classify(images[suspects])
    return _firsts(images, labels)


def _firsts(images: Images, labels: Tensor) -> Tensor:
    seen = Gallery(min(len(images), _REMEMBERED))
    thumbnails = (cells for part in images.thumbnails() for cells in part)
    return torch.tensor(list(map(seen.admit, thumbnails, labels.tolist())), dtype=torch.bool)


def _points(images: Images | Labelled) -> Iterator[NDArray[np.float64]]:
    """Yield the thumbnails in parts, with a last column that puts other labels out of reach."""
    offsets = np.zeros(len(images))
    if isinstance(images, Labelled):
        offsets, images = 2.0 * TOLERANCE * images.labels.numpy(), images.images
    for cells in images.thumbnails():
        yield np.column_stack([cells, offsets[: len(cells)]])
        offsets = offsets[len(cells) :]
