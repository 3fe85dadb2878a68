"""Commands that edit the library: its classes, and which pictures it keeps."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from edgecdl.cli.common import PATH, json_option, open_project, project_option, records, show
from edgecdl.cli.rounds import run_round

if TYPE_CHECKING:
    from edgecdl.store.classes import ClassInfo
    from edgecdl.store.forgetting import Forgotten


@click.group(invoke_without_command=True)
@project_option
@json_option
@click.pass_context
def classes(context: click.Context, project: Path, as_json: bool) -> None:
    """List the classes and their images, or rename, merge or remove them everywhere.

    Example: edgecdl classes --project belt
    """
    if command := context.invoked_subcommand:  # the options may come before it, too
        given = {
            name: value
            for name, value in context.params.items()
            if context.get_parameter_source(name) is not ParameterSource.DEFAULT
        }
        context.default_map = {command: given}
        return
    found = open_project(project).classes()
    text = records(list(map(_cells, found))) or "No classes yet; `edgecdl learn` brings the first."
    show(as_json, list(map(asdict, found)), text)


@classes.command()
@click.argument("old")
@click.argument("new")
@project_option
@json_option
def rename(old: str, new: str, project: Path, as_json: bool) -> None:
    """Call the class OLD by the name NEW, in a new version.

    Example: edgecdl classes rename tin can
    """
    run_round(lambda: open_project(project).rename_class(old, new), as_json)


@classes.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--into", required=True, help="One of them, another class or a new name.")
@project_option
@json_option
def merge(names: tuple[str, ...], into: str, project: Path, as_json: bool) -> None:
    """Make several classes one, in a new version.

    Example: edgecdl classes merge van lorry --into truck
    """
    run_round(lambda: open_project(project).merge_classes(names, into), as_json)


@classes.command()
@click.argument("name")
@project_option
@json_option
def remove(name: str, project: Path, as_json: bool) -> None:
    """Stop predicting a class, in a new version. Its images stay in the library, unused.

    Example: edgecdl classes remove blurred
    """
    run_round(lambda: open_project(project).remove_class(name), as_json)


@click.group()
def forget() -> None:
    """Delete pictures from the project, for good."""


@forget.command()
@click.argument("files", type=PATH, nargs=-1, required=True)
@project_option
@json_option
def image(files: tuple[Path, ...], project: Path, as_json: bool) -> None:
    """Delete the project's copies of these images, or of those in these folders or videos.

    Example: edgecdl forget image card/DCIM/0042.jpg
    """
    _show_forgotten(open_project(project).forget_images(files), as_json)


@forget.command()
@click.argument("name")
@project_option
@json_option
def domain(name: str, project: Path, as_json: bool) -> None:
    """Delete a domain's images and labels, and its devices' waiting samples.

    Example: edgecdl forget domain old-site
    """
    _show_forgotten(open_project(project).forget_domain(name), as_json)


@forget.command()
@click.argument("name")
@project_option
@json_option
def device(name: str, project: Path, as_json: bool) -> None:
    """Delete every picture that a device has sent. To stop it sending more, revoke it.

    Example: edgecdl forget device gate-1
    """
    _show_forgotten(open_project(project).forget_device(name), as_json)


def _cells(info: "ClassInfo") -> dict[str, object]:
    return {
        "class": info.name if info.in_model else f"{info.name} (not in this version)",
        "labelled": info.labelled,
        "of them guard": info.guard,
        "model-labelled": info.model_labelled,
        "domains": ", ".join(info.domains),
    }


def _show_forgotten(result: "Forgotten", as_json: bool) -> None:
    remains = [
        f"What trained weights have learnt cannot be undone; rounds trained on {result.trained} of "
        "these images.",
        "Copies elsewhere stay: in backups, exported label folders, reports, and whatever devices "
        "have yet to deliver.",
    ]
    if result.similar:
        remains.append(
            f"{result.similar} other pictures look nearly the same, and stay: a fixed camera's "
            "other frames, or rougher copies. Name their own files, or forget their domain."
        )
    done = (
        f"Deleted {result.images} images from the library, {result.labelled} of them labelled by "
        f"people, {result.samples} samples from the inbox and {result.packs} packs."
    )
    show(as_json, asdict(result) | {"remains": remains}, "\n".join([done, *remains]))


COMMANDS = [classes, forget]
