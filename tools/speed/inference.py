"""Every way in, from a frame to its label: edgecdl and an expert's pipeline take turns."""

import io
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from statistics import median

import click
import numpy as np
from PIL import Image

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl.data.listing import read_listing
from edgecdl_runtime import Classifier, Device
from edgecdl_runtime.formats.bundle import Bundle
from edgecdl_runtime.frames.images import Pixels, prepare
from tools.common import Tool, markdown_table, remembered
from tools.device.common import new_device
from tools.device.servers import free_port, is_listening, replaying, rtsp_server
from tools.speed import scenes
from tools.speed.expert import Expert

_SIZES = {"480p": (640, 480), "1080p": (1920, 1080), "4K": (3840, 2160)}
_PICTURES, _CLIP = 12, 50  # different ones; frames of video, which repeat
_LIVE_RATE, _LIVE_FRAMES = 10, 40
_PAUSE = 0.1  # seconds, for the last contender's threads to stop spinning

Timer = Callable[[], float]  # gives the seconds for one frame


def each(function: Callable[..., object], inputs: Sequence[object]) -> float:
    times = []
    for one in inputs:
        started = time.perf_counter()
        function(one)
        times.append(time.perf_counter() - started)
    return median(times)


def whole_process(command: Sequence[object], frames: int) -> float:
    started = time.perf_counter()
    with _running(command) as process:
        if (lines := len(process.stdout.readlines())) != frames or process.wait():
            raise RuntimeError(f"{command[0]} gave {lines} labels for {frames} frames")
    return (time.perf_counter() - started) / frames


