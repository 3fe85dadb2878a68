"""Numbers to coordinates, for the page's SVG. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgecdl.history import Version
from edgecdl_runtime.gmm import Floats, Gmm

WIDTH, HEIGHT = 920, 240  # of the accuracy plot
_MOST_TICKS = 16
_RADIUS = 135  # of the circle that class means lie on
_DEVIATIONS = 2
_RIDGE = 1e-4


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
    steps = max(2, math.ceil((1.001 - min(shares, default=0)) / step))
    low, stride = max(0, 1 - steps * step), math.ceil(len(versions) / _MOST_TICKS)
    places = {v.number: WIDTH * (n + 0.5) / len(versions) for n, v in enumerate(versions)}

    def height(share: float) -> float:
        return HEIGHT * (1 - share) / (1 - low)

    domains: dict[str, list[Mark]] = {}
    for version in versions:
        for name, share in version.guard_accuracy.items():
            marks = domains.setdefault(name, [])
            if share is not None:
                text = f"{name}, version {version.number}: {share:.1%}"
                marks.append(Mark(places[version.number], height(share), text))
    levels = np.arange(1, low - 1e-6, -step)
    return Lines(
        columns=[Mark(x, HEIGHT, str(number)) for number, x in list(places.items())[::-stride]],
        rows=[Mark(0, height(level), f"{abs(level):.0%}") for level in levels],
        domains=domains,
    )


def class_map(gmm: Gmm, classes: NDArray[np.int64], embeddings: Floats) -> Map:
    """Project by the linear map that puts the `classes`' means evenly round a circle.

    So any two versions share one layout, and a Gaussian stays an ellipse. Two classes span only a
    line, so their second axis is the direction in which the embeddings vary most besides.
    """
    centre = gmm.means[classes].mean(0)
    means, angles = gmm.means[classes] - centre, 2 * np.pi * np.arange(len(classes)) / len(classes)
    circle = _RADIUS * np.column_stack([-np.cos(angles), -np.sin(angles)])
    matrix = means.T @ np.linalg.solve(means @ means.T + _RIDGE * np.eye(len(means)), circle)
    if len(classes) == 2:
        rest = embeddings - centre - (embeddings - centre) @ np.linalg.pinv(means) @ means
        matrix[:, 1] = _RADIUS * np.linalg.svd(rest, full_matrices=False)[2][0]
    ellipses = []
    for (x, y), variances in zip(means @ matrix, gmm.smoothed_variances()[classes], strict=True):
        values, vectors = np.linalg.eigh(matrix.T @ (variances[:, None] * matrix))
        minor, major = _DEVIATIONS * np.sqrt(values.clip(0))
        ellipses.append(Ellipse(x, y, (major, minor), math.degrees(math.atan2(*vectors[::-1, 1]))))
    return Map([(x, y) for x, y in ((embeddings - centre) @ matrix).tolist()], ellipses)
