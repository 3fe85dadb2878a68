"""Choose a backend: it must pass the model's probes, and of those that do, the fastest wins."""

import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from edgecdl_runtime.errors import BackendError, MissingExtraError
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.statistics.gmm import Floats

_LOGIT_SLACK = 20  # a logit is 16 times a cosine, so it moves at most 16 times as far
_TIMED_RUNS = 3


class Backend(Protocol):
    name: str

    def run(self, images: Pixels) -> tuple[Floats, Floats]:
        """Return the logits (N, C) and embeddings (N, D) of prepared images (N, S, S, 3)."""


def in_batches(
    run: Callable[[Pixels], tuple[Floats, Floats]], images: Pixels, size: int
) -> tuple[Floats, Floats]:
    outputs = [run(images[start : start + size]) for start in range(0, len(images), size)]
    logits, embeddings = map(np.concatenate, zip(*outputs, strict=True))
    return logits, embeddings


class Singly:
    """For a graph that scales a batch as a whole, so that its images would affect each other."""

    def __init__(self, backend: Backend) -> None:
        self.name, self._backend = backend.name, backend

    def run(self, images: Pixels) -> tuple[Floats, Floats]:
        return in_batches(self._backend.run, images, 1)


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str


def choose(openers: Mapping[str, Callable[[], Backend]], card: Card) -> Choice:
    """Open each of the named backends. None stands in for another that was not offered."""
    passed, problems = [], []
    for name, open_backend in openers.items():
        try:
            passed.append(probed(open_backend(), card))
        except (BackendError, MissingExtraError, OSError) as error:  # such as a read-only cache
            problems.append(f"{name}: {error}")
    if not passed:
        raise BackendError(f"the model cannot run on {'; nor on '.join(problems)}")
    if len(passed) == 1:
        return Choice(passed[0], "; ".join(["it passes the probes", *problems]))
    times = {backend.name: _milliseconds(backend, card) for backend in passed}
    listed = ", ".join(f"{name} {time:.1f} ms" for name, time in times.items())
    fastest = min(passed, key=lambda backend: times[backend.name])
    return Choice(fastest, "; ".join([f"the fastest to pass the probes ({listed})", *problems]))


def probed(backend: Backend, card: Card) -> Backend:
    probes = card.probes
    logits, embeddings = in_batches(backend.run, probes.images(card.image_size), 1)
    if (logits.shape, embeddings.shape) != (probes.logits.shape, probes.embeddings.shape):
        raise BackendError("it fails its probes (the outputs are another model's)")
    distance = np.linalg.norm(embeddings - probes.embeddings, axis=1).max()
    gap = np.abs(logits - probes.logits).max()
    if not (distance <= probes.tolerance and gap <= _LOGIT_SLACK * probes.tolerance):
        raise BackendError(
            f"it fails its probes (embeddings off by {distance:.3f}, logits by {gap:.3f}), "
            "so try another --backend or export another --precision"
        )
    return backend


def _milliseconds(backend: Backend, card: Card) -> float:
    image = card.probes.images(card.image_size)[:1]
    return 1000 * min(timeit.repeat(lambda: backend.run(image), number=1, repeat=_TIMED_RUNS))
