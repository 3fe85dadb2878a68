"""Commands that hand images to a labeller, and take the answers back."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from edgecdl.cli.common import (
    PATH,
    device_option,
    json_option,
    open_project,
    project_option,
    seed_option,
    show,
    trains,
)
from edgecdl.cli.rounds import run_round


@click.group()
def label() -> None:
    """Get a few well-chosen field images labelled."""


@label.command("export")
@click.argument("data", type=PATH, nargs=-1)
@click.option("-o", "--output", type=PATH, required=True, help="A new or empty folder.")
@click.option("--domain", help="Default: the only one that has field images.")
@click.option(
    "-n", "--count", type=click.IntRange(0, 5000), default=50, help="Useful images. Default: 50."
)
@click.option("--random", type=click.IntRange(0, 5000), help="Random ones. Default: half as many.")
@click.option(
    "--changed", type=click.IntRange(0, 5000), default=0, help="More, to check the last round by."
)
@device_option
@seed_option
@project_option
@json_option
def export(
    data: tuple[Path, ...], output: Path, project: Path, as_json: bool, **options: Any
) -> None:
    """Write images to label, in folders by predicted class and as Label Studio tasks.

    They come from DATA, if it is given, and else from what the project has of the domain.

    Example: edgecdl label export --domain night -n 50 -o to-label
    """
    from edgecdl.labelling import export_labels

    result = export_labels(open_project(project), output, data, **options)
    changed = f", {result.changed} changed" if result.changed else ""
    show(
        as_json,
        asdict(result),
        f"Wrote {result.useful} useful{changed} and {result.random} random images of "
        f"{result.domain} to {output}.\nTheir folders are the model's predictions: correct them, "
        "as README.txt there says, and then run `edgecdl label import`.",
    )


@label.command("import")
@click.argument("answers", type=PATH)
@trains
def import_(answers: Path, project: Path, as_json: bool, **options: Any) -> None:
    """Take back the corrected folder, or Label Studio's JSON export, and train on it.

    Example: edgecdl label import to-label
    """
    from edgecdl.labelling import import_labels

    run_round(lambda: import_labels(open_project(project), answers, **options), as_json, project)
