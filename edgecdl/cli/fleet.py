"""Commands that admit devices, serve them releases, and adapt to what they send."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgecdl.cli.common import (
    PATH,
    REFUSED,
    install_commands,
    json_option,
    open_project,
    output_option,
    project_option,
    records,
    show,
    trains,
)
from edgecdl_runtime.formats.pack import MAIN_CAMERA
from edgecdl_runtime.system.units import write_units

if TYPE_CHECKING:
    from edgecdl.fleet.cycle import Cycled
    from edgecdl.fleet.roster import Row


@click.command()
@click.argument("name")
@output_option
@click.option("--domain", help="Devices of one domain are pooled. Default: field.")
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


@click.command()
@click.argument("name")
@click.option("--camera", help="Only this camera of it.")
@click.option("--domain", required=True, help="Cameras of one domain are pooled.")
@project_option
@json_option
def assign(name: str, camera: str | None, domain: str, project: Path, as_json: bool) -> None:
    """Put the device NAME, or one of its cameras, in a domain.

    Example: edgecdl assign gate-1 --camera north --domain roof
    """
    (opened := open_project(project)).assign(name, domain, camera=camera)
    known = camera is None or camera in opened.inbox.cameras().get(name, ())
    what = f"The camera {camera} of {name}" if camera else name
    text = f"{what} is in {domain}." + " It has not been heard from yet." * (not known)
    show(as_json, {"device": name, "camera": camera, "domain": domain}, text)


@click.command()
@click.argument("name")
@project_option
@json_option
def revoke(name: str, project: Path, as_json: bool) -> None:
    """Refuse the device NAME's packs from now on, and withdraw its waiting samples.

    Example: edgecdl revoke gate-1
    """
    opened = open_project(project)
    count, kept = opened.revoke(name), opened.library.count(name)
    text = (
        f"Revoked {name}, and withdrew {count} waiting samples.\nThe library has {kept} of its "
        f"images, which later rounds may train on; `edgecdl forget device {name}` deletes them."
    )
    show(as_json, {"device": name, "withdrawn": count, "in_library": kept}, text)


@click.command()
@project_option
@json_option
def fleet(project: Path, as_json: bool) -> None:
    """Take any new packs in, and list each device's last contact, release, backend and drift.

    Example: edgecdl fleet --json
    """
    from edgecdl.fleet.collecting import refresh
    from edgecdl.fleet.roster import roster

    refresh(opened := open_project(project))
    found = roster(opened)
    text = (
        records([cells for row in found for cells in _rows(row)])
        or "No devices yet; `edgecdl enroll` admits one."
    )
    show(as_json, list(map(asdict, found)), text)


@click.command()
@click.option("--to", multiple=True, help="Only this device, for now. May be repeated.")
@click.option("--again", is_flag=True, help="As a new release, for devices that rolled it back.")
@project_option
@json_option
def publish(to: tuple[str, ...], again: bool, project: Path, as_json: bool) -> None:
    """Export the current version to the exchange, for devices to `sync`.

    Example: edgecdl publish --to gate-1
    """
    from edgecdl import fleet

    result = fleet.publish(open_project(project), to, again=again)
    show(as_json, asdict(result), f"Published {result}.")


@click.command()
@project_option
@json_option
def rekey(project: Path, as_json: bool) -> None:
    """Replace the project's key. Each device follows at its next sync, and refuses the old one.

    Example: edgecdl rekey
    """
    from edgecdl import fleet

    result = fleet.rekey(open_project(project))
    lines = [
        "Replaced the project's key. Back the project up now: earlier backups lack the new one.",
        "`edgecdl fleet` shows which devices have yet to follow.",
        *(f"{name} takes no release until its edgecdl is upgraded." for name in result.outdated),
    ]
    show(as_json, asdict(result), "\n".join(lines))


@click.command()
@trains
def cycle(project: Path, as_json: bool, **options: Any) -> None:
    """Collect packs and, where a domain has drifted, adapt, gate, export and publish.

    Example: edgecdl cycle --project belt
    """
    from edgecdl.fleet import run_cycle

    result = run_cycle(open_project(project), **options)
    show(as_json, asdict(result), "\n".join(_account(result)))
    outcomes = {decision.outcome for decision in result.decisions}
    if result.error:
        raise click.ClickException(f"the new version was not published: {result.error}")
    if "failed" in outcomes:
        raise click.exceptions.Exit(1)
    if outcomes & {"refused", "needs labels"} and "accepted" not in outcomes:
        raise click.exceptions.Exit(REFUSED)


@click.command()
@click.option(
    "--every", type=click.Choice(["hour", "day", "week"]), default="day", help="Default: day."
)
@click.option("--at", type=click.DateTime(["%H:%M"]), default="02:00", help="Default: 02:00.")
@click.option("--out", type=PATH, help="The folder to write. Default: units/ in the project.")
@project_option
@json_option
def schedule(every: Any, at: datetime, out: Path | None, project: Path, as_json: bool) -> None:
    """Write a systemd service and timer that run `cycle`, and print the same for cron.

    Example: edgecdl schedule --every week --at 03:30
    """
    from edgecdl.fleet.schedule import cron_line, cycle_units

    folder = open_project(project).folder.resolve()
    cron = cron_line(folder, every, at.time())
    paths = write_units(out or folder / "units", cycle_units(folder, every, at.time()))
    text = f"{install_commands(paths, [paths[-1].name])}\nOr add this to your crontab:\n  {cron}"
    show(as_json, {"units": paths, "cron": cron}, text)


def _rows(row: "Row") -> Iterator[dict[str, object]]:
    """A device that names its cameras has a further row for each."""
    yield (cells := _cells(row))
    for name, camera in row.cameras.items() if set(row.cameras) != {MAIN_CAMERA} else ():
        yield dict.fromkeys(cells, "") | {
            "device": f"  {name}",
            "domain": camera.domain,
            "drift": f"{camera.drift:.2f}" + " DRIFTED" * camera.drifted,
            "samples": camera.waiting_samples,
        }


def _cells(row: "Row") -> dict[str, object]:
    return {
        "device": row.device,
        "domain": row.domain,
        "last contact": "revoked" if row.revoked else row.last_contact or "never",
        "release": row.release or "-",
        "backend": row.backend or "-",
        "drift": "-" if row.drift is None else f"{row.drift:.2f}" + " DRIFTED" * row.drifted,
        "samples": row.waiting_samples,
        "answers changed": "; ".join(f"{name}: {found}" for name, found in row.changes.items())
        or "-",
        "problems": "; ".join(row.problems),
    }


def _account(result: "Cycled") -> Iterator[str]:
    collected = result.collected
    yield f"Collected {collected.packs} packs, with {collected.samples} new samples."
    yield from (f"Set aside: {reason}" for reason in collected.set_aside)
    yield from (f"Flagged {name}: {fault}." for name, fault in collected.flagged.items())
    for found in result.decisions:
        yield f"{found}."
        yield from (f"- {reason}" for reason in found.reasons)
    yield from [f"Published {made}." for made in result.published] or ["Nothing was published."]
    yield from result.advice


COMMANDS = [enroll, assign, revoke, fleet, publish, rekey, cycle, schedule]
