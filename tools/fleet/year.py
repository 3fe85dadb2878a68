"""A year of daily cycles, on a simulated clock, with an owner who only answers questions."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest import mock

import click
import numpy as np
from PIL import Image

from edgecdl import Project, RefusedError
from edgecdl.cli.common import PATH
from edgecdl.data.listing import Entry
from edgecdl.demo.answers import answer
from edgecdl.fleet import publish, run_cycle
from edgecdl.fleet.alerts import alerts
from edgecdl.fleet.facts import lifecycle_of
from edgecdl.labelling import export_labels, import_labels
from edgecdl_runtime import Device
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.folders import find_images
from tools.benchmark.runner import Runner
from tools.benchmark.setting import open_setting, setting_options
from tools.benchmark.suite import Suite, write_listing
from tools.common import Tool, log, markdown_table

_DAY, _MONTH = 24 * 3600, 30.5
_SEASON, _SWING, _LATE = 91, 60, 7  # days: of a season, of the class mix's cycle, until an answer
_OFFLINE, _JUNK = range(150, 181), range(100, 160)  # days
_NO_CLASS = "junk"
_CROP = 0.06  # of a side, at most, so that no two frames are the same


@dataclass(frozen=True)
class Camera:
    name: str
    site: str
    seasons: Sequence[str]  # the domains that it sees, in turn
    days: range
    offline: range = range(0)
    junk: range = range(0)

    def domain(self, day: int) -> str:
        return self.seasons[day // _SEASON % len(self.seasons)]


def cameras(domains: Sequence[str], days: int) -> list[Camera]:
    """One site has seasons. Each other domain's comes, and goes; the first comes back elsewhere."""
    seasons, always = (domains[0], domains[-1]), range(days)
    found = [
        Camera("home-1", "home", seasons, always, offline=_OFFLINE),
        Camera("home-2", "home", seasons, always),
        Camera("home-3", "home", seasons, range(_JUNK.stop), junk=_JUNK),
        Camera("late-1", "late", domains[1:2], range(270, days)),
    ]
    for number, domain in enumerate(domains[1:-1], 1):
        stay = range(30 * number, 30 * number + 180)
        found.append(Camera(f"site-{number}", f"site-{number}", [domain], stay))
    return found


@dataclass
class Year:
    project: Project
    suite: Suite
    folder: Path
    junk: list[Entry]
    frames: int  # of a camera in a day
    options: dict[str, Any]
    random: np.random.Generator
    devices: dict[str, Device] = field(default_factory=dict)
    seen: dict[str, list[Entry]] = field(default_factory=dict)  # each site's frames
    asked: dict[str, int] = field(default_factory=dict)  # the day of each site's open questions
    answered: int = 0

    def watch(self, camera: Camera, day: int) -> None:
        name = camera.name
        if day == camera.days.start:
            self.project.enroll(name, self.folder / f"{name}.json", domain=camera.site)
            self.devices[name] = Device.init(self.folder / name, self.folder / f"{name}.json")
        if day == camera.days.stop:
            self.project.revoke(name)
            self.devices.pop(name).close()
        if day not in camera.days:
            return
        if day not in camera.offline:
            self.devices[name].sync()
        for entry in self._draw(camera, day):
            self.devices[name].predict(self._frame(entry, camera.site))
        if day not in camera.offline:
            self.devices[name].sync()

    def attend(self, day: int) -> None:
        """Ask when an alert says so. A week later, answer, leaving junk out, and publish."""
        for site in {
            alert.subject for alert in alerts(self.project) if alert.kind == "needs labels"
        }:
            if site not in self.asked:
                export_labels(
                    self.project, self.folder / f"ask {site}", domain=site, count=30, **self.options
                )
                self.asked[site] = day
        for site in [site for site, then in self.asked.items() if day >= then + _LATE]:
            answer(folder := self.folder / f"ask {site}", self.seen[site])
            shutil.rmtree(folder / _NO_CLASS, ignore_errors=True)
            with suppress(RefusedError, InputError):  # or all were junk
                self.answered += len(find_images(folder))
                import_labels(self.project, folder, **self.options)
                publish(self.project)
            shutil.rmtree(folder)
            del self.asked[site]

    def _draw(self, camera: Camera, day: int) -> list[Entry]:
        """Each class's share swings by a factor of about twenty."""
        entries = self.junk if day in camera.junk else self.suite.train(camera.domain(day))
        names, labels = np.unique([entry.label for entry in entries], return_inverse=True)
        weights = np.exp(1.5 * np.sin(2 * np.pi * (day / _SWING + labels / len(names))))
        drawn = self.random.choice(len(entries), self.frames, p=weights / weights.sum())
        return [entries[index] for index in drawn]

    def _frame(self, entry: Entry, site: str) -> Path:
        seen = self.seen.setdefault(site, [])
        with Image.open(entry.path) as image:
            cut = self.random.uniform(0, _CROP, 4) * np.tile(image.size, 2)
            box = (cut[0], cut[1], image.width - cut[2], image.height - cut[3])
            path = self.folder / "frames" / f"{site} {len(seen)}.jpg"
            image.convert("RGB").resize(image.size, box=box).save(path, quality=95)
        seen.append(Entry(path, entry.label))
        return path


