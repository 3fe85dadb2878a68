"""The one way in which a round is loaded, run and stored, whichever command asks for it.

Nothing is written until the round has ended, so one that fails changes nothing. The library is
then written before the version: a kill in between can only mark images as trained on too soon.
"""

import logging
import time
from functools import partial

from edgecdl.config import Config, Memory
from edgecdl.data.arrivals import Arrivals
from edgecdl.data.pictures import Pictures
from edgecdl.data.sets import Images
from edgecdl.model.teacher import Teacher, teacher_or_stand_in
from edgecdl.rounds import caps
from edgecdl.rounds.candidate import Candidate, Outcome
from edgecdl.rounds.catalogue import Catalogue
from edgecdl.rounds.field import Field
from edgecdl.rounds.history import RefusedError, Round, Version, now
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


def open_teacher(store: Store, config: Config) -> Teacher:
    versions = store.versions
    student = versions.backbone, states.pretrained(versions)
    return teacher_or_stand_in(config.teacher.model, store.folder, *student)


def run_round(store: Store, request: Request, arrivals: Arrivals) -> Version:
    """Return the new current version, or raise `RefusedError`. Hold the project's lock."""
    versions, current = store.versions, store.versions.current()
    state, sets = open_version(store, current, arrivals.pictures)
    state.model.to(request.device)
    sets.catalogue.add(arrivals, request.domain)
    field = Field()
    if current and arrivals.statistics:
        field = Field.of(arrivals, store.releases.gmms(current, state.known()[0]))
    number, pretrained = versions.highest() + 1, states.pretrained(versions)
    teacher = partial(open_teacher, store, request.config)
    candidate = Candidate(number, current, request, state, sets, pretrained, teacher)
    outcome = run(candidate, Images.at(arrivals.pictures, arrivals.keys), field)

    contents = None if outcome.reasons else states.save(versions, state)
    dropped = trim(sets.catalogue, request.config.memory)
    store.library.save(sets.catalogue, arrivals.pictures)
    record = _record(request, outcome, str(state.model.device), arrivals.unreadable, dropped)
    accuracy = {name: found.value if found else None for name, found in outcome.guard.items()}
    if contents is None:
        raise RefusedError(versions.refuse(record, accuracy, outcome.reasons))
    version = versions.commit(contents, record, accuracy)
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
        teacher=outcome.teacher,
        needs_labels=outcome.needs_labels,
        guard={name: found for name, found in outcome.guard.items() if found},
        effect=outcome.effect,
        check=request.check,
    )
