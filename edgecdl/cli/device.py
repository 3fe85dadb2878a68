"""Commands that set a device up, update it and inspect it."""

import logging
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from edgecdl.cli.cameras import camera, events
from edgecdl.cli.common import (
    PATH,
    backend_option,
    install_commands,
    json_option,
    output_option,
    records,
    show,
    skip_option,
    state_option,
    table,
)
from edgecdl.cli.running import run, serve
from edgecdl_runtime import Device
from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.device import configuring
from edgecdl_runtime.device.doctor import examine
from edgecdl_runtime.device.services import device_units
from edgecdl_runtime.device.updates import Loaded
from edgecdl_runtime.errors import EdgecdlError
from edgecdl_runtime.frames.sources import is_live
from edgecdl_runtime.system.units import write_units

_log = logging.getLogger(__name__)


@click.group(commands=[run, serve, camera, events])
def device() -> None:
    """Run a model in the field, and gather samples for the next round."""


@device.command()
@click.argument("enrolment_file", type=PATH)
@state_option
@json_option
def init(enrolment_file: Path, state: Path, as_json: bool) -> None:
    """Set this device up, from the file that `edgecdl enroll` wrote.

    Example: edgecdl device init gate-1.json
    """
    name = Device.init(state, enrolment_file).enrolment.device
    show(as_json, {"device": name, "state": state}, f"Set up {name} in {state}.")


@device.command()
@click.argument("bundle", type=PATH)
@backend_option
@state_option
@json_option
def install(bundle: Path, backend: BackendName, state: Path, as_json: bool) -> None:
    """Verify BUNDLE, run its probes and switch to it.

    Example: edgecdl device install belt.edgecdl
    """
    _show_model(as_json, "Installed", Device(state, backend).install(bundle))


@device.command()
@backend_option
@state_option
@json_option
def rollback(backend: BackendName, state: Path, as_json: bool) -> None:
    """Return to the previous model. `sync` does not bring the rejected one back.

    Example: edgecdl device rollback
    """
    _show_model(as_json, "Returned to", Device(state, backend).rollback())


@device.command()
@click.option("--source", help="The camera, on a device that has one. See also `device camera`.")
@click.option("--exchange", help="A folder or URL, in place of the enrolment's.")
@click.option("--region", multiple=True, help="Its LEFT,TOP,RIGHT,BOTTOM, as shares of the frame.")
@click.option("--max-samples", type=int, help="In the buffer. Default: 2000.")
@click.option("--max-mib", type=float, help="Their size. Default: 128.")
@click.option("--daily-mib", type=float, help="The most that it writes in a day. Default: 512.")
@click.option("--mqtt", help="Where events go: mqtt://USER:PASSWORD@HOST:PORT/PREFIX, or mqtts://.")
@click.option("--webhook", help="An http(s) URL that each event is posted to.")
@click.option("--hold-seconds", type=float, help="Before a label is an event. Default: 0.5.")
@click.option("--hold-frames", type=int, help="Likewise. Default: 3.")
@click.option("--min-confidence", type=float, help="Of a frame that counts for that. Default: 0.")
@click.option("--instant", multiple=True, help="A class that is an event at once. May be repeated.")
@state_option
@json_option
def configure(
    state: Path, as_json: bool, region: tuple[str, ...], instant: tuple[str, ...], **options: Any
) -> None:
    """Change this device's settings, and show them. A running process needs a restart.

    Example: edgecdl device configure --region 0.25,0,0.75,1 --source rtsp://camera/stream
    """
    if len(region) > 1:
        raise click.UsageError("--region takes one; for several, use `edgecdl device camera add`")
    given = {"region": region[0] if region else None, "instant": instant or None}
    result = configuring.configure(state, **options, **given)
    show(as_json, result, _listed(result | {"instant": ", ".join(result["instant"]) or None}))


@device.command()
@backend_option
@state_option
@json_option
def status(backend: BackendName, state: Path, as_json: bool) -> None:
    """Show the installed model, the buffer, and whether the frames have drifted.

    Example: edgecdl device status --json
    """
    found = Device(state, backend).status()
    changes = "; ".join(f"{name}: {change}" for name, change in found.changes.items())
    texts = {"problems": "; ".join(found.problems) or None, "changes": changes or None}
    values = {key: value for key, value in asdict(found).items() if key != "cameras"}
    rows = [
        {"camera": name, **asdict(own), "problems": "; ".join(own.problems)}
        for name, own in found.cameras.items()
    ]
    cameras = f"\n\n{records(rows)}" if len(rows) > 1 else ""
    show(as_json, asdict(found), _listed(values | texts) + cameras)


@device.command()
@output_option
@state_option
@json_option
def pack(output: Path, state: Path, as_json: bool) -> None:
    """Write the buffer to an encrypted pack, for `edgecdl adapt`.

    Example: edgecdl device pack -o gate-1.pack
    """
    written = Device(state).pack(output)
    show(
        as_json,
        {"path": output, "samples": len(written.samples), "counter": written.manifest.counter},
        f"Wrote {len(written.samples)} samples to {output}.",
    )


@device.command()
@click.option("--exchange", help="A folder or URL. Default: the device's own.")
@backend_option
@state_option
@json_option
def sync(exchange: str | None, backend: BackendName, state: Path, as_json: bool) -> None:
    """Install the newest release from the exchange, and leave a pack there.

    Example: edgecdl device sync --exchange /media/stick
    """
    result = Device(state, backend).sync(exchange)
    news = f"Installed release {result.installed}" if result.installed else "No new release"
    show(as_json, asdict(result), f"{news}. Sent {result.samples} samples.")
    if result.problems:
        raise EdgecdlError(f"the model stays as it was: {'; '.join(result.problems)}")


@device.command()
@backend_option
@state_option
@json_option
def doctor(backend: BackendName, state: Path, as_json: bool) -> None:
    """Check the versions, backend, disk, buffer and exchange, and say how to mend them.

    Example: edgecdl device doctor
    """
    findings = examine(state, backend)
    rows = [["ok" if found.ok else "WRONG", found.check, found.detail] for found in findings]
    show(as_json, list(map(asdict, findings)), table(rows))
    if not all(found.ok for found in findings):
        raise click.exceptions.Exit(1)


@device.command()
@click.option("--out", type=PATH, help="The folder to write. Default: units/ in the state folder.")
@click.option("--minutes", type=click.IntRange(1), default=240, help="Between syncs. Default: 240.")
@skip_option
@backend_option
@state_option
@json_option
def units(
    out: Path | None,
    minutes: int,
    skip_unchanged: bool | None,
    backend: BackendName,
    state: Path,
    as_json: bool,
) -> None:
    """Write systemd units that sync and, if the device has a live camera, run.

    Example: edgecdl device units --minutes 60
    """
    opened = Device(state)
    if not (live := any(is_live(own.source) for own in opened.settings.all_cameras().values())):
        _log.info("no live camera is added with `device camera add`, so the units only sync")
    made = device_units(opened.state, backend, minutes, run=live, skip_unchanged=skip_unchanged)
    started = [name for name in made if not re.fullmatch(r"edgecdl-sync.*\.service", name)]
    paths = write_units(out or opened.state / "units", made)
    show(as_json, {"units": paths}, install_commands(paths, started))


def _show_model(as_json: bool, verb: str, loaded: Loaded) -> None:
    version, release = loaded.classifier.card.version, loaded.release
    text = f"{verb} version {version}, release {release}."
    show(as_json, {"version": version, "release": release}, text)


def _listed(values: dict[str, Any]) -> str:
    return table([[key, "-" if value is None else value] for key, value in values.items()])
