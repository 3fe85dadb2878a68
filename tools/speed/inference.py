"""From a 1080p JPEG to its label: edgecdl and its rivals take turns, with equal threads."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import click
import numpy as np
import timm
import torch
from PIL import Image

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl.data.listing import read_listing
from edgecdl_runtime import Classifier
from tools.common import Tool, markdown_table
from tools.speed.rivals import RIVALS, SIZE

_FRAMES = 24
_PAUSE = 0.1  # seconds, for the last contender's threads to stop spinning


@dataclass(frozen=True)
class Contender:
    one: Callable[[Path], object]
    many: Callable[[Sequence[Path]], object]
    command: list[object]  # a whole process, less its image


def write_frames(data: Path, folder: Path, quality: int) -> list[Path]:
    """Tile real images into 1080p frames: enlarged ones would be too smooth and decode quickly."""
    entries, side = read_listing(data), 216
    for number in range(_FRAMES):
        frame = Image.new("RGB", (1920, 1080))
        for cell in range(45):
            with Image.open(entries[(45 * number + cell) * 7 % len(entries)].path) as tile:
                frame.paste(tile.resize((side, side)), (cell % 9 * side, cell // 9 * side))
        frame.save(folder / f"{number}.jpg", quality=quality)
    return [folder / f"{number}.jpg" for number in range(_FRAMES)]


def contenders(project: Project, folder: Path, threads: int) -> dict[str, Contender]:
    name, plain, found = project.versions.backbone.name, folder / "plain.onnx", {}
    if not plain.exists():
        model, example = timm.create_model(name, pretrained=True), torch.zeros(1, 3, SIZE, SIZE)
        torch.onnx.export(model.eval(), (example,), plain, external_data=False, verbose=False)
    for rival, make in RIVALS.items():
        if find_spec(rival):
            source = name if rival == "torch" else str(plain)
            one = make(source, threads)
            command = ["-m", "tools.speed.rivals", rival, source, threads]
            found[rival] = Contender(one, partial(_one_by_one, one), command)
    for precision in ("fp32", "int8"):
        if not (path := folder / f"{precision}.edgecdl").exists():
            project.export(path, precision=precision)
        ours = Classifier(path, "cpu", threads=threads)
        command = ["-m", "edgecdl", "predict", "--backend", "cpu", path]
        found[f"edgecdl {precision}"] = Contender(
            ours.predict, partial(_all, Classifier.for_many(path, "cpu")), command
        )
    return found


def _one_by_one(predict: Callable[[Path], object], paths: Sequence[Path]) -> object:
    return [predict(path) for path in paths]


def _all(classifier: Classifier, paths: Sequence[Path]) -> object:
    return list(classifier.predict_all(paths))


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def whole_process(command: list[object]) -> tuple[float, float]:
    """Return its seconds and peak MB. A small parent starts it, as a child inherits that peak."""
    script = Path(__file__).with_name("peak.py")
    line = [sys.executable, script, sys.executable, *map(str, command)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # or torch's time would include the network's
    seconds, megabytes = subprocess.check_output(line, env=offline).split()
    return float(seconds), float(megabytes)


@click.command(cls=Tool)
@click.argument("project", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, required=True, help="For the frames and the exports.")
@click.option("--turns", type=click.IntRange(1), default=5)
@click.option("--quality", type=click.IntRange(1, 100), default=90, help="Of the JPEGs.")
def main(project: Path, data: Path, out: Path, turns: int, quality: int) -> None:
    """Time a PROJECT of 224 px on every core, with frames made from the labelled DATA."""
    if Project(project).versions.backbone.image_size != SIZE:
        raise click.ClickException(f"the rivals run at {SIZE} px, so the project must too")
    out.mkdir(parents=True, exist_ok=True)
    frames = write_frames(data, out, quality)
    field = contenders(Project(project), out, len(os.sched_getaffinity(0)))
    found: dict[str, list[tuple[float, ...]]] = {name: [] for name in field}
    for _ in range(turns):
        for name, contender in field.items():
            time.sleep(_PAUSE)
            latency = median(_seconds(contender.one, frame) for frame in frames)
            rate = 2 * len(frames) / _seconds(contender.many, 2 * frames)
            time.sleep(_PAUSE)
            found[name].append(
                (1000 * latency, rate, *whole_process([*contender.command, frames[0]]))
            )
    medians = {name: np.median(figures, axis=0) for name, figures in found.items()}
    rows = [[name, *(f"{figure:.4g}" for figure in row)] for name, row in medians.items()]
    click.echo(markdown_table(["", "ms an image", "images/s", "process, s", "process, MB"], rows))
    click.echo(f"\nThe frames are {median(path.stat().st_size for path in frames) / 1000:.0f} kB.")


if __name__ == "__main__":
    main()
