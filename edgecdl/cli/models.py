"""Commands that can work on an exported model, with no project and no torch."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import click

from edgecdl.cli.common import (
    PATH,
    backend_option,
    device_option,
    json_option,
    open_project,
    percent,
    project_option,
    show,
    table,
)
from edgecdl.cli.predictions import Result, print_predictions, top_option
from edgecdl.model.evaluation import evaluate_export
from edgecdl.model.intervals import Estimate
from edgecdl_runtime import Classifier, ImageError
from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.bench import bench as measure
from edgecdl_runtime.bench import sample_frame
from edgecdl_runtime.frames.files import Frame, frames_of, has_frames
from edgecdl_runtime.frames.folders import VIDEO_SUFFIXES, find_images, is_video
from edgecdl_runtime.frames.images import Picture
from edgecdl_runtime.system.files import read_file

_log = logging.getLogger(__name__)


@click.command()
@click.argument("model", type=PATH)
@click.argument("inputs", type=PATH, nargs=-1, required=True)
@click.option("--csv", "as_csv", is_flag=True, help="Print a table for a spreadsheet.")
@top_option
@backend_option
@json_option
def predict(
    model: Path,
    inputs: tuple[Path, ...],
    as_csv: bool,
    top: int | None,
    backend: BackendName,
    as_json: bool,
) -> None:
    """Classify images, folders of them or videos, with a bundle, an .onnx file or an .engine.

    Example: edgecdl predict belt.edgecdl frames/ --json
    """
    if as_csv and as_json:
        raise click.UsageError("choose one of --csv and --json")
    files = [file for path in inputs for file in _files(path)]
    single = len(files) == 1 and not has_frames(files[0])
    classifier = (Classifier if single else Classifier.for_many)(model, backend)
    results = _classified(classifier, chain.from_iterable(map(frames_of, files)))
    print_predictions(results, "csv" if as_csv else "json" if as_json else "text", top)


def _classified(classifier: Classifier, frames: Iterable[Frame]) -> Iterator[Result]:
    """Only their names wait for the predictions, since frames are large."""
    names: deque[tuple[str, int | None]] = deque()

    def picture_of(frame: Frame) -> Picture | ImageError:
        names.append((frame.path, frame.number))
        return frame.picture

    return (
        Result(*names.popleft(), found) for found in classifier.predict_all(map(picture_of, frames))
    )


def _files(path: Path) -> list[Path]:
    """A card's videos would bury its photos under a line for each frame, so they must be named."""
    files = find_images(path, VIDEO_SUFFIXES)
    if path.is_dir() and (videos := list(filter(is_video, files))):
        _log.warning("videos passed over: %d; name them, as in %s", len(videos), videos[0])
        return [file for file in files if not is_video(file)] or find_images(path)  # which refuses
    return files


@click.command()
@click.argument("model", type=PATH)
@click.option("--image", type=PATH, help="The picture to time. Default: a 1080p JPEG.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=5, help="For each measure.")
@click.option("--threads", type=click.IntRange(0, 256), default=0, help="Default: every core.")
@backend_option
@json_option
def bench(
    model: Path,
    image: Path | None,
    seconds: float,
    threads: int,
    backend: BackendName,
    as_json: bool,
) -> None:
    """Measure latency by stage, throughput, start-up time and peak memory.

    Example: edgecdl bench belt.edgecdl --image frame.jpg
    """
    picture = read_file(image, "an image") if image else sample_frame()
    result = measure(model, picture, seconds, backend, threads)
    rows = [[name, f"{ms.p50:.2f}", f"{ms.p99:.2f}"] for name, ms in result.latency_ms.items()]
    show(
        as_json,
        asdict(result),
        f"{result.precision} on {result.backend}, {result.runs} runs\n"
        + table([["stage", "p50, ms", "p99, ms"], *rows])
        + f"\nThroughput {result.images_per_second:.1f} images/s. Start-up "
        f"{result.startup_seconds:.2f} s, with a peak of {result.peak_memory_mb:.0f} MB.",
    )


@click.command("eval")
@click.argument("data", type=PATH)
@click.option("--model", type=PATH, help="Score this exported file, not a version.")
@click.option("--version", type=int, help="Default: the current version.")
@backend_option
@device_option
@project_option
@json_option
def evaluate(
    data: Path,
    model: Path | None,
    version: int | None,
    backend: BackendName,
    device: str | None,
    project: Path,
    as_json: bool,
) -> None:
    """Measure accuracy on labelled images: class folders or a CSV file.

    Example: edgecdl eval photos/test --version 1
    """
    if model and (version is not None or device):
        raise click.UsageError("--model goes with neither --version nor --device")
    if not model and backend != "auto":
        raise click.UsageError("--backend goes with --model; a version runs on --device")
    if model:
        result = evaluate_export(model, data, backend)
    else:
        result = open_project(project).evaluate(data, version=version, device=device)
    totals = dict(zip(result.classes, map(sum, result.confusion), strict=True))
    rows = [
        ["", name, Estimate.of(share, totals[name])] for name, share in result.per_class.items()
    ]
    skipped = f" UNREADABLE images skipped: {result.unreadable}." if result.unreadable else ""
    show(
        as_json,
        asdict(result),
        f"Accuracy {result.estimate}.{skipped}\n"
        f"Balanced {percent(result.balanced_accuracy)}, the mean of:\n{table(rows)}\n"
        f"Confidence is off by {100 * result.calibration_error:.1f} points on average.",
    )


COMMANDS = [predict, bench, evaluate]
