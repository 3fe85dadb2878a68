"""One unattended round: collect, decide, adapt, gate, export, publish.

It holds the project's lock throughout. Each step reads what the last one stored, so a cycle that
is killed anywhere is finished by the next.
"""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from edgecdl.fleet.collecting import Collected, collect
from edgecdl.fleet.pooling import shares
from edgecdl.fleet.publishing import Published, mirror, publish
from edgecdl.fleet.streams import highest_drift, waiting_stream
from edgecdl.fleet.trials import obstacles, open_trial, promote
from edgecdl.project import Project
from edgecdl.rounds.history import Refusal, RefusedError, ask_command
from edgecdl.rounds.request import Request
from edgecdl.store import states
from edgecdl.store.training import run_round
from edgecdl_runtime.errors import EdgecdlError, InputError, NumericalError

Outcome = Literal["too few images", "no drift", "accepted", "refused", "needs labels", "failed"]
_Waiting = Mapping[str, Mapping[str | None, int]]  # samples by device and batch


@dataclass(frozen=True)
class Decision:
    domain: str
    outcome: Outcome
    images: int
    drift: float | None = None
    version: int | None = None
    reasons: list[str] = field(default_factory=list)


@dataclass
class Cycled:
    collected: Collected
    decisions: list[Decision] = field(default_factory=list)
    published: list[Published] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    error: str | None = None  # why what was accepted could not be published


def run_cycle(project: Project, **options: Any) -> Cycled:
    """`options` are those of `Project.adapt`: method, epochs, device and seed."""
    request = Request.of(project.config, "adapt", "each", **options)  # each domain gets a copy
    with project.writing():
        project.existing()
        result = Cycled(collect(project))
        _settle(project)
        mirror(project, project.exchange())
        if trial := open_trial(project):
            if reasons := obstacles(project, trial):
                return replace(result, advice=reasons)
            result.published.append(promote(project, trial))
        domains: dict[str, dict[str, Mapping[str | None, int]]] = {}
        waiting = project.inbox.waiting()
        for name, member in project.devices.admitted().items():
            domains.setdefault(member.domain, {})[name] = waiting.get(name, {})
        for name in sorted(domains):
            own = replace(
                request, domain=name, batch=secrets.token_hex(8), started=time.monotonic()
            )
            result.decisions.append(_decide(project, own, domains[name]))
            result.advice += filter(None, [_labelling_advice(project, name)])
        _settle(project)
        try:
            if _is_unpublished(project):
                result.published.append(publish(project, _first_devices(project)))
        except EdgecdlError as error:
            result.error = str(error)
    return result


def _decide(project: Project, request: Request, waiting: _Waiting) -> Decision:
    config, domain = project.config.cycle, request.domain
    counts = {device: sum(batches.values()) for device, batches in waiting.items()}
    stream = waiting_stream(project, shares(counts, config))
    count = len(stream.origins)
    if count < config.min_images:
        reason = f"A round needs {config.min_images} distinct images."
        return Decision(domain, "too few images", count, reasons=[reason])
    refused = {refusal.round.batch for refusal in project.versions.refusals()} - {None}
    new = sum(n for tried in waiting.values() for batch, n in tried.items() if batch not in refused)
    if 4 * new < config.min_images:  # or it would try its luck with the gate again and again
        reason = "Too few have come since these were refused."
        return Decision(domain, "too few images", count, reasons=[reason])
    state = states.load(project.versions, project.existing())
    state.model.to(request.device)
    drift = round(highest_drift(project, state, stream, refused), 3)
    if drift <= 1 and not _has_grown(project, domain, min(new, count)):
        return Decision(domain, "no drift", count, drift)
    project.inbox.tag(waiting, str(request.batch))
    try:
        version = run_round(project, request, stream)
        return Decision(domain, "accepted", count, drift, version.number)
    except RefusedError as error:
        outcome: Outcome = "needs labels" if error.refusal.round.needs_labels else "refused"
        return Decision(domain, outcome, count, drift, reasons=error.refusal.reasons)
    except (InputError, NumericalError) as error:  # the other domains still get their rounds
        return Decision(domain, "failed", count, drift, reasons=[str(error)])


def _has_grown(project: Project, domain: str, new: int) -> bool:
    """A domain that was adapted to shows no drift, but more of its images still teach more.

    They are worth a round once they are half as many as it has had, or as a round can take.
    """
    naming = project.naming()
    own = (count for count in project.library.counts() if count.domain == domain)
    guessed = (count for count in own if not naming.read(count.labels).by_person)
    learnt = sum(count.images for count in guessed if naming.read(count.labels).name)
    return 0 < min(learnt, project.config.cycle.max_images) <= 2 * new


def _settle(project: Project) -> None:
    """Mark the samples that accepted rounds have used."""
    project.inbox.mark_used(
        {version.round.batch for version in project.log() if version.round.batch}
    )


def _is_unpublished(project: Project) -> bool:
    """A cycle publishes only after a round of its own; a person publishes their own work."""
    current = project.existing()
    offered = (project.releases.version_of(o.release) for o in project.releases.index().offers)
    newest = max(filter(None, offered), default=0)
    is_last = current == max(project.versions.numbers())
    return is_last and current > newest and project.versions.record(current).round.batch is not None


def _first_devices(project: Project) -> set[str]:
    listed = set(project.config.publish.first)
    first = listed & set(project.devices.admitted())
    if listed and not first:
        raise InputError("publish.first names no enrolled device; correct it in edgecdl.toml")
    return first


def _labelling_advice(project: Project, domain: str) -> str | None:
    own = [entry for entry in project.versions.history() if entry.round.domain == domain]
    refusals = list(takewhile(lambda entry: isinstance(entry, Refusal), reversed(own)))
    if not refusals:
        return None
    command = ask_command(refusals[0], project.folder)
    if refusals[0].round.needs_labels:
        return f"{domain} needs labels. Answer a few questions: {command}"
    if len(refusals) < project.config.cycle.refusals:
        return None
    return (
        f"{domain} has been refused {len(refusals)} times in a row. Label a few images: {command}"
    )
