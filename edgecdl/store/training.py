"""The one way in which a round is loaded, run and stored, whichever command asks for it.

Nothing is written until the round has ended, so one that fails changes nothing. The library is
then written before the version: a kill in between can only mark images as trained on too soon.
"""

import logging
import time

from edgecdl.config import Memory
from edgecdl.data.arrivals import Arrivals
from edgecdl.data.pictures import Pictures
from edgecdl.data.sets import Images
from edgecdl.rounds import caps
from edgecdl.rounds.candidate import Candidate, Outcome
from edgecdl.rounds.catalogue import Catalogue
from edgecdl.rounds.history import RefusedError, Round, Version, now
from edgecdl.rounds.mix import field_mix
from edgecdl.rounds.request import Request
from edgecdl.rounds.round import run
from edgecdl.rounds.sets import Sets
from edgecdl.rounds.state import State
from edgecdl.store import states
from edgecdl.store.layout import Store

_log = logging.getLogger(__name__)


def open_version(
    store: Store, number: int | None, pictures: Pictures | None = None
) -> tuple[State, Sets]:
    """Return a version's state, and the library as its model sees it."""
    state = states.load(store.versions, number)
    return state, Sets(store.catalogue(number), pictures or store.pictures(), state.model.head)


def run_round(store: Store, request: Request, arrivals: Arrivals) -> Version:
    """Return the new current version, or raise `RefusedError`. Hold the project's lock."""
    versions, current = store.versions, store.versions.current()
    state, sets = open_version(store, current, arrivals.pictures)
    state.model.to(request.device)
    sets.catalogue.add(arrivals, request.domain)
    mix = None
    if current and arrivals.statistics:
        mix = field_mix(arrivals, store.releases.gmms(current, state.known()[0]))
    number, pretrained = versions.highest() + 1, states.pretrained(versions)
    candidate = Candidate(number, current, request, state, sets, pretrained)
    outcome = run(candidate, Images.at(arrivals.pictures, arrivals.keys), mix)

    contents = None if outcome.reasons else states.save(versions, state)
    dropped = trim(sets.catalogue, request.config.memory)
    store.library.save(sets.catalogue, arrivals.pictures)
    record = _record(request, outcome, str(state.model.device), arrivals.unreadable, dropped)
    if contents is None:
        raise RefusedError(versions.refuse(record, outcome.guard_accuracy, outcome.reasons))
    version = versions.commit(contents, record, outcome.guard_accuracy)
    released = store.releases.versions_in_use(store.inbox.running())
    versions.prune(request.config.memory.versions, {version.parent, *released})
    return version


def trim(catalogue: Catalogue, config: Memory) -> int:
    """Keep the library within its caps. Return how many labelled images that costs, and say so."""
    if dropped := caps.trim(catalogue, config):
        _log.warning(
            "%d images that people labelled are not kept, since memory.replay_per_class is %d and "
            "memory.library_images is %d; raise them in edgecdl.toml to keep all",
            dropped,
            config.replay_per_class,
            config.library_images,
        )
    return dropped


def _record(
    request: Request, outcome: Outcome, device: str, unreadable: int, dropped: int
) -> Round:
    only_verified = request.kind == "learn" and not outcome.trained
    return Round(
        kind="verify" if only_verified else request.kind,
        domain=request.domain,
        method="none" if only_verified else request.method,
        images=outcome.trained,
        held_out=outcome.held_out,
        unreadable=unreadable,
        new_classes=outcome.new_classes,
        seed=request.seed,
        device=device,
        seconds=round(time.monotonic() - request.started, 1),
        finished=now(),
        config=outcome.config.model_dump(exclude={"exchange"}),
        batch=request.batch,
        edit=outcome.edit,
        dropped_labels=dropped,
    )
