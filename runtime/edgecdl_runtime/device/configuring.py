"""Change a device's settings and cameras, from the text that a user types."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgecdl_runtime.device.buffer import Buffer
from edgecdl_runtime.device.identity import read_identity
from edgecdl_runtime.device.settings import Settings, camera_name
from edgecdl_runtime.errors import FormatError, InputError
from edgecdl_runtime.events.rule import Rule
from edgecdl_runtime.exchange import absolute
from edgecdl_runtime.formats.pack import MAIN_CAMERA
from edgecdl_runtime.frames.capture import is_v4l2
from edgecdl_runtime.frames.images import WHOLE
from edgecdl_runtime.frames.sources import check_source, is_live
from edgecdl_runtime.system.urls import shown

_log = logging.getLogger(__name__)
_SECRET = ("source", "exchange", "mqtt", "webhook")


def configure(state: Path, **options: Any) -> dict[str, Any]:
    """Apply the options that are not None. Return all the settings, with no password."""
    changes = {name: _parse(name, value) for name, value in options.items() if value is not None}
    read_identity(state)
    try:
        settings = Settings.of(state)
    except FormatError:
        if not changes:
            raise
        settings = Settings()
        _log.warning("the settings were damaged, so the others are at their defaults again")
    if rule := {name: changes.pop(name) for name in Rule.model_fields if name in changes}:
        changes["events"] = settings.events.model_dump() | rule
    if changes:
        settings = settings.change(state, **changes)
    values = settings.model_dump(exclude={"schema_number", "cameras", "events"})
    hidden = {name: shown(values[name]) for name in _SECRET if values[name]}
    return values | hidden | settings.events.model_dump()


def add_camera(state: Path, name: str, source: str, regions: Sequence[str], **capture: Any) -> None:
    read_identity(state)
    settings = Settings.of(state)
    if camera_name(name) in settings.all_cameras():
        raise InputError(f"there is a camera {name} already; `device camera remove` it first")
    if (capture.get("format") or capture.get("size")) and not is_v4l2(source):
        raise InputError("--format and --size are for a V4L2 camera; others are set at their end")
    if capture.get("rate") and not is_live(source):
        raise InputError("--rate is for a live camera; every frame of a file is classified")
    camera = {"source": _source(source), "regions": _regions(regions), "capture": capture}
    settings.change(state, cameras=settings.model_dump()["cameras"] | {name: camera})


def remove_camera(state: Path, name: str) -> None:
    """Its samples stay, until they are sent."""
    read_identity(state)
    settings = Settings.of(state)
    buffer, cameras = Buffer(state, settings), settings.model_dump()["cameras"]
    if name not in {*settings.all_cameras(), *buffer.contents().totals.cameras}:
        raise InputError(f"there is no camera {name!r}; `edgecdl device camera list` lists them")
    cameras.pop(name, None)
    main = {"source": None, "region": WHOLE} if name == MAIN_CAMERA else {}
    settings.change(state, cameras=cameras, **main)
    buffer.forget_camera(name)


def list_cameras(state: Path) -> list[dict[str, Any]]:
    """`region` is the part that a camera with no `regions` classifies."""
    read_identity(state)
    settings = Settings.of(state)
    return [
        {
            "name": name,
            "source": shown(own.source),
            "regions": own.regions,
            "region": settings.region if name == MAIN_CAMERA else WHOLE,
            **dict(own.capture),
        }
        for name, own in settings.all_cameras().items()
    ]


def _regions(texts: Sequence[str]) -> dict[str, list[str]]:
    regions = {}
    for text in texts:
        name, _, corners = text.rpartition("=")
        if not (name := name.strip()):
            raise InputError(f"the region {text!r} has no name; write NAME=LEFT,TOP,RIGHT,BOTTOM")
        if name in regions:
            raise InputError(f"two regions are called {name!r}; rename one")
        regions[name] = corners.split(",")
    return regions


def _source(text: str) -> str:
    """A path is made absolute, since a service starts elsewhere."""
    check_source(text)
    return text if is_live(text) else absolute(text, Path.cwd())


def _parse(name: str, value: Any) -> Any:
    """Empty text unsets one."""
    if name == "region":
        return value.split(",")
    if name == "instant":
        return list(filter(None, value))
    if name not in _SECRET:
        return value
    if not value:
        return None
    if name == "exchange":
        return absolute(value, Path.cwd())
    return _source(value) if name == "source" else value
