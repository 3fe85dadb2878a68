"""The one way in which a round is loaded, run and stored, whichever command asks for it.

Nothing is written until the round has ended, so one that fails changes nothing. The library is
then written before the version: a kill in between can only mark images as trained on too soon.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch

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
from edgecdl.store.devices import Member
from edgecdl.store.layout import Store
from edgecdl_runtime.errors import InputError, OutOfMemoryError

_log = logging.getLogger(__name__)


def open_version(
    store: Store, number: int | None, pictures: Pictures | None = None
) -> tuple[State, Sets]:
    """Return a version's state, and the library as its model sees it."""
    state = states.load(store.versions, number)
    return state, Sets(store.catalogue(number), pictures or store.pictures(), state.model)


def open_teacher(store: Store, config: Config) -> Teacher:
    versions = store.versions
    student = versions.backbone, states.pretrained(versions)
    return teacher_or_stand_in(config.teacher.model, store.folder, *student)


def run_round(store: Store, request: Request, arrivals: Arrivals) -> Version:
    """Return the new version, or raise `RefusedError`. Hold the project's lock."""
    versions, admitted = store.versions, store.devices.admitted()
    parent = request.parent or versions.current()
    with _memory_errors(request):
        state, sets = open_version(store, parent, arrivals.pictures)
        state.model.to(request.device)
        sets.catalogue.add(arrivals, request.domain)
        if request.batch:
            sets.catalogue.unpublished = _unpublished(store, sets.catalogue.naming.lineage)
        field = _field(store, parent, state, arrivals) if parent else Field()
        number, pretrained = versions.highest() + 1, states.pretrained(versions)
        teacher = partial(open_teacher, store, request.config)
        candidate = Candidate(number, parent, request, state, sets, pretrained, teacher)
        outcome = run(candidate, Images.at(arrivals.pictures, arrivals.keys), field)

    with store.managing():
        check_still_admitted(store, arrivals, admitted)
        contents = None if outcome.reasons else states.save(versions, state)
        sets.catalogue.unpublished = set()
        dropped = trim(sets.catalogue, request.config.memory)
        store.library.save(sets.catalogue, arrivals.pictures)
        record = _record(request, outcome, str(state.model.device), arrivals.unreadable, dropped)
        accuracy = {name: found.value if found else None for name, found in outcome.guard.items()}
        if contents is None:
            raise RefusedError(versions.refuse(parent, record, accuracy, outcome.reasons))
        version = versions.commit(parent, contents, record, accuracy)
        released = store.releases.versions_in_use(store.inbox.running())
        versions.prune(request.config.memory.versions, {parent, versions.current(), *released})
    if not request.batch and versions.current() != version.number:
        _log.warning(
            "version %d stays current, as it was reverted to meanwhile", versions.current()
        )
    return version


def _unpublished(store: Store, lineage: list[int]) -> set[int]:
    """Return the versions whose labels no round of a person in this lineage has trained on."""
    records = store.versions.records()
    own = (v for v in records if v.number in lineage and not v.round.batch)
    last = max((version.number for version in own if version.round.kind != "edit"), default=0)
    return {v.number for v in records if v.number > last and v.number not in lineage}


def _field(store: Store, parent: int, state: State, arrivals: Arrivals) -> Field:
    """Statistics describe the version that devices ran, which may lie rounds behind the parent."""
    if not arrivals.statistics:
        return Field()
    by_model, images = store.releases.versions_by_model(), Counter[int]()
    for feed, keys in arrivals.by_feed().items():
        if sent := arrivals.statistics.get(feed):
            images[by_model.get(sent.model, parent)] += len(keys)
    ran = max(images, key=images.__getitem__, default=parent)
    if ran == parent or store.versions.is_pruned(ran):
        return Field.of(arrivals, store.releases.gmms(parent, state.known()[0]))
    theirs = states.load(store.versions, ran)
    if theirs.model.head.classes != state.model.head.classes:
        return Field()
    gmms = store.releases.gmms(ran, theirs.known()[0])
    return Field.of(arrivals, gmms, theirs.model.to(state.model.device))


def check_still_admitted(store: Store, arrivals: Arrivals, before: Mapping[str, Member]) -> None:
    """Call this before the images are stored, holding the fleet's lock."""
    admitted = store.devices.admitted()
    for name in {device for device, _ in arrivals.by_feed() if device}:
        if (
            name not in admitted.keys() & before.keys()
            or admitted[name].public_key != before[name].public_key
        ):
            raise InputError(f"{name} was revoked meanwhile, so nothing of this is kept")


@contextmanager
def _memory_errors(request: Request) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise OutOfMemoryError(
            f"the round ran out of memory on {request.device}; stop what else uses it, or lower "
            "learn.batch_size and adapt.batch_size in edgecdl.toml"
        ) from None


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
        config=outcome.config.model_dump(exclude={"exchange", "monitoring"}),
        batch=request.batch,
        edit=outcome.edit,
        dropped_labels=dropped,
        teacher=outcome.teacher,
        needs_labels=outcome.needs_labels,
        guard={name: found for name, found in outcome.guard.items() if found},
        effect=outcome.effect,
        check=request.check,
    )
