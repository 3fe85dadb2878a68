"""Split a stream into conditions, such as day and night, that each hold most of the classes.

Labelled together, the condition that the model knows fills every class, and the other drifts into
one. Subtracting the predicted class's mean from the teacher's embedding leaves mostly lighting and
style. 2-means cuts those residuals in two, again and again while the halves lie clearly apart.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from edgecdl.methods.duct import class_centres
from edgecdl.methods.pseudo_labels import BROAD, evenness

_APART = 3.4  # deviations between the halves' means; one Gaussian cut in two gives 2.65
_BY_CHANCE = 40  # over the number of images: so much further apart may few of them lie
_FEWEST = 48
_STEPS = 10


def find_conditions(by_teacher: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Return the number of each image's condition (N,), given the teacher's embeddings (N, D)."""
    conditions = torch.zeros_like(predicted)
    if len(predicted) < 2 * _FEWEST:
        return conditions
    targets = predicted.unique(return_inverse=True)[1]
    side, apart = _halves(by_teacher - class_centres(by_teacher, targets)[targets])
    whole = (
        half.sum() >= _FEWEST and evenness(predicted[half], classes) >= BROAD
        for half in (side, ~side)
    )
    if apart > _APART + _BY_CHANCE / len(predicted) and all(whole):
        conditions[side] = find_conditions(by_teacher[side], predicted[side], classes)
        conditions[~side] = (
            conditions.max() + 1 + find_conditions(by_teacher[~side], predicted[~side], classes)
        )
    return conditions


def _halves(residuals: Tensor) -> tuple[Tensor, float]:
    """Return which lie on one side, and how many deviations apart the sides are."""
    along = residuals @ torch.linalg.eigh(residuals.T @ residuals).eigenvectors[:, -1]
    for _ in range(_STEPS):
        first, second = residuals[along > 0].mean(0), residuals[along <= 0].mean(0)
        along = (residuals - (first + second) / 2) @ normalize(first - second, dim=0)
    side = along > 0
    spread = (along - torch.where(side, along[side].mean(), along[~side].mean())).square().mean()
    return side, float((first - second).norm() / spread.sqrt())
