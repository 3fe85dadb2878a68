"""What needs the owner. An alert is read from the project's state, and stands while that does."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from edgecdl.fleet.facts import lifecycle_of
from edgecdl.fleet.roster import roster
from edgecdl.lifecycle import Lifecycle
from edgecdl.project import Project
from edgecdl.rounds.history import Refusal, Version, ask_command, hours_since
from edgecdl.store.cycles import CycleRecord
from edgecdl_runtime.errors import ExchangeError

Kind = Literal[
    "cycle failed",
    "needs labels",
    "rolled back",
    "waiting",
    "gpu lost",
    "device silent",
    "device problem",
]
_SEARCHED = 100  # records, for the last cycle that ended


@dataclass(frozen=True)
class Alert:
    kind: Kind
    subject: str  # tells it from others of its kind
    text: str
    since: str | None = None  # of a wait that is usual, unless it outlasts the owner's patience

    @property
    def identity(self) -> str:
        """Another cause or camera is another alert. Another count or time is not."""
        words = re.sub(r"(camera \S+)|[0-9]+", r"\1", self.text)
        return f"{self.kind}: {self.subject}: {words}"


def alerts(project: Project) -> list[Alert]:
    last = last_cycle(project)
    return [*(failures(last) if last else []), *standing_alerts(project)]


def last_cycle(project: Project) -> CycleRecord | None:
    ended = [r for r in project.cycles.newest(_SEARCHED).values() if r.finished or r.error]
    return max(reversed(ended), key=lambda record: record.finished or record.started, default=None)


def failures(record: CycleRecord) -> list[Alert]:
    causes = "; ".join(record.failures())
    return [Alert("cycle failed", "", f"The last cycle failed: {causes}")] if causes else []


def standing_alerts(project: Project) -> list[Alert]:
    patience = project.config.monitoring.patience_hours
    found = [*_of_the_project(project), *_of_devices(project)]
    return [alert for alert in found if not alert.since or hours_since(alert.since) >= patience]


def advice(project: Project) -> list[str]:
    return [alert.text for alert in _of_the_project(project)]


def _of_the_project(project: Project) -> Iterator[Alert]:
    history = project.versions.history()  # first: a round may add a version meanwhile
    try:
        lifecycle = lifecycle_of(project, project.exchange())
    except ExchangeError:  # a cycle reports that
        lifecycle = lifecycle_of(project)
    domains = project.devices.domains()
    if not domains:
        return
    if wait := lifecycle.wait():
        since = lifecycle.trial.time if lifecycle.trial and wait.cause == "trial" else None
        kind: Kind = "rolled back" if wait.cause == "rolled back" else "waiting"
        release = lifecycle.newest.release if lifecycle.newest else 0
        yield Alert(kind, f"{wait.cause} at release {release}", wait.text, since)
    for domain in domains:
        if text := _why_labels(project, lifecycle, history, domain):
            yield Alert("needs labels", domain, text)
    yield from _lost_gpu(history)
    if (current := lifecycle.current) and not wait and current != lifecycle.base:
        yield _unpublished(project, lifecycle, current)
    for name, release in project.inbox.releases().items():
        version = project.releases.version_of(release) if name in lifecycle.rejected else None
        if version in lifecycle.versions and lifecycle.state(version or 0) == "withdrawn":
            text = f"{name} has gone back to version {version}, which was withdrawn."
            yield Alert("device problem", name, f"{text} `edgecdl publish --again` replaces it.")


def _lost_gpu(history: list[Version | Refusal]) -> Iterator[Alert]:
    used = [entry.round.device for entry in history if entry.round.batch is not None]
    if used[1:] and used[-1] == "cpu" != used[-2]:
        text = f"A cycle trained on the CPU, where the one before had {used[-2]}."
        yield Alert("gpu lost", "", f"{text} Check the driver with `nvidia-smi`.")


def _unpublished(project: Project, lifecycle: Lifecycle, current: int) -> Alert:
    """The owner's next round would build on it, and so bring back whatever it comes from."""
    leave = f"`edgecdl revert {lifecycle.base}` to return to the fleet's"
    for version in lifecycle.lineage(current):
        if lifecycle.state(version) == "withdrawn":
            text = f"The current version, {current}, has the withdrawn {version} in it. Run {leave}"
            return Alert("waiting", f"version {current}", f"{text} before you train or publish.")
    text = f"Version {current} is not published, and no cycle builds on it. Run `edgecdl publish`"
    since = project.versions.record(current).round.finished
    return Alert("waiting", f"version {current}", f"{text}, or {leave}.", since)


def _why_labels(
    project: Project, lifecycle: Lifecycle, history: list[Version | Refusal], domain: str
) -> str | None:
    own = [entry for entry in history if entry.round.domain == domain]
    refusals = list(takewhile(lambda entry: isinstance(entry, Refusal), reversed(own)))
    command = ask_command(own[-1], project.folder) if own else ""
    if withdrawn := lifecycle.withdrawn_round(domain):
        if isinstance(last := own[-1], Version) and lifecycle.state(last.number) == "draft":
            return f"No cycle adapts {domain} until its version {last.number} is published."
        return (
            f"{domain} needs labels, since its round was withdrawn with version {withdrawn}. "
            f"Answer a few questions, and publish the result: {command}"
        )
    if refusals and refusals[0].round.needs_labels:
        return f"{domain} needs labels. Answer a few questions: {command}"
    if len(refusals) >= project.config.cycle.refusals:
        count = len(refusals)
        return f"{domain} has been refused {count} times in a row. Label a few images: {command}"
    return None


def _of_devices(project: Project) -> Iterator[Alert]:
    for row in (row for row in roster(project) if not row.revoked):
        since = row.last_contact or project.devices.enrolled_at(row.device)
        yield Alert(
            "device silent", row.device, f"{row.device} has been silent since {since}.", since
        )
        for problem in row.problems:
            yield Alert("device problem", row.device, f"{row.device}: {problem}.")
    patience = project.config.monitoring.patience_hours
    if any(hours_since(found.time) < patience for found in project.inbox.set_aside_files()):
        text = "Packs were set aside, perhaps of a device that is revoked or not enrolled"
        yield Alert("device problem", "", f"{text}; `edgecdl report` has the reasons.")
