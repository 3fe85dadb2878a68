"""Options and ways of printing that commands share."""

import json
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.device.services import default_state

if TYPE_CHECKING:
    from edgecdl.project import Project

PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
project_option = click.option(
    "--project", type=PATH, default=".", help="The project's folder. Default: the current one."
)
state_option = click.option(
    "--state",
    type=PATH,
    default=default_state,
    envvar="EDGECDL_STATE",
    help="The device's folder. Default: $EDGECDL_STATE, or ~/.local/state/edgecdl.",
)
output_option = click.option("-o", "--output", type=PATH, required=True, help="The file to write.")
device_option = click.option("--device", help="cpu, cuda or cuda:N. Default: CUDA when present.")
backend_option = click.option(
    "--backend",
    type=click.Choice(get_args(BackendName)),
    default="auto",
    help="Default: auto, the fastest that passes the model's probes.",
)
skip_option = click.option(
    "--skip-unchanged/--every-frame",
    default=None,
    help="Repeat the last answer for a picture that differs only by noise. "
    "Default: for live cameras with over 8 regions.",
)
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), default=0, help="Seeds the training. Default: 0."
)
_OVERRIDES = (
    click.option("--epochs", type=click.IntRange(1), help="Default: from edgecdl.toml."),
    click.option("--method", help="Default: from edgecdl.toml."),
)
REFUSED = 3  # the exit code


def trains(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of a round. Under torchrun, rank 0 runs it and the rest help."""

    @wraps(command)
    def on_ranks(**options: Any) -> None:
        if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) < 2:
            command(**options)
            return
        from edgecdl.methods import ranks

        with ranks.joined(options["device"]) as leads:
            if leads:
                command(**options)

    for option in (json_option, project_option, seed_option, device_option, *_OVERRIDES):
        on_ranks = option(on_ranks)
    return on_ranks


def open_project(folder: Path) -> "Project":
    from edgecdl.project import Project  # needs the host extra, which a device lacks

    return Project(folder)


def show(as_json: bool, result: object, text: str) -> None:
    click.echo(json.dumps(result, default=str) if as_json else text)


def percent(share: float | None) -> str:
    return "unverified" if share is None else f"{share:.1%}"


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )


def records(rows: Sequence[Mapping[str, object]]) -> str:
    """Return a table that has the keys for its header; for no rows, nothing."""
    return table([list(rows[0]), *(list(row.values()) for row in rows)]) if rows else ""


def install_commands(paths: Sequence[Path], started: Sequence[str]) -> str:
    commands = [
        ["sudo", "cp", *map(str, paths), "/etc/systemd/system/"],
        ["sudo", "systemctl", "daemon-reload"],
        ["sudo", "systemctl", "enable", "--now", *started],
    ]
    return "\n  ".join(["To install the units:", *map(shlex.join, commands)])
