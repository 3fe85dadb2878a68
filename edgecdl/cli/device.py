"""Commands that run on a device."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from edgecdl.cli.common import (
    PATH,
    backend_option,
    install_commands,
    json_option,
    output_option,
    show,
    table,
)
from edgecdl.cli.predictions import print_predictions
from edgecdl_runtime import Device
from edgecdl_runtime.classifier import attempt
from edgecdl_runtime.device.doctor import examine
from edgecdl_runtime.device.identity import read_identity
from edgecdl_runtime.device.services import device_units
from edgecdl_runtime.device.settings import Settings
from edgecdl_runtime.device.updates import Loaded
from edgecdl_runtime.errors import EdgecdlError, FormatError, MissingExtraError
from edgecdl_runtime.exchange import absolute
from edgecdl_runtime.files import read_file
from edgecdl_runtime.loading import BackendName
from edgecdl_runtime.shots import check_source, shots
from edgecdl_runtime.units import write_units
from edgecdl_runtime.urls import shown
from edgecdl_runtime.video import is_live

_log = logging.getLogger(__name__)

state_option = click.option(
    "--state",
    type=PATH,
    default=lambda: Path.home() / ".local/state/edgecdl",
    envvar="EDGECDL_STATE",
    help="The device's folder. Default: $EDGECDL_STATE, or ~/.local/state/edgecdl.",
)


@click.group()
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
@click.option("--source", help="What `device run` reads when it is given none.")
@click.option("--exchange", help="A folder or URL, in place of the enrolment's.")
@click.option("--region", help="LEFT,TOP,RIGHT,BOTTOM as shares of the frame. Default: 0,0,1,1.")
@click.option("--max-samples", type=int, help="In the buffer. Default: 2000.")
@click.option("--max-mib", type=float, help="Their size. Default: 128.")
@click.option("--daily-mib", type=float, help="The most that it writes in a day. Default: 512.")
@state_option
@json_option
def configure(state: Path, as_json: bool, **options: Any) -> None:
    """Change this device's settings, and show them. A running process needs a restart.

    Example: edgecdl device configure --region 0.25,0,0.75,1 --source rtsp://camera/stream
    """
    changes = {name: value for name, value in options.items() if value is not None}
    if "region" in changes:
        changes["region"] = changes["region"].split(",")
    if "exchange" in changes:
        changes["exchange"] = absolute(text, Path.cwd()) if (text := changes["exchange"]) else None
    if text := changes.get("source"):
        check_source(text)
        changes["source"] = text if is_live(text) else absolute(text, Path.cwd())
    read_identity(state)
    try:
        settings = Settings.of(state)
    except FormatError:
        if not changes:
            raise
        settings = Settings()
        _log.warning("the settings were damaged, so the others are at their defaults again")
    result = (settings.change(state, **changes) if changes else settings).model_dump(
        exclude={"schema_number"}
    )
    result |= {name: shown(result[name]) for name in ("source", "exchange") if result[name]}
    show(as_json, result, _listed(result))


@device.command()
@click.argument("source", required=False)
@backend_option
@state_option
@json_option
def run(source: str | None, backend: BackendName, state: Path, as_json: bool) -> None:
    """Classify a folder, a video, a V4L2 camera or an RTSP stream, filling the buffer.

    Example: edgecdl device run /media/card/DCIM --json
    """
    stopping = threading.Event()
    with _on_signals(stopping.set), Device(state, backend) as opened:
        if not (source := source or opened.settings.source):
            raise click.UsageError("name a SOURCE, or set one with `device configure --source`")
        found = shots(source, stopping)
        _log.info("running version %d", opened.classifier.card.version)
        results = ((shot.path, shot.frame, attempt(opened.predict, shot.picture)) for shot in found)
        print_predictions(results, "json" if as_json else "text")


@device.command()
@click.option("--host", default="127.0.0.1", help="Default: 127.0.0.1. Any other needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000.")
@click.option("--token-file", type=PATH, help="Holds the token. Default: $EDGECDL_TOKEN.")
@backend_option
@state_option
@json_option
def serve(
    host: str, port: int, token_file: Path | None, backend: BackendName, state: Path, as_json: bool
) -> None:
    """Classify images sent over HTTP, filling the buffer.

    Example: edgecdl device serve, then curl --data-binary @frame.jpg localhost:8000/predict
    """
    try:
        from edgecdl_runtime.server import listen
    except ModuleNotFoundError as error:
        raise MissingExtraError(str(error.name), "serve") from None
    token = os.environ.get("EDGECDL_TOKEN") or None
    if token_file:
        token = read_file(token_file, "a token", 4096).decode("utf-8-sig", "replace").strip()
    with Device(state, backend) as opened, _on_signals(sys.exit):
        _log.info("running version %d", opened.classifier.card.version)
        server = listen(opened, host, port, token)
        port = int(getattr(server, "effective_port", port))
        show(as_json, {"host": host, "port": port}, f"Listening on {host}, port {port}.")
        server.run()


@device.command()
@backend_option
@state_option
@json_option
def status(backend: BackendName, state: Path, as_json: bool) -> None:
    """Show the installed model, the buffer, and whether the frames have drifted.

    Example: edgecdl device status --json
    """
    result = asdict(Device(state, backend).status())
    show(as_json, result, _listed(result | {"problems": "; ".join(result["problems"]) or None}))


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
@backend_option
@state_option
@json_option
def units(out: Path | None, minutes: int, backend: BackendName, state: Path, as_json: bool) -> None:
    """Write systemd units that sync and, if a camera is configured as the source, run.

    Example: edgecdl device units --minutes 60
    """
    opened = Device(state)
    if not (live := is_live(opened.settings.source or "")):
        _log.info("no camera is set with `device configure --source`, so the units only sync")
    made = device_units(opened.state, backend, minutes, run=live)
    started = [name for name in made if name != "edgecdl-sync.service"]
    paths = write_units(out or opened.state / "units", made)
    show(as_json, {"units": paths}, install_commands(paths, started))


def _show_model(as_json: bool, verb: str, loaded: Loaded) -> None:
    version, release = loaded.classifier.card.version, loaded.release
    text = f"{verb} version {version}, release {release}."
    show(as_json, {"version": version, "release": release}, text)


def _listed(values: dict[str, Any]) -> str:
    return table([[key, "-" if value is None else value] for key, value in values.items()])


@contextmanager
def _on_signals(stop: Callable[[], object]) -> Iterator[None]:
    """Call `stop` at the first SIGTERM or Ctrl-C; a second acts as it usually does."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        stop()

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
