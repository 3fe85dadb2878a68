"""Which images are most worth a label. No I/O."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor


def most_useful(embeddings: Tensor, logits: Tensor, count: int, seed: int) -> Tensor:
    """Return the indices of images that the model doubts, and that stand for many like them.

    It is CLUE (Prabhu et al., ICCV 2021): k-means with each image weighted by its doubt, and then
    the image nearest each centre. Doubt is the runner-up's probability over the winner's.
    """
    if not 0 < count < len(embeddings):
        return torch.arange(min(count, len(embeddings)))
    best, second = logits.softmax(1).topk(2).values.unbind(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of fewer different points than centres
        means = KMeans(count, n_init=3, random_state=seed % 2**32).fit(
            embeddings.numpy(), sample_weight=(second / best).numpy() + 1e-6
        )
    taken = np.zeros(len(embeddings), bool)
    for centre in means.cluster_centers_:
        taken[np.where(taken, -np.inf, embeddings.numpy() @ centre).argmax()] = True
    return torch.from_numpy(np.flatnonzero(taken))
