"""Smooth values over the graph of each image's nearest neighbours (Zhou et al., NeurIPS 2003)."""

import torch
from torch import Tensor

_SPREAD = 0.8  # α: the share of an image's value that comes from its neighbours
_ITERATIONS = 20
_POOL = 8192  # most images that neighbours are sought among, so that time grows linearly
_CHUNK = 512  # rows of the similarity matrix in memory at a time


class Graph:
    def __init__(self, features: Tensor, neighbours: int) -> None:
        """`features` (N, D) come in the order of their images' hashes, so each pool is fair."""
        pools = torch.arange(len(features)).tensor_split(-(-len(features) // _POOL))
        edges = torch.cat([pool[_edges(features[pool], neighbours)] for pool in pools], 1)
        edges = torch.cat([edges, edges.flip(0)], 1)
        degrees = edges[0].bincount(minlength=len(features)).float()
        weights, shape = _SPREAD / degrees[edges].prod(0).sqrt(), (len(features),) * 2
        self._matrix = torch.sparse_coo_tensor(edges, weights, shape, check_invariants=False)

    def smooth(self, values: Tensor) -> Tensor:
        """Iterate F ← α D^-½ W D^-½ F + F₀ on values (N, K); return weighted means of them."""
        spread = start = torch.cat([values, torch.ones(len(values), 1)], 1)
        for _ in range(_ITERATIONS):
            spread = self._matrix @ spread + start
        return spread[:, :-1] / spread[:, -1:]


def _edges(features: Tensor, neighbours: int) -> Tensor:
    """Return each image's pairs with its neighbours (2, N k)."""
    count = min(neighbours, len(features) - 1)
    nearest = [(part @ features.T).topk(count + 1).indices for part in features.split(_CHUNK)]
    own = torch.arange(len(features)).repeat_interleave(count)
    return torch.stack([own, torch.cat(nearest)[:, 1:].flatten()])
