"""Two RTSP cameras of 56 spaces each, whose changes must come as MQTT events, once and soon.

A camera restarts, then the broker, and then a new release comes. All run on this one machine.
"""

import json
import random
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import click
import numpy as np
from PIL import Image

from edgecdl.cli.common import PATH
from edgecdl.data.listing import read_listing
from edgecdl_runtime import Classifier
from edgecdl_runtime.device.configuring import add_camera, configure
from edgecdl_runtime.frames.images import Pixels
from tools.common import Tool, log, markdown_table
from tools.device.common import copy_of, new_device
from tools.device.servers import Message, broker, free_port, rtsp_server, streaming, subscribed

_COLUMNS, _ROWS, _CELL = 8, 7, (160, 102)  # a frame of 1280 x 714
_SPACES = {
    f"{row}-{column}": (row, column) for row, column in product(range(_ROWS), range(_COLUMNS))
}
_CAMERAS = ("north", "south")
_RATE, _NOISE = 10, 2  # frames a second; levels of sensor noise
_SURE = 0.9
_OUTAGE, _PAUSE, _SETTLE = 8.0, 0.4, 5.0  # seconds: of a restart, between changes, at either end


@dataclass
class Change:
    camera: str
    space: str
    label: str
    phase: str
    uptime: float  # from when it could be seen and told


@dataclass
class CarPark:
    pictures: dict[str, list[Pixels]]  # by class
    draw: random.Random
    frames: dict[str, Pixels] = field(default_factory=dict)
    labels: dict[tuple[str, str], str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)

    def fill(self) -> None:
        for camera in _CAMERAS:
            self.frames[camera] = np.zeros((_ROWS * _CELL[1], _COLUMNS * _CELL[0], 3), np.uint8)
            for space in _SPACES:
                self._put(camera, space, self.draw.choice(list(self.pictures)))

    def camera(self, name: str) -> Callable[[], Pixels]:
        shape, rolls = self.frames[name].shape, random.Random(name)
        grains = (
            np.random.default_rng(0).normal(8, _NOISE, (7, *shape)).clip(0, 16).astype(np.uint8)
        )
        return lambda: self.frames[name] + rolls.choice(grains)  # the pictures leave room for it

    def go_on(self, phase: str, seconds: float) -> list[Change]:
        """Change a space every little while. None changes again within its next 40 changes."""
        first, end = len(self.changes), time.monotonic() + seconds
        while time.monotonic() < end:
            lately = {(change.camera, change.space) for change in self.changes[-40:]}
            place = self.draw.choice([place for place in self.labels if place not in lately])
            label = self.draw.choice([name for name in self.pictures if name != self.labels[place]])
            self._put(*place, label)
            self.changes.append(Change(*place, label, phase, time.monotonic()))
            time.sleep(_PAUSE)
        return self.changes[first:]

    def _put(self, camera: str, space: str, label: str) -> None:
        (row, column), (width, height) = _SPACES[space], _CELL
        cell = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
        self.frames[camera][cell] = self.draw.choice(self.pictures[label])
        self.labels[camera, space] = label


def sure_pictures(data: Path, bundles: list[Path]) -> dict[str, list[Pixels]]:
    """Return those that both models are right and sure about: this tests the device, not them."""
    models, entries, found = list(map(Classifier, bundles)), read_listing(data), defaultdict(list)
    for entry in entries:
        with Image.open(entry.path) as image:
            pixels = np.array(image.convert("RGB").resize(_CELL))
        if all(model.predict(pixels).probabilities[entry.label] >= _SURE for model in models):
            found[entry.label].append(pixels.clip(8, 247) - 8)
    log.info("%d of %d pictures are used", sum(map(len, found.values())), len(entries))
    return dict(found)


def region(space: str) -> str:
    row, column = _SPACES[space]
    corners = (column / _COLUMNS, row / _ROWS, (column + 1) / _COLUMNS, (row + 1) / _ROWS)
    return f"{space}={','.join(map(str, corners))}"


def since_now(changes: list[Change], phase: str) -> None:
    """What changed during an outage counts from its end."""
    for change in changes:
        change.uptime, change.phase = time.monotonic(), phase


