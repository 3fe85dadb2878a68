"""Find groups of similar images, where the user named none."""

import warnings

import torch
from sklearn.cluster import KMeans
from torch import Tensor

_SIZE = 5  # of a group, on average
_FEWEST, _MOST = 8, 128  # groups in a class


def find_groups(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Cluster each class. Return, for each image, the index of the first image of its cluster."""
    firsts = torch.arange(len(labels))
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        count = min(max(len(members) // _SIZE, _FEWEST), _MOST, len(members))
        clusters = torch.from_numpy(cluster(embeddings[members], count, 0).labels_)
        for number in clusters.unique():
            own = members[clusters == number]
            firsts[own] = int(own[0])
    return firsts


def cluster(points: Tensor, count: int, seed: int, weights: Tensor | None = None) -> KMeans:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of fewer different points than centres
        means = KMeans(count, n_init=1, random_state=seed % 2**32)
        return means.fit(points.numpy(), sample_weight=None if weights is None else weights.numpy())
