"""Decide whether a domain gets a round, and run it."""

import logging
import secrets
import time
from dataclasses import replace

from edgecdl.data.arrivals import Arrivals
from edgecdl.fleet.pooling import shares
from edgecdl.fleet.streams import highest_drift, waiting_in, waiting_stream
from edgecdl.lifecycle import Lifecycle
from edgecdl.project import Project
from edgecdl.rounds.history import RefusedError
from edgecdl.rounds.request import Request
from edgecdl.rounds.state import State
from edgecdl.store.cycles import Decision, Outcome
from edgecdl.store.training import run_round
from edgecdl_runtime.errors import EdgecdlError, first_line

_log = logging.getLogger(__name__)


def decide(
    project: Project, request: Request, lifecycle: Lifecycle, fleets: tuple[int, State]
) -> Decision:
    """Drift is judged by `fleets`, the version that the cycle started from, and its state.

    However this domain fails, the others still get their rounds.
    """
    request = replace(
        request, batch=secrets.token_hex(8), started=time.monotonic(), parent=lifecycle.base
    )
    found = Decision(request.domain, "failed", 0)
    try:
        with project.managing():  # so that the samples that are tagged are those that were read
            found, stream = _consider(project, request, lifecycle, fleets)
        return (
            replace(found, version=run_round(project, request, stream).number) if stream else found
        )
    except RefusedError as error:
        outcome: Outcome = "needs labels" if error.refusal.round.needs_labels else "refused"
        return replace(found, outcome=outcome, reasons=error.refusal.reasons)
    except Exception as error:  # noqa: BLE001 - torch raises whatever its hardware does
        return replace(found, outcome="failed", reasons=[describe_failure(error)])


def describe_failure(error: BaseException) -> str:
    if isinstance(error, EdgecdlError | OSError):
        return first_line(error)
    _log.debug("the cause was not foreseen", exc_info=error)
    return f"{type(error).__name__}: {first_line(error)}"


def _consider(
    project: Project, request: Request, lifecycle: Lifecycle, fleets: tuple[int, State]
) -> tuple[Decision, Arrivals | None]:
    """Also return the stream, if it is to have a round."""
    config, domain = project.config.cycle, request.domain
    waiting = waiting_in(project, domain)
    counts = {feed: sum(batches.values()) for feed, batches in waiting.items()}
    stream = waiting_stream(project, shares(counts, config), fleets[1].model)
    count = len(stream.origins)
    if count < config.min_images:
        reason = f"A round needs {config.min_images} distinct images."
        return Decision(domain, "too few images", count, reasons=[reason]), None
    refused = {refusal.round.batch for refusal in project.versions.refusals()} - {None}
    new = sum(n for tried in waiting.values() for batch, n in tried.items() if batch not in refused)
    if 4 * new < config.min_images:  # or it would try its luck with the gate again and again
        reason = "Too few have come since these were refused."
        return Decision(domain, "too few images", count, reasons=[reason]), None
    drift = round(highest_drift(project, *fleets, stream, refused), 3)
    if drift <= 1 and not _has_grown(project, fleets[0], domain, min(new, count)):
        return Decision(domain, "no drift", count, drift), None
    if withdrawn := lifecycle.withdrawn_round(domain):
        reason = f"Its round was withdrawn with version {withdrawn}, so no cycle repeats it."
        return Decision(domain, "needs labels", count, drift, reasons=[reason]), None
    project.inbox.tag(waiting, str(request.batch))
    return Decision(domain, "accepted", count, drift), stream


def _has_grown(project: Project, version: int, domain: str, new: int) -> bool:
    """A domain that was adapted to shows no drift, but more of its images still teach more.

    They are worth a round once they are half as many as it has had, or as a round can take.
    """
    naming = project.naming(version)
    own = (count for count in project.library.counts() if count.domain == domain)
    guessed = (count for count in own if not naming.read(count.labels).by_person)
    learnt = sum(count.images for count in guessed if naming.read(count.labels).name)
    return 0 < min(learnt, project.config.cycle.max_images) <= 2 * new
