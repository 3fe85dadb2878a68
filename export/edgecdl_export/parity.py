"""Judge an exported graph's outputs against those of the torch model that it came from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgecdl_runtime.formats.card import Precision
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.statistics.gmm import Floats

_MAX_LOSS = 0.01
_CHANCE_FLIPS = 2  # images that one domain may lose, where that is more than the share above
_MAX_DISTANCE = {"fp32": 1e-3, "fp16": 0.05, "int8": 1.0}  # of any one embedding
_MAX_MEAN_DISTANCE = 0.2  # past it, a few hundred images may hide a loss
_MAX_FP32_LOGIT_ERROR = 2e-2


@dataclass(frozen=True)
class Check:
    """Prepared images of one domain, which nothing was calibrated on."""

    images: Pixels
    labels: NDArray[np.int64]  # −1 where the user gave none


@dataclass(frozen=True)
class Outputs:
    logits: Floats
    embeddings: Floats


@dataclass(frozen=True)
class DomainParity:
    images: int
    agreement: float  # share of images given the same class
    labelled: int
    torch_accuracy: float | None  # on the labelled ones
    accuracy: float | None
    loss: float  # of accuracy; for an image with no label, as the torch model expects it


@dataclass(frozen=True)
class Parity:
    images: int
    agreement: float
    loss: float
    embedding_error: float  # the largest distance between unit vectors
    mean_embedding_error: float
    logit_error: float  # the largest
    domains: dict[str, DomainParity]


def compare(
    checks: Mapping[str, Check], expected: Mapping[str, Outputs], found: Mapping[str, Outputs]
) -> Parity:
    domains = {
        name: _compare_domain(check, expected[name].logits, found[name].logits)
        for name, check in checks.items()
    }
    moves = np.concatenate([found[name].embeddings - expected[name].embeddings for name in checks])
    gaps = np.concatenate([found[name].logits - expected[name].logits for name in checks])
    distances, sizes = np.linalg.norm(moves, axis=1), [part.images for part in domains.values()]
    return Parity(
        images=sum(sizes),
        agreement=float(np.average([part.agreement for part in domains.values()], weights=sizes)),
        loss=float(np.average([part.loss for part in domains.values()], weights=sizes)),
        embedding_error=float(distances.max()),
        mean_embedding_error=float(distances.mean()),
        logit_error=float(np.abs(gaps).max()),
        domains=domains,
    )


def fault(parity: Parity, precision: Precision) -> str | None:
    """Return why an export with this parity may not be written."""
    if not (
        parity.embedding_error <= _MAX_DISTANCE[precision]
        and parity.mean_embedding_error <= _MAX_MEAN_DISTANCE
        and parity.logit_error <= (_MAX_FP32_LOGIT_ERROR if precision == "fp32" else np.inf)
    ):
        return (
            f"it disagrees with the torch model (embeddings by up to {parity.embedding_error:.2g}, "
            f"logits by {parity.logit_error:.2g})"
        )
    if parity.loss > _MAX_LOSS:
        return f"it loses {100 * parity.loss:.1f} points of accuracy"
    for name, domain in parity.domains.items():
        if domain.loss > max(_MAX_LOSS, _CHANCE_FLIPS / domain.images):
            return f"it loses {100 * domain.loss:.1f} points of accuracy on {name}"
    return None


def _compare_domain(check: Check, expected: Floats, found: Floats) -> DomainParity:
    """With no label, the torch model's probabilities stand in: a tie that tips costs nothing."""
    before, after, labelled = expected.argmax(1), found.argmax(1), check.labels >= 0
    truth = np.exp(expected - expected.max(1, keepdims=True), dtype=float)
    truth /= truth.sum(1, keepdims=True)
    truth[labelled] = check.labels[labelled, None] == np.arange(truth.shape[1])
    was, now = (truth[np.arange(len(truth)), labels] for labels in (before, after))
    return DomainParity(
        images=len(truth),
        agreement=float((before == after).mean()),
        labelled=int(labelled.sum()),
        torch_accuracy=float(was[labelled].mean()) if labelled.any() else None,
        accuracy=float(now[labelled].mean()) if labelled.any() else None,
        loss=float((was - now).mean()),
    )
