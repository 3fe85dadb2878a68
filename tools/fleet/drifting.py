"""Ten real devices whose streams drift at different times, beside a fleet that never updates."""

import random
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

import click
import numpy as np

from edgecdl import Project
from edgecdl.fleet import collect, publish, run_cycle
from edgecdl.model.evaluation import evaluate_export
from edgecdl.report import write_report
from edgecdl_runtime import Device
from edgecdl_runtime.frames.images import Picture
from tools.benchmark.runner import Runner
from tools.benchmark.setting import open_setting, setting_options
from tools.benchmark.suite import Suite, write_listing
from tools.common import Tool, log, markdown_table

_DEVICES = 10
_FRAMES = 150  # that a device sees between two cycles
_OFFLINE = (4, range(2, 5))  # a device, and the periods in which it does not sync
_BROKEN = (9, 2)  # a device, and the period from which its frames are black


@dataclass(frozen=True)
class Camera:
    """Its site's cameras leave the first domain together, one period after the site before."""

    number: int
    site: int
    device: Device

    def domain(self, suite: Suite, period: int) -> str:
        return suite.domains[self.site if period >= self.site else 0]

    def watch(self, suite: Suite, period: int, draw: random.Random) -> None:
        online = self.number != _OFFLINE[0] or period not in _OFFLINE[1]
        entries = suite.train(self.domain(suite, period))
        frames: list[Picture] = [e.path for e in draw.sample(entries, min(_FRAMES, len(entries)))]
        if self.number == _BROKEN[0] and period >= _BROKEN[1]:
            grain = np.random.default_rng(period)
            frames = list(grain.integers(4, size=(999, 112, 112, 3), dtype=np.uint8))
        with self.device:
            if online:
                self.device.sync()
            for frame in frames:
                self.device.predict(frame)
            if online:
                self.device.sync()


def enrol(project: Project, folder: Path, sites: int) -> list[Camera]:
    cameras = []
    for number in range(_DEVICES):
        name, site = f"camera-{number}", 1 + number % sites
        project.enroll(name, folder / f"{name}.json", domain=f"site-{site}")
        cameras.append(Camera(number, site, Device.init(folder / name, folder / f"{name}.json")))
    return cameras


@click.command(cls=Tool)
@setting_options
@click.option("--cycles", type=click.IntRange(1), default=6)
@click.option("--seed", type=int, default=0)
def main(cycles: int, seed: int, device: str | None, **options: Any) -> None:
    """Devices see training images, and are scored on the test images of the same domain."""
    runner = Runner(open_setting(**options), options["out"], device)
    suite, folder, draw = runner.setting.suite, runner.folder / f"fleet-{seed}", random.Random(seed)
    shutil.rmtree(folder, ignore_errors=True)
    project = runner.copy_source(folder, seed)
    shutil.copy(project.releases.bundle(publish(project).release), folder / "1.edgecdl")
    cameras = enrol(project, folder, len(suite.domains) - 1)
    working = [camera for camera in cameras if camera.number != _BROKEN[0]]

    @cache
    def accuracy(release: int, domain: str) -> float:
        bundle = folder / "1.edgecdl" if release == 1 else project.releases.bundle(release)
        listing = write_listing(suite.scored(domain), folder / "scored.csv")
        return 100 * evaluate_export(bundle, listing, "cpu").accuracy

    rows = []
    for period in range(cycles + 1):
        for camera in cameras:
            camera.watch(suite, period, draw)
        runs = [(c.device.status().release, c.domain(suite, period)) for c in working]
        scores = mean(accuracy(*run) for run in runs), mean(accuracy(1, name) for _, name in runs)
        decisions = (
            run_cycle(project, device=device, seed=seed + period).decisions
            if period < cycles
            else []
        )
        outcomes = ", ".join(f"{found.domain} {found.outcome}" for found in decisions)
        rows.append([period, *(f"{score:.1f}" for score in scores), outcomes])
        log.info("%s", rows[-1])
    collect(project)
    write_report(project, folder / "report.html", device=device)
    click.echo(markdown_table(["period", "with cycles", "never updated", "its cycle"], rows))


if __name__ == "__main__":
    main()
