"""Do the quick ways in cost accuracy, where a class shows in a thin line or a small mark?

A model learns from lossless 1080p files of a machined plate. It then sees new plates in each way
in, and a device sees a stream of them. Some flaws are faint, so that it is not always right.
"""

import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import av
import click
import numpy as np
from PIL import Image, ImageDraw

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl_runtime import Classifier, Device
from edgecdl_runtime.frames.images import Picture, Pixels
from edgecdl_runtime.frames.yuv import VideoFrame
from tools.common import Tool, markdown_table
from tools.device.common import new_device

_CLASSES = ("sound", "line", "mark")
_NOISE = 3  # σ, in levels


class Plates:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._grain = self._random.normal(0, _NOISE, (2 * 1080, 1920, 1)).astype(np.float32)

    def draw(self, label: str, faintest: int) -> Pixels:
        """A line is 1 or 2 pixels wide, and a mark 6 to 14. Exposure flickers by 1%."""
        plate, random = Image.new("L", (1920, 1080), 40), self._random
        pen, shade = ImageDraw.Draw(plate), 190 - int(random.integers(faintest, 150))
        pen.rounded_rectangle((200, 100, 1720, 980), 60, 190)
        x, y, dx, dy = random.integers((500, 350, -250, -200), (1420, 730, 250, 200)).tolist()
        if label == "line":
            pen.line((x - dx, y - dy, x + dx, y + dy), shade, int(random.integers(1, 3)))
        elif label == "mark":
            side = int(random.integers(6, 15))
            pen.rectangle((x, y, x + side - 1, y + side - 1), shade)
        lit = np.array(plate, np.float32)[..., None] * np.float32(random.uniform(0.99, 1.01))
        noisy = lit + self._grain[random.integers(1080) :][:1080]
        return noisy.clip(0, 255).astype(np.uint8).repeat(3, 2)


def ways_in(pixels: Pixels) -> Iterator[tuple[str, Picture]]:
    yield "as a lossless file", (image := Image.fromarray(pixels))
    yield "as an array", pixels
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    yield "as a JPEG", file.getvalue()
    yuv = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p")
    yield "as a YUV frame", VideoFrame(yuv)


def skipping(state: Path, plates: Plates, count: int, faintest: int) -> tuple[int, int, int]:
    """Every third plate has a flaw."""
    stream = count // 2 * ["line", "sound", "sound", "mark", "sound", "sound"]
    skipped, wrong, last = 0, 0, None
    with Device(state) as device:
        for label in stream:
            found = device.predict(pixels := plates.draw(label, faintest), skip_unchanged=True)
            if found is last:
                skipped += 1
                wrong += found.label != device.classifier.predict(pixels).label
            last = found
    return len(stream), skipped, wrong


def trained(out: Path, backbone: str) -> Path:
    if not (bundle := out / "model.edgecdl").exists():
        plates = Plates(0)
        for label in _CLASSES:
            (folder := out / "plates" / label).mkdir(parents=True)
            for number in range(60):
                plate = Image.fromarray(plates.draw(label, faintest=70))
                plate.save(folder / f"{number}.png", compress_level=0)
        project = Project.init(out / "project", backbone, 224, teacher="none")
        project.learn(out / "plates", "plates")
        project.export(bundle)
    return bundle


@click.command(cls=Tool)
@click.option("--out", type=PATH, required=True, help="Name it again to use the same model.")
@click.option("--backbone", default="mobilenetv3_large_100.ra_in1k")
@click.option("--plates", "count", type=click.IntRange(1), default=150, help="Of each class.")
def main(out: Path, backbone: str, count: int) -> None:
    """Train on drawn plates, and score each way in."""
    classifier, plates = Classifier(bundle := trained(out, backbone)), Plates(1)
    right: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(_CLASSES, 0))
    for label in count * _CLASSES:
        for way, picture in ways_in(plates.draw(label, faintest=20)):
            right[way][label] += classifier.predict(picture).label == label
    rows = [[way, *own.values()] for way, own in right.items()]
    click.echo(markdown_table([f"right, of {count}", *_CLASSES], rows))
    new_device(Project(out / "project"), bundle, out / "device").close()
    rows = [[faintest, *skipping(out / "device", plates, count, faintest)] for faintest in (20, 70)]
    click.echo("\n" + markdown_table(["faintest flaw", "frames", "skipped", "other labels"], rows))


if __name__ == "__main__":
    main()
