"""Commands for a device's cameras, and for the events that they have made."""

from pathlib import Path
from typing import Any

import click

from edgecdl.cli.common import json_option, records, show, state_option
from edgecdl_runtime.device import configuring
from edgecdl_runtime.device.identity import read_identity
from edgecdl_runtime.events.log import Event, read_events

_RESTART = "Restart a running `edgecdl device run`."


@click.group()
def camera() -> None:
    """Add, remove and list this device's cameras."""


@camera.command()
@click.argument("name")
@click.argument("source")
@click.option(
    "--region",
    "regions",
    multiple=True,
    help="NAME=LEFT,TOP,RIGHT,BOTTOM, as shares of the frame. May be repeated.",
)
@click.option("--format", help="Of a V4L2 camera, such as mjpeg or yuyv422.")
@click.option("--size", help="Of a V4L2 camera, such as 1280x720.")
@click.option("--rate", type=float, help="The most frames a second. Default: all.")
@state_option
@json_option
def add(
    name: str, source: str, regions: tuple[str, ...], state: Path, as_json: bool, **capture: Any
) -> None:
    """Add the camera NAME. SOURCE is a URL, a V4L2 device, a gst: pipeline, a video or a folder.

    Example: edgecdl device camera add north rtsp://camera/1 --region A1=0,0,0.1,0.2
    """
    configuring.add_camera(state, name, source, regions, **capture)
    (added,) = (found for found in configuring.list_cameras(state) if found["name"] == name)
    show(as_json, added, f"Added {name}, with {len(regions)} regions. {_RESTART}")


@camera.command()
@click.argument("name")
@state_option
@json_option
def remove(name: str, state: Path, as_json: bool) -> None:
    """Remove the camera NAME. Its samples are still sent.

    Example: edgecdl device camera remove north
    """
    configuring.remove_camera(state, name)
    show(as_json, {"name": name}, f"Removed {name}. {_RESTART}")


@camera.command("list")
@state_option
@json_option
def list_cameras(state: Path, as_json: bool) -> None:
    """List the cameras and their regions.

    Example: edgecdl device camera list --json
    """
    found = configuring.list_cameras(state)
    rows = [
        {key: value or "-" for key, value in own.items() if not key.startswith("region")}
        | {
            "regions": ", ".join(own["regions"])
            or ",".join(f"{share:g}" for share in own["region"])
        }
        for own in found
    ]
    show(as_json, found, records(rows) or "No cameras yet; `edgecdl device camera add` adds one.")


@click.command()
@click.option("-n", "count", type=click.IntRange(1), help="Only the newest. Default: all.")
@click.option("--camera", "name", help="Only this camera's.")
@state_option
@json_option
def events(count: int | None, name: str | None, state: Path, as_json: bool) -> None:
    """List the changes of label that `device run` has seen, oldest first.

    Example: edgecdl device events -n 20
    """
    read_identity(state)
    found = [event for event in read_events(state) if name in (None, event.camera)][-(count or 0) :]
    text = records(list(map(_cells, found))) or f"No events{f' of {name}' if name else ''} yet."
    show(as_json, [event.model_dump() for event in found], text)


def _cells(event: Event) -> dict[str, object]:
    return {
        "time, UTC": event.time[:19].replace("T", " "),
        "camera": event.camera,
        "region": event.region or "-",
        "from": event.previous or "-",
        "to": event.label + " (unknown)" * event.unknown,
        "confidence": f"{event.confidence:.2f}",
    }
