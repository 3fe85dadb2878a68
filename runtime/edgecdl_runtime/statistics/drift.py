"""Decide from statistics alone whether a device's frames have drifted. No I/O.

A frame's residual is its embedding less its predicted class's mean in the GMM. In a domain that
the model has met, residuals point every way and cancel. A new domain moves them all alike, often
in a direction where the known images hardly vary. With p_c the share of class c among n frames,
μ_c their mean and m_c the GMM's, fitted to N_c images:

    drift = ‖Σ p_c (μ_c − m_c)‖² / (a + b Σ p_c² + k (1/n + Σ p_c² / N_c))

The norm is Mahalanobis', scaled so that one known image lies at 1. The divisor is what needs no
drift to explain: b allows for each class's own quirks, which average out over many classes, and
the last term for chance. Above 1 is an alarm.
"""

from collections.abc import Sequence

import numpy as np

from edgecdl_runtime.statistics.gmm import Floats, Gmm
from edgecdl_runtime.system.records import Array, Record

MIN_FRAMES = 40
_SHARED, _OWN, _CHANCE = 0.03, 0.14, 1.5  # a, b and k
_RANK = 64
_IMAGES_PER_DIRECTION = 8
_SHRINKAGE = 0.1  # of the mean variance, added in every direction
_MET = 10  # weight of the directions in which the known domains lie, so that none of them alarms


class ResidualCovariance(Record):
    """The covariance of known images' residuals: K main directions, and then the rest as one."""

    directions: Array  # (K, D), orthonormal
    variances: Array  # (K + 1,)

    @classmethod
    def fit(cls, trained: Sequence[Floats], held_out: Sequence[Floats]) -> "ResidualCovariance":
        """Take each domain's residuals (N, D). Any held-out images set the scale."""
        residuals, unseen = np.concatenate(trained).astype(float), np.concatenate(held_out)
        covariance = residuals.T @ residuals / len(residuals)
        floor = _SHRINKAGE * covariance.diagonal().mean() + 1e-12
        for parts in zip(trained, held_out, strict=True):
            if len(domain := np.concatenate(parts)):
                covariance += _MET * np.outer(domain.mean(0), domain.mean(0))
        values, vectors = np.linalg.eigh(covariance)
        rank = min(_RANK, len(residuals) // _IMAGES_PER_DIRECTION + len(trained), len(values) - 1)
        variances = np.append(values[-rank:], values[:-rank].mean()) + floor
        unscaled = cls(directions=vectors[:, -rank:].T.astype(np.float32), variances=variances)
        usual = unscaled.distances(unseen if len(unseen) else residuals).mean()
        return cls(directions=unscaled.directions, variances=variances * max(usual, 1))

    def distances(self, residuals: Floats) -> Floats:
        """Return the squared Mahalanobis length of each of the (N, D) residuals."""
        along = np.einsum("nd,kd->nk", residuals, self.directions) ** 2
        rest = (residuals**2).sum(1) - along.sum(1)
        distances: Floats = (np.column_stack([along, rest]) / self.variances).sum(1)
        return distances


def drift(recent: Gmm, known: Gmm, covariance: ResidualCovariance) -> float:
    """`recent` is of distinct frames, or one odd frame could repeat its way to an alarm."""
    if (frames := recent.counts.sum()) < MIN_FRAMES:
        return 0.0
    shares = recent.counts / frames
    shift = (shares[:, None] * (recent.means - known.means)).sum(0, keepdims=True)
    chance = 1 / frames + (shares**2 / np.maximum(known.counts, 1)).sum()
    return float(
        covariance.distances(shift)[0] / (_SHARED + _OWN * (shares**2).sum() + _CHANCE * chance)
    )