def cpu_time(command: Sequence[object]) -> float:
    """A camera sets the pace, so take the processor time that each of its frames costs."""
    with _running(command) as process:
        marks = []
        for _ in range(2):  # the first stretch holds the start-up
            list(islice(process.stdout, _LIVE_FRAMES))
            ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
            marks.append(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"))
    return (marks[1] - marks[0]) / _LIVE_FRAMES


def over_http(command: Sequence[object], jpegs: Sequence[bytes]) -> float:
    port = free_port()
    with _running([*command, port]) as server, closing(HTTPConnection("127.0.0.1", port)) as client:
        while not is_listening(port) and server.poll() is None:
            time.sleep(0.05)

        def post(jpeg: bytes) -> None:
            client.request("POST", "/predict", jpeg, {"Content-Type": "image/jpeg"})
            if b"label" not in (answer := client.getresponse().read()):
                raise RuntimeError(answer)

        return each(post, 3 * jpegs)


@contextmanager
def _running(command: Sequence[object]) -> Iterator[subprocess.Popen[bytes]]:
    line = [sys.executable, "-m", *map(str, command)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@dataclass
class Race:
    """Each of its `WAYS` yields edgecdl's timer, and then the expert's."""

    WAYS = ("network", "array", "device", "jpeg", "regions", "folder", "video", "http", "rtsp")

    bundle: Path
    graph: Path  # the expert's
    state: Path
    photos: Sequence[Path]
    size: tuple[int, int]
    folder: Path
    frames: int  # of a video; a folder has half as many

    @cached_property
    def arrays(self) -> list[Pixels]:
        return [scenes.mosaic(self.photos, self.size, number) for number in range(_PICTURES)]

    @cached_property
    def jpegs(self) -> list[bytes]:
        files = [io.BytesIO() for _ in self.arrays]
        for pixels, file in zip(self.arrays, files, strict=True):
            Image.fromarray(pixels).save(file, "JPEG")
        return [file.getvalue() for file in files]

    @cached_property
    def clip(self) -> Path:
        frames = scenes.panning(self.arrays[0], _CLIP)
        return scenes.write_video(self.folder / "clip.mp4", frames, self.frames // _CLIP)

    @contextmanager
    def timers(self, way: str) -> Iterator[list[Timer]]:
        with closing(getattr(self, f"_{way}")()) as made:
            yield list(islice(made, 2))

    def _network(self) -> Iterator[Timer]:
        ours = Classifier(self.bundle)
        prepared = [prepare(pixels, ours.card.image_size)[None] for pixels in self.arrays]
        yield partial(each, ours.backend.run, prepared)
        yield partial(each, Expert(self.graph).infer, prepared)

    def _array(self) -> Iterator[Timer]:
        yield partial(each, partial(Classifier(self.bundle).predict, color="bgr"), self.arrays)
        yield partial(each, Expert(self.graph).array, self.arrays)

    def _device(self) -> Iterator[Timer]:
        with Device(self.state) as device:

            def timed() -> float:
                seconds = each(partial(device.predict, color="bgr"), 3 * self.arrays)
                device.flush()  # or the rest of its background work would slow the expert
                return seconds

            yield timed
            yield partial(each, Expert(self.graph).array, self.arrays)

    def _jpeg(self) -> Iterator[Timer]:
        yield partial(each, Classifier(self.bundle).predict, self.jpegs)
        yield partial(each, Expert(self.graph).jpeg, self.jpegs)

    def _regions(self) -> Iterator[Timer]:
        boxes, frames = scenes.grid(self.size), self.arrays[:1]
        ours = partial(Classifier(self.bundle).predict_regions, boxes=boxes, color="bgr")
        yield partial(each, ours, frames)
        yield partial(each, partial(Expert(self.graph).regions, boxes=boxes), frames)

    def _folder(self) -> Iterator[Timer]:
        paths = [self.folder / f"{number}.jpg" for number in range(self.frames // 2)]
        for number, path in enumerate(paths):
            path.write_bytes(self.jpegs[number % _PICTURES])
        yield partial(whole_process, ["edgecdl", "predict", self.bundle, *paths], len(paths))
        yield partial(whole_process, [*self._expert, "files", *paths], len(paths))

    def _video(self) -> Iterator[Timer]:
        frames = self.frames // _CLIP * _CLIP
        yield partial(whole_process, ["edgecdl", "predict", self.bundle, self.clip], frames)
        yield partial(whole_process, [*self._expert, "video", self.clip], frames)

    def _http(self) -> Iterator[Timer]:
        ours = ["edgecdl", "device", "serve", "--state", self.state, "--port"]
        yield partial(over_http, ours, self.jpegs)
        yield partial(over_http, [*self._expert, "serve"], self.jpegs)

    def _rtsp(self) -> Iterator[Timer]:
        if not (program := shutil.which("mediamtx")):
            raise click.ClickException("the way `rtsp` needs mediamtx on the PATH")
        url = f"rtsp://user:word@127.0.0.1:{(port := free_port())}/camera"
        server = rtsp_server(program, self.folder, port, "user", "word")
        with server, replaying(url, self.clip, _LIVE_RATE):
            yield partial(cpu_time, ["edgecdl", "device", "run", url, "--state", self.state])
            yield partial(cpu_time, [*self._expert, "live", url])

    @property
    def _expert(self) -> list[object]:
        return ["tools.speed.expert", self.graph]


def milliseconds(race: Race, way: str, turns: int) -> list[float]:
    with race.timers(way) as timers:
        times = [[time.sleep(_PAUSE) or timer() for timer in timers] for _ in range(turns)]
    return (1000 * np.median(times, 0)).tolist()


def exported(project: Project, folder: Path, precision: str) -> tuple[Path, Path]:
    """Return a bundle, and its graph as a file."""
    if not (bundle := folder / f"{precision}.edgecdl").exists():
        project.export(bundle, precision=precision, target="cpu")
    (graph := bundle.with_suffix(".onnx")).write_bytes(
        Bundle.from_bytes(bundle.read_bytes(), str(bundle)).graph
    )
    return bundle, graph


def _inference_time(graph: Path) -> float:
    expert = Expert(graph)
    return each(expert.infer, np.zeros((9, 1, expert.size, expert.size, 3), np.uint8))


@click.command(cls=Tool)
@click.argument("project", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, required=True, help="Name it again to resume.")
@click.option("--precision", type=click.Choice(["fp32", "int8"]), default="int8")
@click.option("--way", "ways", type=click.Choice(Race.WAYS), multiple=True, default=Race.WAYS)
@click.option(
    "--size", "sizes", type=click.Choice(list(_SIZES)), multiple=True, default=list(_SIZES)
)
@click.option("--frames", type=click.IntRange(_CLIP), default=1200, help="Of the video.")
@click.option("--turns", type=click.IntRange(1), default=3)
def main(
    project: Path,
    data: Path,
    out: Path,
    precision: str,
    ways: Sequence[str],
    sizes: Sequence[str],
    frames: int,
    turns: int,
) -> None:
    """Time a PROJECT's model on every core, with frames made from the labelled DATA.

    The expert gets the same file, or the FP32 one if OpenVINO is faster with that.
    """
    out.mkdir(parents=True, exist_ok=True)
    opened, photos = Project(project), [entry.path for entry in read_listing(data)]
    bundle, same = exported(opened, out, precision)
    graph = min([same, exported(opened, out, "fp32")[1]], key=_inference_time)
    new_device(opened, bundle, state := out / "device").close()
    columns = []
    for size in sizes:
        race = Race(bundle, graph, state, photos, _SIZES[size], out, frames)
        saved = partial(remembered, out / "results.json")
        pairs = [saved(f"{precision} {size} {w}", milliseconds, race, w, turns) for w in ways]
        columns.append([f"{own:.1f} / {rival:.1f} = {rival / own:.2f}" for own, rival in pairs])
    click.echo(f"edgecdl ({Classifier(bundle).backend.name}) / the expert ({graph.name}), in ms\n")
    click.echo(markdown_table(["", *sizes], zip(ways, *columns, strict=True)))


if __name__ == "__main__":
    main()
