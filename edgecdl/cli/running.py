"""The device's commands that run until they are stopped."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from edgecdl.cli.common import (
    PATH,
    backend_option,
    json_option,
    show,
    skip_option,
    state_option,
)
from edgecdl.cli.predictions import Result, print_predictions, top_option
from edgecdl_runtime import Device
from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.device.settings import Camera
from edgecdl_runtime.device.watching import Seen, watch
from edgecdl_runtime.errors import MissingExtraError
from edgecdl_runtime.formats.pack import MAIN_CAMERA
from edgecdl_runtime.system.files import read_file

_log = logging.getLogger(__name__)


@click.command()
@click.argument("source", required=False)
@top_option
@skip_option
@backend_option
@state_option
@json_option
def run(
    source: str | None,
    top: int | None,
    skip_unchanged: bool | None,
    backend: BackendName,
    state: Path,
    as_json: bool,
) -> None:
    """Classify the device's cameras, or SOURCE, filling the buffer and making events.

    SOURCE is a folder, a video, a V4L2 camera, a URL or a gst: pipeline.

    Example: edgecdl device run /media/card/DCIM --json
    """
    stopping = threading.Event()
    with _on_signals(stopping.set), Device(state, backend) as opened:
        cameras = {MAIN_CAMERA: Camera(source=source)} if source else opened.settings.all_cameras()
        if not cameras:
            raise click.UsageError("name a SOURCE, or add a camera with `device camera add`")
        _log.info("running version %d", opened.classifier.card.version)
        named = not source and bool(opened.settings.cameras)
        with closing(watch(opened, cameras, stopping, skip_unchanged)) as found:
            results = (_result(seen, named=named) for seen in found)
            print_predictions(results, "json" if as_json else "text", top)


def _result(seen: Seen, *, named: bool) -> Result:
    camera = seen.camera if named else None
    return Result(seen.frame.path, seen.frame.number, seen.outcome, camera, seen.region)


@click.command()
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
