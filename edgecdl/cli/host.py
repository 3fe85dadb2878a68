"""Commands that work on a project."""

from collections.abc import Callable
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
from edgecdl.history import Version


def _round_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        project_option,
        seed_option,
        device_option,
        click.option("--epochs", type=click.IntRange(1), help="Default: from edgecdl.toml."),
        click.option("--method", help="Default: from edgecdl.toml."),
        click.option("--domain", required=True, help="The site, season or camera. May be reused."),
    ):
        command = option(command)
    return command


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
@click.argument("data", type=PATH)
@_round_options
def learn(data: Path, project: Path, as_json: bool, **options: Any) -> None:
    """Train on labelled images: class folders or a CSV file.

    Example: edgecdl learn photos/day --domain day
    """
    _show_round(open_project(project).learn(data, **options), as_json)


@click.command()
@click.argument("data", type=PATH, nargs=-1, required=True)
@_round_options
def adapt(data: tuple[Path, ...], project: Path, as_json: bool, **options: Any) -> None:
    """Train on unlabelled images: folders or packs.

    Example: edgecdl adapt card/DCIM gate-1.pack --domain night
    """
    _show_round(open_project(project).adapt(data, **options), as_json)


@click.command()
@project_option
@json_option
def log(project: Path, as_json: bool) -> None:
    """List the versions; * marks the current one.

    Example: edgecdl log
    """
    opened = open_project(project)
    current, versions = opened.versions.current(), opened.log()
    header = ["", "version", "from", "round", "domain", "method", "images", "guard accuracy"]
    rows = [
        [
            "*" * (version.number == current),
            version.number,
            version.parent or "-",
            version.round.kind,
            version.round.domain,
            version.round.method,
            version.round.images,
            _guard_summary(version),
        ]
        for version in versions
    ]
    show(
        as_json,
        [_describe(version) | {"current": version.number == current} for version in versions],
        table([header, *rows]) if rows else "No versions yet; `edgecdl learn` makes the first.",
    )


@click.command()
@click.argument("version", type=int)
@project_option
@json_option
def revert(version: int, project: Path, as_json: bool) -> None:
    """Make VERSION current. No version is deleted.

    Example: edgecdl revert 2
    """
    record = open_project(project).revert(version)
    show(as_json, _describe(record), f"Version {version} is current.")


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


def _show_round(version: Version, as_json: bool) -> None:
    made = version.round
    skipped = f" UNREADABLE images skipped: {made.unreadable}." if made.unreadable else ""
    show(
        as_json,
        _describe(version),
        f"Version {version.number} is current: {made.method} on {made.images} images of "
        f"{made.domain}, {made.seconds:.0f} s on {made.device}.{skipped}\n"
        f"Guard accuracy: {_guard_summary(version)}",
    )


def _describe(version: Version) -> dict[str, object]:
    return {
        "version": version.number,
        "parent": version.parent,
        "classes": version.contents.classes,
        "guard_accuracy": version.guard_accuracy,
        **version.round.model_dump(),
    }


def _guard_summary(version: Version) -> str:
    return ", ".join(f"{name} {percent(share)}" for name, share in version.guard_accuracy.items())


COMMANDS = [demo, init, learn, adapt, log, revert, export, enroll]
