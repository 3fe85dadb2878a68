"""How the time and the memory of each command grow with the number of images."""

import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import click
from PIL import Image

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl_runtime.frames.folders import visible
from tools.benchmark.setting import BACKBONE, IMAGE_SIZE
from tools.common import Tool, log, markdown_table
from tools.device.soak import crops

_SIDE = 160  # of the files
_SMALL = 450  # images in a round of the usual size


def write_crops(data: Path, folder: Path, count: int) -> Path:
    """Cut `count` different JPEGs from the class folders under `data`."""
    classes = visible(data)
    for place, source in enumerate(classes):
        (folder / source.name).mkdir(parents=True)
        share = len(range(place, count, len(classes)))
        for number, pixels in enumerate(islice(crops(source, _SIDE), share)):
            Image.fromarray(pixels).save(folder / source.name / f"{number}.jpg", quality=90)
    return folder


def whole_process(command: list[object]) -> tuple[float, float]:
    """Return its seconds and peak MB. A small parent starts it, as a child inherits that peak."""
    script = Path(__file__).with_name("peak.py")
    line = [sys.executable, script, sys.executable, *map(str, command)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # or the time would include the network's
    seconds, megabytes = subprocess.check_output(line, env=offline).split()
    return float(seconds), float(megabytes)


@click.command(cls=Tool)
@click.argument("labelled", type=PATH)
@click.argument("unlabelled", type=PATH)
@click.option("--out", type=PATH, required=True, help="A scratch folder.")
@click.option("-n", "sizes", type=int, multiple=True, default=[5000, 100_000], help="Images.")
@click.option("--image-size", type=int, default=IMAGE_SIZE)
@click.option("--epochs", type=click.IntRange(1), default=1, help="Of each round.")
def main(
    labelled: Path, unlabelled: Path, out: Path, sizes: list[int], image_size: int, epochs: int
) -> None:
    """Run each command as a process of its own, on crops of two domains' class folders."""
    rows = []
    for count in sizes:
        shutil.rmtree(folder := out / str(count), ignore_errors=True)
        first = write_crops(labelled, folder / "first", count)
        second = write_crops(unlabelled, folder / "second", count)
        project = Project.init(folder / "project", BACKBONE, image_size, teacher="none")
        small = write_crops(unlabelled, folder / "small", _SMALL)
        where, model = ["--project", project.folder], folder / "model.onnx"
        options = ["--epochs", epochs, *where]
        commands = {
            "learn": ["learn", first, "--domain", "first", *options],
            f"adapt, on {_SMALL} more": ["adapt", small, "--domain", "small", *options],
            **{name: [name, *where] for name in ("log", "fleet", "classes")},
            "adapt, on as many more": ["adapt", second, "--domain", "second", *options],
            "export": ["export", "-o", model, *where],
            "predict": ["predict", model, second],
        }
        for name, command in commands.items():
            seconds, megabytes = whole_process(["-m", "edgecdl", *command])
            rows.append([name, count, f"{seconds:.1f}", f"{megabytes:.0f}"])
            log.info("%s", rows[-1])
    click.echo(markdown_table(["command", "images", "seconds", "peak memory, MB"], rows))


if __name__ == "__main__":
    main()
