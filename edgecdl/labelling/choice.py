"""Which images are most worth a label. No I/O."""

import torch
from torch import Tensor

from edgecdl.data.groups import cluster

_LEAST_DOUBT = 0.1  # a model may be sure and wrong


def most_useful(features: Tensor, confidence: Tensor, count: int, seed: int) -> Tensor:
    """Return the indices of images whose labels are in doubt, and that stand for many like them.

    It is CLUE (Prabhu et al., ICCV 2021): k-means with each image weighted by its doubt, and then
    the image nearest each centre.
    """
    means = cluster(features, count, seed, 1 - confidence + _LEAST_DOUBT)
    taken = torch.zeros(len(features), dtype=torch.bool)
    for centre in torch.from_numpy(means.cluster_centers_):
        taken[(features @ centre).masked_fill(taken, -torch.inf).argmax()] = True
    return taken.nonzero()[:, 0]
