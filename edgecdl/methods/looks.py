"""Split a stream into looks, such as day and night, that each hold most of the classes.

Labelled together, the look that the model knows fills every class, and the other drifts into one.
Less its predicted class's mean, the witness's embedding of an image shows mostly its look. So those
residuals are cut in two by 2-means, again and again while the halves lie clearly apart.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from edgecdl.methods.duct import class_centres
from edgecdl.methods.pseudo_labels import BROAD, breadth

_APART = 3.4  # deviations between the halves' means; one Gaussian cut in two gives 2.65
_BY_CHANCE = 40  # over the number of images: so much further apart may few of them lie
_FEWEST = 48
_STEPS = 10


def find_looks(witnessed: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Return a number for each image (N,), shared by those of one look, given embeddings (N, D)."""
    looks = torch.zeros_like(predicted)
    if len(predicted) < 2 * _FEWEST:
        return looks
    targets = predicted.unique(return_inverse=True)[1]
    side, apart = _halves(witnessed - class_centres(witnessed, targets)[targets])
    whole = (
        half.sum() >= _FEWEST and breadth(predicted[half], classes) >= BROAD
        for half in (side, ~side)
    )
    if apart > _APART + _BY_CHANCE / len(predicted) and all(whole):
        looks[side] = find_looks(witnessed[side], predicted[side], classes)
        looks[~side] = looks.max() + 1 + find_looks(witnessed[~side], predicted[~side], classes)
    return looks


def _halves(residuals: Tensor) -> tuple[Tensor, float]:
    """Return which lie on one side, and how many deviations apart the sides are."""
    along = residuals @ torch.linalg.eigh(residuals.T @ residuals).eigenvectors[:, -1]
    for _ in range(_STEPS):
        first, second = residuals[along > 0].mean(0), residuals[along <= 0].mean(0)
        along = (residuals - (first + second) / 2) @ normalize(first - second, dim=0)
    side = along > 0
    spread = (along - torch.where(side, along[side].mean(), along[~side].mean())).square().mean()
    return side, float((first - second).norm() / spread.sqrt())
