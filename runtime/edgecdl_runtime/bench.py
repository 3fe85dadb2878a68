"""Measure how fast a model takes an encoded picture to its label."""

import io
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat, takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.classifier import Classifier
from edgecdl_runtime.frames.images import prepare

_STAGES = ("decode", "inference", "label", "total")
_WARM_UP = 3
_START_UP = """
import pathlib, sys
from edgecdl_runtime import Classifier
Classifier(sys.argv[1], sys.argv[2], threads=int(sys.argv[3])).predict(sys.stdin.buffer.read())
print(pathlib.Path("/proc/self/status").read_text(errors="replace"))
"""


@dataclass(frozen=True)
class Latency:
    p50: float  # ms
    p99: float


@dataclass(frozen=True)
class Bench:
    backend: str
    backend_reason: str
    precision: str
    runs: int
    latency_ms: dict[str, Latency]  # by stage, for one picture at a time
    images_per_second: float  # with several in hand, as for a folder
    startup_seconds: float  # of a new process, to its first label
    peak_memory_mb: float  # that process's resident memory, which leaves out a GPU's own


def sample_frame() -> bytes:
    """Return a 1080p JPEG with detail at every scale, so that it decodes as slowly as a photo."""
    random, size = np.random.default_rng(0), (1920, 1080)
    grids = [random.integers(256, size=(9 * n, 16 * n, 3), dtype=np.uint8) for n in (1, 5, 20, 80)]
    layers = [Image.fromarray(grid).resize(size) for grid in grids]
    frame = layers[0]
    for layer, share in zip(layers[1:], (0.3, 0.15, 0.06), strict=True):
        frame = Image.blend(frame, layer, share)
    file = io.BytesIO()
    frame.save(file, "JPEG", quality=90)
    return file.getvalue()


def bench(model: Path, picture: bytes, seconds: float, backend: BackendName, threads: int) -> Bench:
    """Spend about `seconds` on latency and as long on throughput."""
    classifier = Classifier(model, backend, threads=threads)  # first, so that an engine is cached
    for _ in range(_WARM_UP):
        classifier.predict(picture)
    times = [_time_stages(classifier, frame) for frame in _repeated(picture, seconds)]
    p50, p99 = 1000 * np.quantile(times, [0.5, 0.99], axis=0)
    many = classifier if threads else Classifier.for_many(model, backend)
    started = time.perf_counter()
    count = sum(1 for _ in many.predict_all(_repeated(picture, seconds)))
    throughput = count / (time.perf_counter() - started)
    startup, memory = _start_up(model, picture, backend, threads)
    return Bench(
        backend=classifier.backend.name,
        backend_reason=classifier.backend_reason,
        precision=classifier.card.precision,
        runs=len(times),
        latency_ms=dict(zip(_STAGES, map(Latency, p50.tolist(), p99.tolist()), strict=True)),
        images_per_second=throughput,
        startup_seconds=startup,
        peak_memory_mb=memory,
    )


def _repeated(picture: bytes, seconds: float) -> Iterator[bytes]:
    end = time.perf_counter() + seconds
    yield picture
    yield from takewhile(lambda _: time.perf_counter() < end, repeat(picture))


def _time_stages(classifier: Classifier, picture: bytes) -> list[float]:
    marks = [time.perf_counter()]
    pixels = prepare(picture, classifier.card.image_size)
    marks.append(time.perf_counter())
    outputs = classifier.backend.run(pixels[None])
    marks.append(time.perf_counter())
    classifier.interpret(*outputs)
    marks.append(time.perf_counter())
    return [*np.diff(marks), marks[-1] - marks[0]]


def _start_up(model: Path, picture: bytes, backend: str, threads: int) -> tuple[float, float]:
    command = [sys.executable, "-c", _START_UP, str(model), backend, str(threads)]
    started = time.perf_counter()
    status = subprocess.run(command, input=picture, stdout=subprocess.PIPE, check=True).stdout
    (peak,) = re.findall(rb"VmHWM:\s*(\d+) kB", status)
    return time.perf_counter() - started, int(peak) * 1024 / 1e6
