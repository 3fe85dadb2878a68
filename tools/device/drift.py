"""Count a device's false alarms on domains that its model has met, and time its true ones."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from edgecdl import Project
from edgecdl.cli.common import PATH
from edgecdl_runtime import Device
from edgecdl_runtime.frames.images import Pixels, prepare
from tools.benchmark.suite import Suite
from tools.common import Tool, markdown_table
from tools.device.common import copy_of, lingering, new_device

_STEP = 10  # distinct frames between looks at the status
_PATIENCE = 400


def frames_to_alarm(state: Path, scenes: Sequence[Pixels]) -> int | None:
    """Show the scenes to a copy of the device."""
    copy = state.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    with Device(shutil.copytree(state, copy), "cpu") as device:
        for number, scene in enumerate(scenes[:_PATIENCE], 1):
            device.predict(scene)
            if number % _STEP == 0 and device.status().drifted:
                return number
    return None


def trial(project: Project, suite: Suite, out: Path, frames: int, by_class: bool) -> list[Any]:
    """Return the highest drift over the met domains, then the frames to an alarm on each other."""
    random, size = np.random.default_rng(0), project.versions.backbone.image_size
    met = project.versions.record(project.versions.current() or 0).guard_accuracy

    def scenes(domain: str, *, in_runs: bool) -> list[Pixels]:
        entries = suite.scored(domain)
        entries = [entries[index] for index in random.permutation(len(entries))]
        entries.sort(key=lambda entry: entry.label if in_runs else "")
        return [prepare(entry.path, size) for entry in entries]

    known = [scene for domain in met for scene in scenes(domain, in_runs=by_class)]
    with new_device(project, out / "model.edgecdl", out / "state", daily_mib=10**5) as device:
        for frame in lingering(known, frames, random):
            device.predict(frame)
        statistics = device.pack(out / "state/all.pack").manifest.statistics
    assert statistics is not None
    alarms = [
        "-" if name in met else frames_to_alarm(device.state, scenes(name, in_runs=False)) or "none"
        for name in suite.domains
    ]
    return [f"{statistics.peak:.2f}", *alarms]


@click.command(cls=Tool)
@click.argument("project", type=PATH)
@click.argument("root", type=PATH)
@click.argument("domains", nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, help="A scratch folder.")
@click.option("--frames", type=click.IntRange(1), default=5000, help="In each of the two orders.")
@click.option("--validation", type=float, default=0.0, help="As the project was made with.")
def main(
    project: Path, root: Path, domains: list[str], out: Path, frames: int, validation: float
) -> None:
    """Show each version of PROJECT the test images under ROOT, mixed and then class by class."""
    suite = Suite(root=root, domains=domains, limit=None, validation=validation)
    copy, rows = copy_of(project, out), []
    for number in copy.versions.numbers():
        met = copy.revert(number).guard_accuracy
        copy.export(out / "model.edgecdl")
        rows += [
            [len(met), order, *trial(copy, suite, out, frames, order == "by class")]
            for order in ("mixed", "by class")
        ]
    click.echo(markdown_table(["domains met", "order", "highest drift", *domains], rows))


if __name__ == "__main__":
    main()
