"""Run a device for long on frames that keep changing. It needs only the runtime."""

import re
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from statistics import mean, median

import click
import numpy as np

from edgecdl.cli.common import PATH, table
from edgecdl_runtime import Classifier, Device
from edgecdl_runtime.frames.folders import find_images
from edgecdl_runtime.frames.images import Pixels, prepare
from tools.common import Tool

_SCENES = 200
_BLOCK = 100  # frames in each turn


def crops(data: Path, size: int) -> Iterator[Pixels]:
    """Yield ever-new parts of real images, so that the buffer has the most work to do."""
    paths, random = find_images(data), np.random.default_rng(0)
    scenes = [prepare(path, 2 * size) for path in paths[:: -(-len(paths) // _SCENES)]]
    for _ in count():
        top, left = random.integers(size, size=2)
        yield scenes[random.integers(len(scenes))][top : top + size, left : left + size].copy()


def _own(file: str, key: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self", file).read_text())[0])


def soak(device: Device, frames: Iterator[Pixels], total: int) -> None:
    rows = [["frames", "seconds", "memory, MB", "buffer, MiB", "written, MiB"]]
    start = time.monotonic()
    for tenth in range(1, 11):
        for frame in islice(frames, total // 10):
            device.predict(frame)
        size, written = (device.state / "buffer.sqlite").stat().st_size, _own("io", "wchar")
        figures = (
            time.monotonic() - start,
            _own("status", "VmRSS") / 977,
            size / 2**20,
            written / 2**20,
        )
        rows.append([f"{total // 10 * tenth}", *(f"{figure:.1f}" for figure in figures)])
    click.echo(f"{table(rows)}\n{device.status()}")


def overhead(device: Device, frames: Iterator[Pixels], total: int) -> None:
    """Take turns with a bare classifier. A flush keeps the device's work out of its turn."""
    bare: Classifier = device.classifier
    times: dict[str, list[float]] = {"Classifier": [], "Device": []}
    for _ in range(total // _BLOCK):
        block = list(islice(frames, _BLOCK))
        for name, predict in (("Classifier", bare.predict), ("Device", device.predict)):
            for frame in block:
                started = time.perf_counter()
                predict(frame)
                times[name].append(1000 * (time.perf_counter() - started))
        device.flush()
    rows = [
        [name, *(f"{ms:.2f}" for ms in (median(found), mean(found), np.quantile(found, 0.99)))]
        for name, found in times.items()
    ]
    click.echo(table([["ms", "median", "mean", "p99"], *rows]))


@click.command(cls=Tool)
@click.argument("state", type=PATH)
@click.argument("data", type=PATH)
@click.option("--frames", "total", type=click.IntRange(_BLOCK), default=200_000)
@click.option("--latency", is_flag=True, help="Measure what buffering adds to each frame.")
def main(state: Path, data: Path, total: int, latency: bool) -> None:
    """Fill the buffer of a spare device's STATE, with frames cut from the images under DATA."""
    with Device(state) as device:
        frames = crops(data, device.classifier.card.image_size)
        (overhead if latency else soak)(device, frames, total)


if __name__ == "__main__":
    main()
