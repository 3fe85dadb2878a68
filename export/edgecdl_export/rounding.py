"""Round a convolution's weights so that their errors cancel.

After a ReLU, inputs are positive, and neighbouring pixels are alike. So an output's error is mostly
the sum of its weights' errors, in each kernel and over all of them. Rounding a few weights the
other way brings those sums near zero (SQuant: Guo et al., ICLR 2022).
"""

import numpy as np

from edgecdl_runtime.statistics.gmm import Floats


def balanced(weights: Floats, largest: int) -> Floats:
    """Move weights (out, in, ...) to whole steps, of which each output's largest has `largest`."""
    kernels = weights.reshape(*weights.shape[:2], -1)
    steps = np.abs(kernels).max((1, 2), keepdims=True) / largest
    exact = kernels / np.where(steps, steps, 1)
    whole = _rounded_to(exact, _rounded_to(exact.sum(2), exact.sum((1, 2)).round()))
    rounded: Floats = (whole.clip(-largest, largest) * steps).astype(weights.dtype)
    return rounded.reshape(weights.shape)


def _rounded_to(values: Floats, totals: Floats) -> Floats:
    """Round so that the last axis adds up to `totals`. Those with the largest remainders go up."""
    floors = np.floor(values)
    places = (floors - values).argsort(-1).argsort(-1)
    rounded: Floats = floors + (places < (totals - floors.sum(-1))[..., None])
    return rounded
