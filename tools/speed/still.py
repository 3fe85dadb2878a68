"""A fixed camera where little moves: what passing over unchanged frames saves, and changes."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
from PIL import Image

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl.data.listing import read_listing
from edgecdl_runtime import Device
from edgecdl_runtime.frames.images import Pixels
from tools.common import Tool, markdown_table
from tools.device.common import new_device
from tools.speed import scenes

_SIZE, _NOISE, _STAY = (1920, 1080), 3, 100  # σ in levels; frames between two changes

Answers = list[tuple[str, bool]]


def camera(photos: Sequence[Path], frames: int) -> Iterator[Pixels]:
    """The background stays. Now and then, another photo takes the middle of the frame."""
    random, scene = np.random.default_rng(0), scenes.mosaic(photos, _SIZE, 0)
    grain = random.normal(0, _NOISE, (2 * len(scene), *scene.shape[1:])).round().astype(np.int16)
    for number in range(frames):
        if not number % _STAY:
            with Image.open(photos[random.integers(len(photos))]) as photo:
                scene[90:990, 360:1560] = photo.convert("RGB").resize((1200, 900))
        top = random.integers(len(scene))
        yield (scene + grain[top : top + len(scene)]).clip(0, 255).astype(np.uint8)


def as_arrays(
    state: Path, frames: Callable[[], Iterator[Pixels]], skip: bool
) -> tuple[float, Answers]:
    seconds, answers = 0.0, []
    with Device(state) as device:
        for frame in frames():
            started = time.perf_counter()
            found = device.predict(frame, skip_unchanged=skip)
            seconds += time.perf_counter() - started
            answers.append((found.label, found.unknown))
    return seconds, answers


def as_video(state: Path, video: Path, skip: bool) -> tuple[float, Answers]:
    command = ["-m", "edgecdl", "device", "run", video, "--json", "--state", state]
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, *command, *["--skip-unchanged"] * skip])
    seconds, lines = time.perf_counter() - started, map(json.loads, output.splitlines())
    return seconds, [(line["label"], line["unknown"]) for line in lines]


def compared(run: Callable[[bool], tuple[float, Answers]]) -> list[object]:
    (slow, expected), (quick, found) = run(False), run(True)
    same = (np.array(expected) == np.array(found)).sum(0)
    times = (f"{1000 * seconds / len(found):.1f}" for seconds in (slow, quick))
    return [*times, f"{slow / quick:.1f}", *(f"{count} of {len(found)}" for count in same)]


@click.command(cls=Tool)
@click.argument("project", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, required=True, help="For the video and the exports.")
@click.option("--precision", type=click.Choice(["fp32", "int8"]), default="int8")
@click.option("--frames", type=click.IntRange(1), default=1200)
def main(project: Path, data: Path, out: Path, precision: str, frames: int) -> None:
    """Show a device of the PROJECT noisy 1080p frames, made from the labelled DATA."""
    out.mkdir(parents=True, exist_ok=True)
    if not (bundle := out / f"{precision}.edgecdl").exists():
        Project(project).export(bundle, precision=precision, target="cpu")
    new_device(Project(project), bundle, state := out / "device").close()
    shown = partial(camera, [entry.path for entry in read_listing(data)], frames)
    if not (video := out / f"still-{frames}.mp4").exists():
        scenes.write_video(video, shown())
    rows = [
        ["arrays", *compared(partial(as_arrays, state, shown))],
        ["H.264, start-up included", *compared(partial(as_video, state, video))],
    ]
    header = ["", "every frame, ms", "skipping, ms", "gain", "same label", "same `unknown`"]
    click.echo(markdown_table(header, rows))


if __name__ == "__main__":
    main()
