"""What follows every round: the GMM update and the choice of replay images.

These are lines 4 to 7 and 18 to 21 of LDAuCID's Algorithm 1.
"""

import numpy as np
import torch
from torch import Tensor

from edgecdl.data.sets import rank_within_class
from edgecdl_runtime.statistics.gmm import Gmm

_NEAREST = 10  # the paper's N_b


def update_gmm(
    old: Gmm | None, model: str, embeddings: Tensor, labels: Tensor, classes: int
) -> Gmm:
    """Refit the GMM (Eq. 2). A class with no image at all keeps its old Gaussian."""
    new = Gmm.fit(model, embeddings.numpy(), labels.numpy(), classes)
    if old is not None:
        lacking = np.flatnonzero(new.counts[: len(old.counts)] == 0)
        new.counts[lacking] = old.counts[lacking]
        new.means[lacking] = old.means[lacking]
        new.variances[lacking] = old.variances[lacking]
    return new


def select_replay(
    embeddings: Tensor, labels: Tensor, trusted: Tensor, gmm: Gmm, per_class: int
) -> Tensor:
    """Mean of features: return which images are among the nearest to their class's mean.

    Images whose labels are `trusted` come before any that the model labelled. Past the nearest
    few, they are taken in the order given: typical images alone do not hold a boundary in place.
    """
    distances = (embeddings - torch.from_numpy(gmm.means)[labels]).square().sum(1)
    diameter = 4  # no squared distance inside the unit ball is larger
    scores = distances + 2 * diameter * ~trusted
    scores[trusted & (rank_within_class(labels, scores) >= _NEAREST)] = diameter
    return rank_within_class(labels, scores) < per_class
