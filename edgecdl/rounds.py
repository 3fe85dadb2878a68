"""One round, in memory: hold images out, run a method, then consolidate. No I/O."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import torch
from torch import Tensor

from edgecdl import methods
from edgecdl.backbone import Weights
from edgecdl.config import Config
from edgecdl.data.duplicates import Lookalikes
from edgecdl.data.guard import NO_GROUP, split_guard, split_stream
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.consolidation import select_replay, unknown_threshold, update_gmm
from edgecdl.methods.jobs import AdaptJob, LearnJob
from edgecdl.methods.training import classify, embed_all
from edgecdl.state import State
from edgecdl_runtime.errors import InputError

_Job = TypeVar("_Job")


@dataclass(frozen=True)
class Request:
    kind: Literal["learn", "adapt"]
    domain: str
    config: Config
    seed: int
    started: float = field(default_factory=time.monotonic)


def find_method(known: Mapping[str, Callable[[_Job], None]], name: str) -> Callable[[_Job], None]:
    if name not in known:
        raise InputError(f"there is no method {name!r} here; choose from {', '.join(known)}")
    return known[name]


def learn(
    state: State, request: Request, data: Labelled, groups: Tensor, pretrained: Weights
) -> int:
    """Update `state` with labelled images of a domain; return how many it trained on."""
    name, config = request.domain, request.config
    method = find_method(methods.LEARN, config.learn.method)
    domain = state.domain(name)
    free = _free_of_guard(state, data.images) & ~torch.isin(groups, domain.guard_groups)
    data, groups = data[_some(free)], groups[free]
    held = domain.guard.labels.bincount(minlength=len(state.model.head.classes))
    split = split_guard(data, groups, state.trained_on(data.images), held, config.memory)
    train = data[split.train]

    with _seeded(request.seed):
        method(
            LearnJob(state.model, name, train, state.replay(), pretrained, state.experts, config)
        )
    state.domains[name] = replace(
        domain,
        guard=Labelled.join([domain.guard, data[split.held]]),
        guard_groups=torch.cat(
            [domain.guard_groups, groups[split.held & (groups != NO_GROUP)]]
        ).unique(),
        held_back=domain.held_back[~domain.held_back.among(data.images)],
        trained=torch.cat([domain.trained, train.images.fingerprints]).unique(),
    )
    _consolidate(state, name, train.images, train.labels, config)
    return len(train)


def adapt(state: State, request: Request, images: Images) -> int:
    """Update `state` with unlabelled images of a domain; return how many it trained on."""
    name, config = request.domain, request.config
    method = find_method(methods.ADAPT, config.adapt.method)
    if state.gmm is None:
        raise InputError("there is no model to adapt yet; run `edgecdl learn` first")
    images = images[_some(_free_of_guard(state, images))]
    split = split_stream(images, state.trained_on(images), config.memory)
    train = images[split.train]
    with _seeded(request.seed):
        method(AdaptJob(state.model, train, state.replay(), state.gmm, config))
    state.domains[name] = replace(state.domain(name), held_back=images[split.held])
    _consolidate(state, name, train, None, config)
    return len(train)


def guard_accuracy(state: State) -> dict[str, float | None]:
    """Return the accuracy on each domain's guard images; None where it has none."""
    return {
        name: float((classify(state.model, guard.images) == guard.labels).double().mean())
        if len(guard := domain.guard)
        else None
        for name, domain in state.domains.items()
    }


def _free_of_guard(state: State, images: Images) -> Tensor:
    return ~Lookalikes(images).of(state.guard().images)


def _some(free: Tensor) -> Tensor:
    if not free.any():
        raise InputError("every image is held out with the guard set; supply other images")
    return free


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Methods draw every random number from the CPU's generator; the caller's is put back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@torch.no_grad()
def _consolidate(
    state: State, name: str, images: Images, given: Tensor | None, config: Config
) -> None:
    """Refit the GMM and the `unknown` threshold to the new model, and choose replay images."""
    model, domain = state.model, state.domain(name)
    fresh = embed_all(model, images)
    labels = model.head(fresh).argmax(1).cpu() if given is None else given
    embeddings = fresh.cpu()

    # An image that comes again takes its new label, unless that is a guess and the old was given.
    stays = ~domain.replay.images.among(images) | (domain.trusted & (given is None))
    old, old_trusted = domain.replay[stays], domain.trusted[stays]
    new = ~images.among(old.images)
    others = [known.replay for other, known in state.domains.items() if other != name]
    remembered = Labelled.join([old, *others])
    all_embeddings = torch.cat([embeddings[new], embed_all(model, remembered.images).cpu()])
    all_labels = torch.cat([labels[new], remembered.labels])
    classes = len(model.head.classes)
    state.gmm = update_gmm(state.gmm, model.digest(), all_embeddings, all_labels, classes)
    unseen = [
        torch.cat([embed_all(model, known.guard.images), embed_all(model, known.held_back)]).cpu()
        for known in state.domains.values()
    ]
    state.unknown_above = unknown_threshold(state.gmm, [all_embeddings, *unseen])

    trusted = torch.cat([torch.full((int(new.sum()),), given is not None), old_trusted])
    own = slice(len(trusted))
    kept = select_replay(
        all_embeddings[own], all_labels[own], trusted, state.gmm, config.memory.replay_per_class
    )
    from_new, from_old = kept.split([int(new.sum()), len(old)])
    replay = Labelled.join([Labelled(images, labels)[new][from_new], old[from_old]])
    state.domains[name] = replace(domain, replay=replay, trusted=trusted[kept])
