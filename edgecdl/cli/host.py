"""Commands that set a project up, and take models and enrolments out of it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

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

    result = run_demo(out, device, seed)
    header = ["Accuracy on held-out images", *result.stages[0].accuracy]
    rows = [[stage.title, *map(percent, stage.accuracy.values())] for stage in result.stages]
    show(as_json, asdict(result), f"Everything is in {result.folder}\n\n{table([header, *rows])}")


@click.command()
@click.argument("folder", type=PATH)
@click.option("--backbone", help="A timm model's name. Default: ViT-S/16.")
@click.option("--image-size", type=int, help="The side of the model's input. Default: 224.")
@click.option("--weights", type=PATH, help="The backbone's weights, in place of a download.")
@click.option("--exchange", help="A folder or URL. Default: a folder in the project.")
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
@click.option("--check-with", type=PATH, help="Images for the check. Default: the stored ones.")
@project_option
@json_option
def export(output: Path, check_with: Path | None, project: Path, as_json: bool) -> None:
    """Write the current version as a bundle (.edgecdl) or as .onnx.

    Example: edgecdl export -o belt.edgecdl
    """
    result = open_project(project).export(output, check_with=check_with)
    release = f" as release {result.release}" if result.release else ""
    show(
        as_json,
        asdict(result),
        f"Wrote version {result.version} to {output}{release}. It agrees with the torch model on "
        f"{percent(result.parity.agreement)} of {result.parity.images} images.",
    )


@click.command()
@click.argument("name")
@output_option
@click.option("--domain", help="The domain that the device sees. Default: its name.")
@project_option
@json_option
def enroll(name: str, output: Path, domain: str | None, project: Path, as_json: bool) -> None:
    """Admit the device NAME, and write its secret enrolment file.

    Example: edgecdl enroll gate-1 -o gate-1.json
    """
    open_project(project).enroll(name, output, domain=domain)
    show(
        as_json,
        {"device": name, "path": output},
        f"Enrolled {name}. {output} holds its secret key: give it to `edgecdl device init`.",
    )


COMMANDS = [demo, init, export, enroll]
