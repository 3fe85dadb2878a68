"""Numbers to coordinates, for the page's SVG. No I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.preprocessing import normalize

from edgecdl.rounds.history import Version
from edgecdl_runtime.statistics.gmm import Floats, Gmm

WIDTH, HEIGHT = 920, 240  # of the accuracy plot
_MOST_TICKS = 16
_RADII = (235, 165)  # of the oval that the classes lie on
_DEVIATIONS = 2
_SOFTNESS = 0.7  # scales logits, so that sure images do not all coincide
_DRAWS = 400


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    text: str


@dataclass(frozen=True)
class Lines:
    columns: list[Mark]
    rows: list[Mark]
    domains: dict[str, list[Mark]]  # empty for one that is unverified


@dataclass(frozen=True)
class Ellipse:
    x: float
    y: float
    radii: tuple[float, float]
    degrees: float


@dataclass(frozen=True)
class Map:
    points: list[tuple[float, float]]
    ellipses: list[Ellipse]  # of the classes


def accuracy_lines(versions: Sequence[Version]) -> Lines:
    shares = [s for version in versions for s in version.guard_accuracy.values() if s is not None]
    step = 0.05 if min(shares, default=0) >= 0.8 else 0.1 if min(shares, default=0) >= 0.5 else 0.25
    steps = max(4, math.ceil((1.001 - min(shares, default=0)) / step))
    low, stride = max(0, 1 - steps * step), math.ceil(len(versions) / _MOST_TICKS)
    places = {v.number: WIDTH * (n + 0.5) / len(versions) for n, v in enumerate(versions)}

    def height(share: float) -> float:
        return HEIGHT * (1 - share) / (1 - low)

    domains: dict[str, list[Mark]] = {}
    for version in versions:
        for name, share in version.guard_accuracy.items():
            marks = domains.setdefault(name, [])
            if share is not None:
                text = f"{name}, version {version.number}: {version.describe_guard(name)}"
                marks.append(Mark(places[version.number], height(share), text))
    levels = np.arange(1, low - 1e-6, -step)
    return Lines(
        columns=[Mark(x, HEIGHT, str(number)) for number, x in list(places.items())[::-stride]],
        rows=[Mark(0, height(level), f"{abs(level):.0%}") for level in levels],
        domains=domains,
    )


def class_map(
    gmm: Gmm, classes: NDArray[np.int64], embeddings: Floats, head: Callable[[Floats], Floats]
) -> Map:
    """Put the `classes` evenly round an oval, each pulling an image as `head`'s logits favour it.

    So any two versions share one layout. A ring describes draws from that class's Gaussian. Two
    classes span only a line, so there the height shows how near an image is to either.
    """
    angles, random = 2 * np.pi * np.arange(len(classes)) / len(classes), np.random.default_rng(0)
    anchors = -np.column_stack([np.cos(angles), np.sin(angles)]) * _RADII

    def place(points: Floats) -> Floats:
        units = normalize(points)
        places: Floats = softmax(_SOFTNESS * head(units)[:, classes], axis=1) @ anchors
        if len(classes) == 2:
            places[:, 1] = _RADII[1] * (2 * gmm.novelty(units).clip(0, 1) - 1)
        return places

    ellipses = []
    for mean, variances in zip(gmm.means[classes], gmm.smoothed_variances()[classes], strict=True):
        draws = place(random.normal(mean, np.sqrt(variances), (_DRAWS, len(mean))))
        (x, y), (values, vectors) = draws.mean(0), np.linalg.eigh(np.cov(draws.T))
        minor, major = _DEVIATIONS * np.sqrt(values.clip(0))
        ellipses.append(Ellipse(x, y, (major, minor), math.degrees(math.atan2(*vectors[::-1, 1]))))
    return Map([(x, y) for x, y in place(embeddings).tolist()], ellipses)
