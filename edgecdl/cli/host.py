"""Commands that set a project up, and take models and reports out of it."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import click

from edgecdl.cli.common import (
    PATH,
    device_option,
    json_option,
    open_project,
    output_option,
    percent,
    project_option,
    seed_option,
    show,
    table,
)
from edgecdl.model.intervals import Estimate
from edgecdl_runtime.formats.card import Precision, Target


@click.command()
@click.option("--out", type=PATH, help="A new or empty folder. Default: ./edgecdl-demo-XXXX")
@device_option
@seed_option
@json_option
def demo(out: Path | None, device: str | None, seed: int, as_json: bool) -> None:
    """Run the whole loop on handwritten digits.

    Example: edgecdl demo --out /tmp/demo
    """
    from edgecdl.demo import run_demo

    logging.getLogger("edgecdl_runtime").setLevel(logging.WARNING)  # each load names its backend
    result = run_demo(out, device, seed)
    header = ["After", "domain", "accuracy on held-out images"]
    rows = [[stage.title, *pair] for stage in result.stages for pair in stage.estimates.items()]
    text = f"{table([header, *rows])}\n\nOpen {result.report}; the rest is beside it."
    show(as_json, asdict(result), text)


@click.command()
@click.argument("folder", type=PATH)
@click.option("--backbone", help="A timm model's name. Default: DINOv2-S/14.")
@click.option("--image-size", type=int, help="The side of the model's input. Default: 224.")
@click.option("--weights", type=PATH, help="The backbone's weights, in place of a download.")
@click.option("--exchange", help="A folder or URL. Default: a folder in the project.")
@click.option("--teacher", help="A name, a .safetensors file, or none. Default: SigLIP B/16.")
@json_option
def init(folder: Path, as_json: bool, **options: Any) -> None:
    """Make a new project in FOLDER.

    Example: edgecdl init belt --backbone resnet18.a1_in1k --image-size 160
    """
    from edgecdl.project import Project

    given = {name: value for name, value in options.items() if value is not None}
    backbone = Project.init(folder, **given).versions.backbone
    show(
        as_json,
        {"project": folder, "backbone": backbone.name, "image_size": backbone.image_size},
        f"Made the project {folder}, with {backbone.name} at {backbone.image_size} px.",
    )


@click.command()
@output_option
@click.option(
    "--precision", type=click.Choice(get_args(Precision)), default="fp32", help="Default: fp32."
)
@click.option(
    "--target",
    type=click.Choice(get_args(Target)),
    help="What to be fast on. Default: tensorrt for fp16 and for an engine, else cpu.",
)
@click.option("--check-with", type=PATH, help="More images for the check, beside the stored ones.")
@project_option
@json_option
def export(output: Path, project: Path, as_json: bool, **options: Any) -> None:
    """Write the current version as a bundle (.edgecdl), as .onnx or as a TensorRT .engine.

    Example: edgecdl export -o belt.edgecdl --precision int8
    """
    result = open_project(project).export(output, **options)
    parity = result.parity
    release = f" as release {result.release}" if result.release else ""
    layers = " ({} of {} layers)".format(*result.int8_layers) if result.int8_layers else ""
    rows = [
        [
            name,
            part.images,
            percent(part.agreement),
            *_accuracies(part.labelled, part.torch_accuracy, part.accuracy),
        ]
        for name, part in parity.domains.items()
    ]
    show(
        as_json,
        asdict(result),
        f"Wrote version {result.version} to {output}{release}, in {result.precision}{layers} for "
        f"{result.target}.\nIts embeddings lie {parity.mean_embedding_error:.2g} from the torch "
        f"model's on average, and {parity.embedding_error:.2g} at most.\n"
        + table([["domain", "images", "agreement", "torch's accuracy", "export's"], *rows]),
    )


def _accuracies(count: int, *shares: float | None) -> list[object]:
    return ["unverified" if share is None else Estimate.of(share, count) for share in shares]


@click.command()
@output_option
@click.option(
    "--images", is_flag=True, help="Show some of your images: guard images it gets wrong."
)
@device_option
@project_option
@json_option
def report(output: Path, images: bool, device: str | None, project: Path, as_json: bool) -> None:
    """Write the project's history and its fleet as one self-contained HTML page.

    Example: edgecdl report -o report.html
    """
    from edgecdl.report import write_report

    write_report(open_project(project), output, images=images, device=device)
    show(as_json, {"path": output}, f"Wrote {output}.")


COMMANDS = [demo, init, export, report]
