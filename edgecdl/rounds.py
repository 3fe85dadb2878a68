"""One round, in memory: hold images out, run a method, then consolidate. No I/O."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from edgecdl import methods
from edgecdl.backbone import Weights
from edgecdl.config import Config
from edgecdl.data.duplicates import Lookalikes
from edgecdl.data.guard import NO_GROUP, split_guard
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.consolidation import select_replay, unknown_threshold, update_gmm
from edgecdl.methods.jobs import AdaptJob, LearnJob
from edgecdl.methods.training import embed_all
from edgecdl.state import State
from edgecdl_runtime.errors import InputError

_Job = TypeVar("_Job")


def find_method(known: Mapping[str, Callable[[_Job], None]], name: str) -> Callable[[_Job], None]:
    if name not in known:
        raise InputError(f"there is no method {name!r} here; choose from {', '.join(known)}")
    return known[name]


def learn(
    state: State,
    name: str,
    data: Labelled,
    groups: Tensor,
    pretrained: Weights,
    config: Config,
    seed: int,
) -> int:
    """Update `state` with labelled images of a domain; return how many it trained on."""
    method = find_method(methods.LEARN, config.learn.method)
    domain = state.domain(name)
    free = _free_of_guard(state, data.images) & ~torch.isin(groups, domain.guard_groups)
    data, groups = data[_some(free)], groups[free]
    learnt = torch.cat([known.trained for known in (domain, *state.domains.values())])
    trained = torch.isin(data.images.fingerprints, learnt) | data.images.among(
        state.replay().images
    )
    held = domain.guard.labels.bincount(minlength=len(state.model.head.classes))
    split = split_guard(data, groups, trained, held, config.memory)
    train = data[split.train]

    with _seeded(seed):
        method(
            LearnJob(state.model, name, train, state.replay(), pretrained, state.experts, config)
        )
    state.domains[name] = replace(
        domain,
        guard=Labelled.join([domain.guard, data[split.guard]]),
        guard_groups=torch.cat(
            [domain.guard_groups, groups[split.guard & (groups != NO_GROUP)]]
        ).unique(),
        trained=torch.cat([domain.trained, train.images.fingerprints]).unique(),
    )
    _consolidate(state, name, train.images, train.labels, config)
    return len(train)


def adapt(state: State, name: str, images: Images, config: Config, seed: int) -> int:
    """Update `state` with unlabelled images of a domain; return how many it trained on."""
    method = find_method(methods.ADAPT, config.adapt.method)
    if state.gmm is None:
        raise InputError("there is no model to adapt yet; run `edgecdl learn` first")
    images = images[_some(_free_of_guard(state, images))]
    with _seeded(seed):
        method(AdaptJob(state.model, images, state.replay(), state.gmm, config))
    _consolidate(state, name, images, None, config)
    return len(images)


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
    state.unknown_above = unknown_threshold(state.gmm, all_embeddings, state.unknown_above)

    trusted = torch.cat([torch.full((int(new.sum()),), given is not None), old_trusted])
    own = slice(len(trusted))
    kept = select_replay(
        all_embeddings[own], all_labels[own], trusted, state.gmm, config.memory.replay_per_class
    )
    from_new, from_old = kept.split([int(new.sum()), len(old)])
    replay = Labelled.join([Labelled(images, labels)[new][from_new], old[from_old]])
    state.domains[name] = replace(domain, replay=replay, trusted=trusted[kept])
