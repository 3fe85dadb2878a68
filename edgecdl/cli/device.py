"""Commands that run on a device."""

from dataclasses import asdict
from pathlib import Path

import click

from edgecdl.cli.common import (
    PATH,
    backend_option,
    json_option,
    output_option,
    print_predictions,
    show,
    table,
)
from edgecdl_runtime import Device
from edgecdl_runtime.classifier import attempt
from edgecdl_runtime.loading import BackendName
from edgecdl_runtime.sources import find_images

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
    name = Device.init(state, enrolment_file).identity.enrolment.device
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
    manifest = Device(state, backend).install(bundle)
    show(
        as_json,
        {"version": manifest.card.version, "release": manifest.release},
        f"Installed version {manifest.card.version}, release {manifest.release}.",
    )


@device.command()
@click.argument("source", type=PATH)
@backend_option
@state_option
@json_option
def run(source: Path, backend: BackendName, state: Path, as_json: bool) -> None:
    """Classify the images in the folder SOURCE, filling the buffer.

    Example: edgecdl device run /media/card/DCIM --json
    """
    with Device(state, backend) as opened:
        paths = find_images(source)
        print_predictions(paths, (attempt(opened.predict, path) for path in paths), as_json)


@device.command()
@backend_option
@state_option
@json_option
def status(backend: BackendName, state: Path, as_json: bool) -> None:
    """Show the installed model, the buffer, and whether the frames have drifted.

    Example: edgecdl device status --json
    """
    result = asdict(Device(state, backend).status())
    rows = [[key, "-" if value is None else value] for key, value in result.items()]
    show(as_json, result, table(rows))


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
