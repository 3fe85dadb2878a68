"""The host's state, in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import get_args

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from edgecdl.fleet.alerts import Kind, alerts, last_cycle
from edgecdl.fleet.facts import lifecycle_of
from edgecdl.fleet.roster import roster
from edgecdl.project import Project
from edgecdl_runtime.system.files import check_output, write_atomically


class _Gauges:
    def __init__(self, project: str) -> None:
        self.registry, self._project = CollectorRegistry(), project

    def add(
        self,
        name: str,
        meaning: str,
        labels: tuple[str, ...],
        rows: Iterable[tuple[object, ...]],
    ) -> None:
        """Each row has its labels and then its value. One whose value is None is left out."""
        names = ("project", *labels)
        gauge = Gauge(f"edgecdl_host_{name}", meaning, names, registry=self.registry)
        for *values, value in rows:
            if isinstance(value, int | float):
                gauge.labels(self._project, *values).set(value)

    def one(self, name: str, meaning: str, value: float | None) -> None:
        self.add(name, meaning, (), [(value,)])


def metrics(project: Project) -> bytes:
    gauges = _Gauges(project.folder.resolve().name)
    _of_the_project(project, gauges)
    _of_devices(project, gauges)
    return generate_latest(gauges.registry)


def write_metrics(project: Project, path: Path) -> None:
    check_output(path)
    write_atomically(path, metrics(project))


def _of_the_project(project: Project, gauges: _Gauges) -> None:
    if last := last_cycle(project):
        started, finished = _seconds(last.started), _seconds(last.finished)
        gauges.one("cycle_timestamp_seconds", "When the last cycle began", started)
        gauges.one(
            "cycle_duration_seconds", "How long it took", finished and finished - (started or 0)
        )
        gauges.one("cycle_success", "1 unless any part of it failed", not last.failures())
    counts = Counter(alert.kind for alert in alerts(project))
    gauges.add("alerts", "Alerts that stand", ("kind",), [(k, counts[k]) for k in get_args(Kind)])
    lifecycle = lifecycle_of(project)
    gauges.one("current_version", "The version that people work on", lifecycle.current)
    if live := lifecycle.live:
        gauges.one("live_version", "The version that is offered to all devices", live.version)
        gauges.one("live_release", "Its release", live.release)
        accuracy = project.versions.record(live.version).guard_accuracy
        gauges.add("guard_accuracy_ratio", "Its guard accuracy", ("domain",), accuracy.items())
    images = sum(count.images for count in project.library.counts())
    gauges.one("library_images", "Images in the library", images)


def _of_devices(project: Project, gauges: _Gauges) -> None:
    rows = [row for row in roster(project) if not row.revoked]
    columns: dict[str, tuple[str, list[float | None]]] = {
        "contact_timestamp_seconds": ("Its last pack", [_seconds(r.last_contact) for r in rows]),
        "release": ("The release that it runs", [row.release for row in rows]),
        "drift_score": ("Above 1 is an alarm", [row.drift for row in rows]),
        "waiting_samples": ("Samples in the inbox", [row.waiting_samples for row in rows]),
        "problems": ("Those that `edgecdl fleet` lists", [len(row.problems) for row in rows]),
    }
    for name, (meaning, values) in columns.items():
        found = [(row.device, row.domain, value) for row, value in zip(rows, values, strict=True)]
        gauges.add(f"device_{name}", meaning, ("device", "domain"), found)
    drifts = [(row.device, name, own.drift) for row in rows for name, own in row.cameras.items()]
    gauges.add("camera_drift_score", "Above 1 is an alarm", ("device", "camera"), drifts)
    changes = [
        (row.device, camera, change.changed / change.compared)
        for row in rows
        for camera, change in row.changes.items()
        if change.compared
    ]
    meaning = "The share of a camera's answers that its release changed"
    gauges.add("device_changed_ratio", meaning, ("device", "camera"), changes)


def _seconds(time: str | None) -> float | None:
    return datetime.fromisoformat(time).timestamp() if time else None
