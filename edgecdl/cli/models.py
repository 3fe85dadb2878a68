"""Commands that can work on an exported model, with no project and no torch."""

from dataclasses import asdict
from pathlib import Path

import click

from edgecdl.cli.common import (
    PATH,
    device_option,
    json_option,
    open_project,
    percent,
    print_predictions,
    project_option,
    show,
    table,
)
from edgecdl.evaluation import evaluate_export
from edgecdl_runtime import Classifier
from edgecdl_runtime.sources import find_images


@click.command()
@click.argument("model", type=PATH)
@click.argument("inputs", type=PATH, nargs=-1, required=True)
@json_option
def predict(model: Path, inputs: tuple[Path, ...], as_json: bool) -> None:
    """Classify images, or folders of them, with a bundle or an .onnx file.

    Example: edgecdl predict belt.edgecdl frames/ --json
    """
    classifier = Classifier(model)
    paths = [image for path in inputs for image in find_images(path)]
    print_predictions(classifier.predict, paths, as_json)


@click.command("eval")
@click.argument("data", type=PATH)
@click.option("--model", type=PATH, help="Score this exported file, not a version.")
@click.option("--version", type=int, help="Default: the current version.")
@device_option
@project_option
@json_option
def evaluate(
    data: Path,
    model: Path | None,
    version: int | None,
    device: str | None,
    project: Path,
    as_json: bool,
) -> None:
    """Measure accuracy on labelled images: class folders or a CSV file.

    Example: edgecdl eval photos/test --version 1
    """
    if model and (version is not None or device):
        raise click.UsageError("--model goes with neither --version nor --device")
    if model:
        result = evaluate_export(model, data)
    else:
        result = open_project(project).evaluate(data, version=version, device=device)
    skipped = f" UNREADABLE images skipped: {result.unreadable}." if result.unreadable else ""
    show(
        as_json,
        asdict(result),
        f"Accuracy {percent(result.accuracy)} on {result.count} images; balanced "
        f"{percent(result.balanced_accuracy)}.{skipped}\n"
        + table([["", name, percent(share)] for name, share in result.per_class.items()]),
    )


COMMANDS = [predict, evaluate]