@contextmanager
def on_day(day: int) -> Iterator[None]:
    def later(clock: Callable[[], float]) -> Callable[[], float]:
        return lambda: clock() + day * _DAY

    with mock.patch.multiple(time, time=later(time.time), monotonic=later(time.monotonic)):
        yield


def megabytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) // 10**6


@click.command(cls=Tool)
@setting_options
@click.option("--junk", type=PATH, required=True, help="A folder of photos of other things.")
@click.option("--days", type=click.IntRange(1), default=365)
@click.option("--frames", type=click.IntRange(1), default=5, help="Of each camera in a day.")
@click.option("--seed", type=int, default=0)
def main(junk: Path, days: int, frames: int, seed: int, device: str | None, **options: Any) -> None:
    """Cameras see crops of training images. Releases are scored on the test images."""
    runner = Runner(open_setting(**options), options["out"], device)
    suite, folder = runner.setting.suite, runner.folder / f"year-{seed}"
    shutil.rmtree(folder, ignore_errors=True)
    project, fleet = runner.copy_source(folder, seed), cameras(suite.domains, days)
    (folder / "frames").mkdir()
    publish(project)
    others, training = [Entry(path, _NO_CLASS) for path in find_images(junk)], {"device": device}
    year = Year(project, suite, folder, others, frames, training, np.random.default_rng(seed))

    @cache
    def accuracy(version: int) -> dict[str, float]:
        listings = {n: write_listing(suite.scored(n), folder / f"{n}.csv") for n in suite.domains}
        return {
            name: 100 * project.evaluate(listing, version=version, device=device).accuracy
            for name, listing in listings.items()
        }

    met, losses, months, seconds, alerted, live = {suite.domains[0]}, [], [], [], set(), 1
    for day in range(days):
        with on_day(day):
            for camera in fleet:
                year.watch(camera, day)
            started = time.process_time()
            result = run_cycle(project, device=device, seed=seed + day)
            seconds.append(time.process_time() - started)
            alerted |= {(alert.kind, alert.subject) for alert in alerts(project)}
            year.attend(day)
        met |= {camera.domain(day) for camera in fleet if day in camera.days}
        for found in result.decisions:
            if found.outcome not in ("too few images", "no drift"):
                log.info("day %d: %s %s", day, found, " ".join(found.reasons))
        if (newest := lifecycle_of(project).base) != live:
            losses.append(max(accuracy(live)[name] - accuracy(newest)[name] for name in met))
            log.info("day %d: version %d has %s", day, live := newest, accuracy(live))
        if (day + 1) // _MONTH > day // _MONTH or day == days - 1:
            scores = [*accuracy(live).values(), mean(accuracy(live).values())]
            cells = [f"{value:.1f}" for value in (*scores, median(seconds), mean(seconds))]
            months.append([len(months) + 1, *cells, megabytes(project.folder), len(losses)])
            log.info("%s", months[-1])
            seconds = []
    header = ["month", *suite.domains, "mean", "median cycle, s", "mean cycle, s", "MB", "releases"]
    click.echo(markdown_table(header, months))
    click.echo(f"At first: {accuracy(1)}. People answered {year.answered} questions.")
    means = [float(row[1 + len(suite.domains)]) for row in months]
    click.echo(f"The end is {max(means) - means[-1]:.1f} below the best month.")
    worse = sorted(round(loss, 1) for loss in losses if loss > 2)
    click.echo(f"Worst loss to the release before: {max(losses, default=0):.1f}; over 2: {worse}.")
    click.echo(f"Alerts: {sorted(alerted)}")


if __name__ == "__main__":
    main()
