"""One unattended round: collect, decide, adapt, gate, export, publish.

It holds the project's lock throughout. Each step reads what the last one stored, so a cycle that
is killed anywhere is finished by the next.
"""

import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from edgecdl import rounds
from edgecdl.data.decoding import distinct
from edgecdl.data.sets import Images
from edgecdl.fleet.collecting import Collected, collect
from edgecdl.fleet.publishing import Published, check_admitted, mirror, publish
from edgecdl.fleet.streams import distinct_images, field_mix, highest_drift
from edgecdl.history import Refusal, RefusedError
from edgecdl.pooling import shares
from edgecdl.project import Project
from edgecdl_runtime.errors import InputError, NumericalError

_Waiting = Mapping[str, Mapping[str | None, int]]  # samples by device and batch


@dataclass(frozen=True)
class Decision:
    domain: str
    outcome: Literal["too few images", "no drift", "accepted", "refused", "failed"]
    images: int
    drift: float | None = None
    version: int | None = None
    reasons: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Cycled:
    collected: Collected
    decisions: list[Decision]
    published: list[Published]
    advice: list[str]


def run_cycle(project: Project, **options: Any) -> Cycled:
    """`options` are those of `Project.adapt`: method, epochs, device and seed."""
    project.request("adapt", "any", **options)  # wrong options fail now, not on the day of a drift
    with project.writing():
        project.existing()
        check_admitted(project, project.config.publish.first)
        collected = collect(project)
        _settle(project)
        mirror(project, project.exchange())
        published, advice = _promote(project)
        domains: dict[str, dict[str, Mapping[str | None, int]]] = {}
        waiting = project.inbox.waiting()
        for name, member in project.registry.admitted().items():
            domains.setdefault(member.domain, {})[name] = waiting.get(name, {})
        decisions = [_decide(project, name, domains[name], options) for name in sorted(domains)]
        _settle(project)
        if _is_unpublished(project):
            published.append(publish(project, project.config.publish.first))
        advice += filter(None, (_labelling_advice(project, name) for name in sorted(domains)))
    return Cycled(collected, decisions, published, advice)


def _decide(project: Project, domain: str, waiting: _Waiting, options: dict[str, Any]) -> Decision:
    config = project.config.cycle
    counts = {device: sum(batches.values()) for device, batches in waiting.items()}
    by_device = distinct_images(project, shares(counts, config))
    count = sum(map(len, by_device.values()))
    if count < config.min_images:
        reason = f"A round needs {config.min_images} distinct images."
        return Decision(domain, "too few images", count, reasons=[reason])
    refused = {refusal.round.batch for refusal in project.versions.refusals()} - {None}
    new = sum(n for tried in waiting.values() for batch, n in tried.items() if batch not in refused)
    if 4 * new < config.min_images:  # or it would try its luck with the gate again and again
        reason = "Too few have come since these were refused."
        return Decision(domain, "too few images", count, reasons=[reason])
    request = replace(project.request("adapt", domain, **options), batch=secrets.token_hex(8))
    state = project.versions.load(project.existing())
    state.model.to(request.device)
    drift = round(highest_drift(project, state, by_device), 3)
    if drift <= 1:
        return Decision(domain, "no drift", count, drift)
    project.inbox.tag(waiting, str(request.batch))
    images, mix = Images.join(list(by_device.values())), field_mix(project, state, by_device)
    try:
        pretrained = project.versions.pretrained()
        outcome = rounds.adapt(state, request, images[distinct(images)], pretrained, mix)
        return Decision(
            domain, "accepted", count, drift, project.conclude(state, request, outcome).number
        )
    except RefusedError as error:
        return Decision(domain, "refused", count, drift, reasons=error.refusal.reasons)
    except (InputError, NumericalError) as error:  # the other domains still get their rounds
        return Decision(domain, "failed", count, drift, reasons=[str(error)])


def _settle(project: Project) -> None:
    """Mark the samples that accepted rounds have used."""
    project.inbox.mark_used(
        {version.round.batch for version in project.log() if version.round.batch}
    )


def _is_unpublished(project: Project) -> bool:
    """A cycle publishes only its own work: what a person made or reverted to waits for them."""
    current = project.existing()
    offered = (project.releases.records.get(o.release) for o in project.releases.index().offers)
    newest = max((release.version for release in offered if release), default=0)
    is_last = current == max(project.versions.numbers())
    return is_last and current > newest and project.versions.record(current).round.batch is not None


def _promote(project: Project) -> tuple[list[Published], list[str]]:
    """Offer a release to all, once each device that got it first has classified frames with it."""
    first, offer = project.config.publish.first, project.releases.index().newest()
    if not first or offer is None or offer.devices != sorted(set(first)):
        return [], []
    release, contacts = project.releases.records.get(offer.release), project.inbox.contacts()
    if release is None or release.version != project.existing():
        return [], []
    advice = []
    for name in offer.devices:
        condition = contacts[name].condition if name in contacts else None
        sent = project.inbox.statistics(name)
        if condition and condition.rejected == offer.release:
            advice.append(f"{name} rolled release {offer.release} back, so it goes no further.")
        elif not (
            condition
            and condition.release == offer.release
            and sent
            and sent.model == release.model
        ):
            advice.append(f"Release {offer.release} goes to all once {name} has run it.")
    return ([], advice) if advice else ([publish(project)], [])


def _labelling_advice(project: Project, domain: str) -> str | None:
    own = [entry for entry in project.versions.history() if entry.round.domain == domain]
    refusals = list(takewhile(lambda entry: isinstance(entry, Refusal), reversed(own)))
    if len(refusals) < project.config.cycle.refusals:
        return None
    command = shlex.join(["edgecdl", "label", "export", "--domain", domain, "-o", "to-label"])
    return (
        f"{domain} has been refused {len(refusals)} times in a row. Label a few images: {command}"
    )
