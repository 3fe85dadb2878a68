"""Class-wise Gaussian statistics of embeddings (LDAuCID, Eq. 1 and 2).

Covariances are diagonal: full ones would take gigabytes, and more images than a class has.
Statistics describe one model's embedding space, so they carry that model's hash and merge only
with their own kind.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.records import Array, Record

Floats = NDArray[np.floating[Any]]

_PRIOR_COUNT = 10  # images' worth of weight that the pooled variance has in each class
_MIN_VARIANCE = 1e-8
_FLAGGED = 0.03  # of a small sample, so that at most about 5% of a domain is called unknown


class Gmm(Record):
    """One Gaussian for each of C classes, over embeddings of width D."""

    model: str
    counts: Array  # (C,)
    means: Array  # (C, D)
    variances: Array  # (C, D), maximum likelihood; zero for a class with no images

    @model_validator(mode="after")
    def _is_whole(self) -> "Gmm":
        shape = self.means.shape
        if len(shape) != 2 or (self.variances.shape, self.counts.shape) != (shape, shape[:1]):
            raise ValueError("its arrays do not fit together")
        return self

    @classmethod
    def fit(cls, model: str, embeddings: Floats, labels: NDArray[Any], classes: int) -> "Gmm":
        """Eq. 2: the count, mean and variance of the (N, D) embeddings in each class."""
        means, variances = np.zeros((2, classes, embeddings.shape[1]))
        for label in np.unique(labels):
            members = embeddings[labels == label].astype(np.float64)
            means[label], variances[label] = members.mean(0), members.var(0)
        counts = np.bincount(labels, minlength=classes)
        return cls(model=model, counts=counts, means=means, variances=variances)

    def is_like(self, other: "Gmm") -> bool:
        """Whether both describe the same model's embeddings."""
        return (self.model, self.means.shape) == (other.model, other.means.shape)

    def merge(self, other: "Gmm") -> "Gmm":
        """Return the statistics of both sets of embeddings together.

        With s = n₂ / (n₁ + n₂) and δ = μ₂ − μ₁:
        μ = μ₁ + s δ  and  σ² = (1 − s) σ₁² + s σ₂² + s (1 − s) δ².
        """
        if not self.is_like(other):
            raise InputError(
                f"statistics of model {other.model[:12]} cannot merge with those of "
                f"{self.model[:12]}; embed the images afresh"
            )
        counts = self.counts + other.counts
        share = (other.counts / np.where(counts > 0, counts, 1))[:, None]
        delta = other.means - self.means
        variances = (1 - share) * (self.variances + share * delta**2) + share * other.variances
        return Gmm(
            model=self.model, counts=counts, means=self.means + share * delta, variances=variances
        )

    def weighted(self, weight: float) -> "Gmm":
        """Return the same Gaussians, with each image counting `weight` times."""
        counts = weight * self.counts
        return Gmm(model=self.model, counts=counts, means=self.means, variances=self.variances)

    def rounded(self) -> "Gmm":
        means, variances = self.means.astype(np.float32), self.variances.astype(np.float32)
        return Gmm(model=self.model, counts=self.counts, means=means, variances=variances)

    def smoothed_variances(self) -> Floats:
        """Shrink each class's variances towards the pooled ones, so that rare classes work."""
        counts = self.counts[:, None]
        pooled = (counts * self.variances).sum(0) / max(counts.sum(), 1)
        smoothed = (counts * self.variances + _PRIOR_COUNT * pooled) / (counts + _PRIOR_COUNT)
        floored: Floats = np.maximum(smoothed, _MIN_VARIANCE)
        return floored

    @cached_property
    def directions(self) -> Floats:
        """Return the means at unit length; zero for a class with no images."""
        lengths = np.linalg.norm(self.means, axis=1, keepdims=True)
        directions: Floats = self.means / np.where(lengths > 0, lengths, 1)
        return directions

    def novelty(self, embeddings: Floats) -> Floats:
        """Return each of the (N, D) unit embeddings' cosine distance to its nearest class mean."""
        distances: Floats = 1 - (embeddings @ self.directions.T).max(1)
        return distances

    def unknown_threshold(self, known: Iterable[Floats]) -> float:
        """Return a novelty that few embeddings in each of the `known` sets exceed.

        Give it each domain's held-out images: those that were trained on lie too near the means.
        """
        novelties = [self.novelty(part) for part in known if len(part)]
        return max(float(np.quantile(part, 1 - _FLAGGED, method="higher")) for part in novelties)