def report(changes: list[Change], messages: list[Message]) -> str:
    events = [(json.loads(m.payload), m.uptime) for m in messages if m.topic.endswith("/events")]
    told, delays, missed = [pair for pair in events if pair[0]["previous"]], defaultdict(list), 0
    for change in changes:
        own = (p for p in told if (p[0]["camera"], p[0]["region"]) == (change.camera, change.space))
        if (pair := next(own, None)) and pair[0]["label"] == change.label:
            delays[change.phase].append(pair[1] - change.uptime)
            told.remove(pair)
        else:
            missed += 1
    rows = [
        [phase, len(own), f"{np.median(own):.2f}", f"{max(own):.2f}"]
        for phase, own in delays.items()
    ]
    table = markdown_table(["changes", "count", "median delay, s", "longest"], rows)
    return f"{table}\nMissed: {missed} of {len(changes)}. False or repeated events: {len(told)}."


@click.command(cls=Tool)
@click.argument("project", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, required=True, help="A scratch folder.")
@click.option("--seconds", type=float, default=20.0, help="Of each phase. Default: 20.")
@click.option("--mediamtx", default="mediamtx", help="The program.")
@click.option("--mosquitto", default="mosquitto", help="Likewise.")
def main(
    project: Path, data: Path, out: Path, seconds: float, mediamtx: str, mosquitto: str
) -> None:
    """Run PROJECT's last version but one, and then its last, on the class folders of DATA."""
    copy, bundles = copy_of(project, out), [out / "old.edgecdl", out / "new.edgecdl"]
    for version, bundle in zip(copy.versions.numbers()[-2:], bundles, strict=True):
        copy.revert(version)
        copy.export(bundle)
    (park := CarPark(sure_pictures(data, bundles), random.Random(0))).fill()
    state, rtsp, mqtt = new_device(copy, bundles[0], out / "state").state, free_port(), free_port()
    urls = {name: f"rtsp://viewer:secret@127.0.0.1:{rtsp}/{name}" for name in _CAMERAS}
    for name, url in urls.items():
        add_camera(state, name, url, list(map(region, _SPACES)))
    configure(state, mqtt=f"mqtt://127.0.0.1:{mqtt}")
    shutil.rmtree(servers := out.absolute() / "servers", ignore_errors=True)
    servers.mkdir()
    command = [sys.executable, "-m", "edgecdl", "device"]
    with ExitStack() as stack:
        stack.enter_context(rtsp_server(mediamtx, servers, rtsp, "viewer", "secret"))
        parts = {name: stack.enter_context(ExitStack()) for name in ("broker", *_CAMERAS)}

        def start(name: str) -> None:
            parts[name].enter_context(
                broker(mosquitto, servers, mqtt, "persistence true")
                if name == "broker"
                else streaming(urls[name], park.camera(name), _RATE, preset="ultrafast", crf="26")
            )

        for name in parts:
            start(name)
        messages = stack.enter_context(subscribed(mqtt, "benchmark"))
        run = subprocess.Popen([*command, "run", "--state", state], stdout=subprocess.DEVNULL)
        stack.callback(run.wait)
        stack.callback(run.terminate)
        while (
            sum(m.topic.endswith("/events") for m in messages) < len(park.labels) and not run.poll()
        ):
            time.sleep(0.1)
        park.go_on("at first", seconds)
        for name in ("north", "broker"):
            time.sleep(_SETTLE)
            parts[name].close()
            during = park.go_on("of the other camera, while one was down", _OUTAGE)
            start(name)
            hidden = [change for change in during if name in ("broker", change.camera)]
            since_now(hidden, f"while {name} was down, from its return")
            time.sleep(_SETTLE)
            park.go_on(f"after {name}'s restart", seconds)
        # At the priority that the sync unit has.
        install = subprocess.Popen(["nice", *command, "install", bundles[1], "--state", state])
        while install.poll() is None:
            park.go_on("while a new release was installed", _PAUSE)
        park.go_on("from the switch to it", seconds)
        time.sleep(_SETTLE)
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{run.pid}/status").read_text())[0]
        versions = {
            json.loads(m.payload)["version"] for m in messages if m.topic.endswith("/events")
        }
    click.echo(report(park.changes, messages))
    click.echo(
        f"Peak memory: {int(peak) * 1024 // 10**6} MB. Versions in events: {sorted(versions)}."
    )


if __name__ == "__main__":
    main()
