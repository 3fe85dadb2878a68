"""Guess the labels of a stream from a model's logits and from which images look alike.

A model errs on a new domain mostly by favouring a few classes, by looking for a class where it lay
in other domains, and on single images. So its predictions are partly balanced, redrawn from the
stream's own class means, and spread over the nearest-neighbour graph, where neighbours outvote a
stray mistake.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from edgecdl.config import LdaucidPlus
from edgecdl.model.head import cosine_logits

BROAD = 0.6  # the evenness from which a stream is taken to hold most classes
_SHORT = 16  # over the number of images
_EVEN = (0.7, 0.9)  # the evennesses between which the mixture's share rises from none to all
_MOST_CHANGED = 0.15  # share of the labels that the mixture may change
_SPREAD = 0.9  # α: the share of an image's label that comes from its neighbours
_GENTLE_BALANCE = 0.3  # too weak to move images that the model is sure of
_EM_STEPS = 2
_ITERATIONS = 20
_POOL = 8192  # most images that neighbours are sought among, so that time grows linearly
_CHUNK = 512  # rows of the similarity matrix in memory at a time


@dataclass(frozen=True)
class Recipe:
    """How boldly a stream may be labelled."""

    broad: bool = False  # whether it holds most classes, and so may be balanced
    mixture: float = 0.0  # the share of the labels that comes from its own class means


def choose_recipe(label: Callable[[Recipe], Tensor], weights: Tensor | None = None) -> Recipe:
    """Try recipes on a stream, from the most careful.

    Balancing, and the mixture still more, let a rare or absent class claim a part of a common one.
    So each is used only as far as the classes are even. Images of no class can also draw a mean
    away from its class; the mixture then changes many labels, and is left out.
    """
    gentle = label(Recipe())
    found = evenness(gentle.argmax(1), gentle.shape[1], weights)
    if found < BROAD + short_margin(len(gentle)):
        return Recipe()
    balanced, mixed = (label(Recipe(True, share)).argmax(1) for share in (0, 1))
    safe = (balanced != mixed).float().mean() <= _MOST_CHANGED
    return Recipe(True, float(np.interp(found, _EVEN, (0, 1))) if safe else 0.0)


def short_margin(count: int) -> float:
    """Return how much broader a short stream must look.

    A long tail that the model errs on looks like an even stream that it errs on. A few images
    have too little to gain for that risk.
    """
    return min(_SHORT / count, 0.25)


def pseudo_labels(
    logits: Tensor, embeddings: Tensor, by_teacher: Tensor, recipe: Recipe, config: LdaucidPlus
) -> Tensor:
    """Return class probabilities (N, C), given the model's and the teacher's embeddings (N, D)."""
    parts = ((embeddings, 1 - config.witness), (by_teacher, config.witness))
    features = torch.cat(
        [weight**0.5 * normalize(part - part.mean(0)) for part, weight in parts], 1
    )
    strength = config.balance if recipe.broad else _GENTLE_BALANCE
    start = balance(logits.softmax(1), strength)
    if recipe.mixture:
        start = balance(start.lerp(refit_mixture(start, features), recipe.mixture), strength)
    pools = -(-len(start) // _POOL)  # images are in the order of their hashes, so each is fair
    pairs = zip(start.tensor_split(pools), features.tensor_split(pools), strict=True)
    return balance(torch.cat([propagate(*pair, config.neighbours) for pair in pairs]), strength)


def refit_mixture(probabilities: Tensor, features: Tensor) -> Tensor:
    """Run EM for a mixture on the unit sphere, with one mean for each class and equal spreads."""
    for _ in range(_EM_STEPS):
        probabilities = cosine_logits(features, probabilities.T @ features).softmax(1)
    return probabilities


def evenness(labels: Tensor, classes: int, weights: Tensor | None = None) -> float:
    """Return how widely N labels spread, from 0 (one class) to 1 (as a uniform draw would).

    It is the effective number of classes, exp(entropy), on that scale. The top of the scale is
    the number of classes that such a draw is expected to hit, C (1 − (1 − 1/C)^N).
    """
    shares = normalize(labels.bincount(weights).float(), p=1, dim=0)
    effective = torch.special.entr(shares).sum().exp()
    reachable = classes * (1 - (1 - 1 / classes) ** len(labels))
    return float(effective - 1) / max(reachable - 1, 1e-6)


def propagate(start: Tensor, features: Tensor, neighbours: int) -> Tensor:
    """Iterate F ← α S F + (1 − α) F₀, with S = D^-½ W D^-½ and W the symmetric kNN graph."""
    sources, targets, weights = _graph(features, min(neighbours, len(features) - 1))
    degrees = weights.new_zeros(len(features)).index_add(0, targets, weights).clamp(min=1e-12)
    weights = _SPREAD * weights / (degrees[sources] * degrees[targets]).sqrt()
    spread = start
    for _ in range(_ITERATIONS):
        spread = ((1 - _SPREAD) * start).index_add(0, targets, weights[:, None] * spread[sources])
    return normalize(spread, p=1)


def balance(probabilities: Tensor, strength: float) -> Tensor:
    """Sinkhorn's scaling with a relaxed class marginal: 0 leaves the mix, 1 makes it uniform."""
    scales = torch.ones_like(probabilities[0])
    for _ in range(_ITERATIONS):
        mix = normalize(probabilities * scales, p=1).mean(0).clamp(min=1e-12)
        scales = (scales / (len(scales) * mix)) ** strength
    return normalize(probabilities * scales, p=1)


def _graph(features: Tensor, neighbours: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the edges' ends and weights, each edge in both directions."""
    nearest = [(part @ features.T).topk(neighbours + 1) for part in features.split(_CHUNK)]
    weights = torch.cat([found.values[:, 1:] for found in nearest]).flatten().clamp(min=0) ** 3
    others = torch.cat([found.indices[:, 1:] for found in nearest]).flatten()
    own = torch.arange(len(features), device=features.device).repeat_interleave(neighbours)
    return torch.cat([own, others]), torch.cat([others, own]), weights.repeat(2)
