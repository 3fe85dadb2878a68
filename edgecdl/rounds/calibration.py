"""Keep the meaning of `confidence`: on held-out images, its mean is the share that are right."""

import torch
from torch import Tensor

from edgecdl.data.sets import Labelled
from edgecdl.methods.training import soft_labels

_TEMPERATURES = 2 ** torch.linspace(-2, 2, 65)
_PRIOR_IMAGES = 10  # on which the uncalibrated model is taken to be right as often as it says


def fit_temperature(logits: Tensor, held_out: Labelled) -> float:
    """Return what to divide the `logits` (N, C) by. Their labels may be pseudo-labels."""
    if not len(logits):
        return 1.0

    def confidence(temperature: Tensor | float) -> Tensor:
        return (logits / temperature).softmax(1).amax(1).mean()

    chances = soft_labels(logits, held_out.labels, held_out.confidence)
    right = chances.gather(1, logits.argmax(1, keepdim=True)).sum()
    wanted = (right + _PRIOR_IMAGES * confidence(1)) / (len(logits) + _PRIOR_IMAGES)
    return float(min(_TEMPERATURES, key=lambda value: float((confidence(value) - wanted).abs())))
