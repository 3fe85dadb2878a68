"""Decide from statistics alone whether a device's frames have drifted. No I/O."""

import numpy as np

from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.gmm import Gmm

MIN_FRAMES = 50
_LIMIT = 0.75  # of the novelty at which a single image is called unknown


def has_drifted(seen: Gmm, card: Card) -> bool:
    """Whether the frames lie far, on average, from the means of their predicted classes.

    The mean cosine distance of a class's frames to a direction m is 1 − μ·m, so their mean μ
    is enough. Each class is compared with its own Gaussian, so a new class mix is no drift.
    """
    if seen.counts.sum() < MIN_FRAMES:
        return False
    distances = 1 - (seen.means * card.gmm.directions).sum(1)
    return bool(np.average(distances, weights=seen.counts) > _LIMIT * card.unknown_above)
