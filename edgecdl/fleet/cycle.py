"""One unattended round: collect, decide, adapt, gate, export, publish, and tell the owner.

Each step reads what the last one stored, so a cycle that is killed anywhere is finished by the
next. People may revoke, revert and publish meanwhile, so each step asks the lifecycle afresh.
"""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from edgecdl.fleet.alerts import advice
from edgecdl.fleet.collecting import Collected, collect
from edgecdl.fleet.deciding import decide, describe_failure
from edgecdl.fleet.facts import lifecycle_of
from edgecdl.fleet.notifying import notify
from edgecdl.fleet.publishing import advance, publish_pending
from edgecdl.fleet.streams import waiting_in
from edgecdl.project import Project
from edgecdl.rounds.history import now
from edgecdl.rounds.request import Request
from edgecdl.store import states
from edgecdl.store.cycles import CycleRecord, Decision, Published
from edgecdl_runtime.errors import EdgecdlError

_log = logging.getLogger(__name__)
_KILLED = "it was killed before it ended, perhaps for lack of memory"
_UNFINISHED = 100  # records that are searched for a cycle that was killed


@dataclass
class Cycled:
    collected: Collected
    decisions: list[Decision] = field(default_factory=list)
    published: list[Published] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    error: str | None = None  # why what was accepted could not be published


def run_cycle(project: Project, **options: Any) -> Cycled:
    """`options` are those of `Project.adapt`: method, epochs, device and seed."""
    result, record, number = Cycled(Collected()), CycleRecord(started=now()), None
    with ExitStack() as lock:
        try:
            lock.enter_context(project.writing())
            _report_killed(project)
            number = _save(project, record)
            _run(project, Request.of(project.config, "adapt", "each", **options), result)
        except Exception as error:
            _end(project, record, number, replace(result, error=describe_failure(error)))
            raise
        _end(project, record, number, result)
    return result


def _run(project: Project, request: Request, result: Cycled) -> None:
    project.existing()
    result.collected = collect(project)
    _settle(project)
    result.published += advance(project)
    fleets = None
    for domain in project.devices.domains():
        lifecycle = lifecycle_of(project, project.exchange())
        if not lifecycle.newest and not waiting_in(project, domain):
            result.decisions.append(Decision(domain, "too few images", 0))
            continue
        if lifecycle.wait() or lifecycle.trial or lifecycle.base is None:
            break
        if fleets is None:
            fleets = lifecycle.base, states.load(project.versions, lifecycle.base)
            fleets[1].model.to(request.device)
        result.decisions.append(decide(project, replace(request, domain=domain), lifecycle, fleets))
    _settle(project)
    try:
        result.published += publish_pending(project)
    except EdgecdlError as error:
        result.error = str(error)
    lifecycle = lifecycle_of(project)
    result.advice = advice(project) + [
        f"Version {found.version} is not published, since a person published another meanwhile."
        for found in result.decisions
        if found.version and found.version not in lifecycle.lineage(lifecycle.base)
    ]


def _settle(project: Project) -> None:
    """Mark the samples that accepted rounds have used."""
    with project.managing():
        project.inbox.mark_used(
            {version.round.batch for version in project.log() if version.round.batch}
        )


def _report_killed(project: Project) -> None:
    """The owner is told at once, since this cycle may be killed as well."""
    for number, record in project.cycles.newest(_UNFINISHED).items():
        if record.finished is None and record.error is None:
            _save(project, killed := record.model_copy(update={"error": _KILLED}), number)
            notify(project, killed)


def _end(project: Project, begun: CycleRecord, number: int | None, result: Cycled) -> None:
    record = CycleRecord(
        started=begun.started,
        finished=now(),
        packs=result.collected.packs,
        samples=result.collected.samples,
        decisions=result.decisions,
        published=result.published,
        advice=result.advice,
        error=result.error,
    )
    _save(project, record, number)
    notify(project, record)


def _save(project: Project, record: CycleRecord, number: int | None = None) -> int | None:
    """A full disk must not keep the owner from being told of it."""
    try:
        with project.managing():
            return project.cycles.save(record, number)
    except (EdgecdlError, OSError) as error:
        _log.warning("this cycle's record cannot be written: %s", error)
        return None
