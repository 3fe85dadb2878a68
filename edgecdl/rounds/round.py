"""One round, in memory: hold images out, run a method, ask the gate, consolidate. No I/O."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgecdl import methods
from edgecdl.data.duplicates import Lookalikes, one_of_each
from edgecdl.data.holdouts import NO_GROUP, split_guard, split_stream
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods import ranks
from edgecdl.methods.jobs import AdaptJob, LearnJob
from edgecdl.model.backbone import Weights
from edgecdl.model.inference import embed_all, logits_from
from edgecdl.model.teacher import Teacher
from edgecdl.rounds import consolidation, evidence, gate
from edgecdl.rounds.history import Accuracy
from edgecdl.rounds.request import Request
from edgecdl.rounds.state import State
from edgecdl_runtime.errors import InputError


@dataclass(frozen=True)
class Outcome:
    """If there are reasons, the gate has refused the state, which must then be dropped."""

    trained: int
    held_out: int  # guard and held-back images, with their like, and any that the method left out
    guard_accuracy: Accuracy
    reasons: list[str]


def learn(
    state: State, request: Request, data: Labelled, groups: Tensor, pretrained: Weights
) -> Outcome:
    """Update `state` with labelled images of a domain."""
    name, config = request.domain, request.config
    consolidation.take_labels(state, data)
    train = _extend_guard(state, request, data, groups)
    _check_new_classes(state, train)
    evidence.note_best(state, config.gate.enabled)
    replay, trusted = state.replay(), state.trusted()
    job = LearnJob(state.model, name, train, replay, trusted, pretrained, state.experts, config)
    ranks.run(methods.LEARN[request.method], job, request.seed)
    guards = evidence.on_guard(state)
    reasons = gate.judge_guard(guards, config.gate.learn_risk) if config.gate.enabled else []
    if not reasons:
        embeddings = embed_all(state.model, train.images)
        consolidation.consolidate(state, name, train, embeddings, config.memory, given=True)
    return Outcome(len(train), len(data) - len(train), _accuracy(state, guards), reasons)


def adapt(
    state: State, request: Request, images: Images, pretrained: Weights, mix: Tensor | None
) -> Outcome:
    """Update `state` with unlabelled images of a domain. `mix` counts its classes in the field."""
    name, config, model = request.domain, request.config, state.model
    stream = images[_some(~Lookalikes(images).of(state.guard().images))]
    stream = stream[one_of_each(stream)]  # copies would outvote an image's true neighbours
    if reasons := gate.judge_size(len(stream), config.gate):
        return Outcome(0, 0, {}, reasons)
    needed = config.gate.enabled or mix is not None  # it costs a pass over the stream
    before = evidence.Before.of(state, stream, mix) if needed else None
    split = split_stream(stream, state.trained_on(stream), config.memory)
    train = stream[split.train]
    weights = before.weights[split.train] if before else torch.ones(len(train))
    state.domains[name] = replace(state.domain(name), held_back=stream[split.held])

    evidence.note_best(state, config.gate.enabled)
    teacher = Teacher(model.spec, pretrained).to(model.device)
    replay, trusted = state.replay(), state.trusted()
    job = AdaptJob(model, train, weights, teacher, replay, trusted, *state.known(), config)
    train = ranks.run(methods.ADAPT[request.method], job, request.seed) or train

    embeddings = embed_all(model, stream).cpu()
    after = Labelled(stream, logits_from(model, embeddings).argmax(1))
    guards, reasons = evidence.on_guard(state), []
    if before and config.gate.enabled:
        found = evidence.on_stream(state, name, after, before, teacher, config.gate)
        reasons = gate.judge_guard(guards, config.gate.adapt_risk)
        reasons += gate.judge_stream(found, config.gate)
    if not reasons:
        used = stream.among(train)
        consolidation.consolidate(
            state, name, after[used], embeddings[used], config.memory, given=False
        )
    return Outcome(len(train), len(images) - len(train), _accuracy(state, guards), reasons)


def verify(state: State, request: Request, data: Labelled) -> Outcome:
    """Add labelled images, which no round has trained on, to a domain's guard set."""
    consolidation.take_labels(state, data)
    domain = state.domain(request.domain)
    new = data[~data.images.among(state.guard().images)]
    state.domains[request.domain] = replace(domain, guard=Labelled.join([domain.guard, new]))
    evidence.note_best(state, gated=True)
    return Outcome(0, len(new), _accuracy(state, evidence.on_guard(state)), [])


def _extend_guard(state: State, request: Request, data: Labelled, groups: Tensor) -> Labelled:
    """Move some of `data` to the domain's guard set; return what may be trained on."""
    domain = state.domain(request.domain)
    free = _some(~Lookalikes(data).of(state.guard()) & ~torch.isin(groups, domain.guard_groups))
    data, groups = data[free], groups[free]
    held = domain.guard.labels.bincount(minlength=len(state.model.head.classes))
    split = split_guard(data, groups, state.trained_on(data.images), held, request.config.memory)
    new_groups = groups[split.held & (groups != NO_GROUP)]
    state.domains[request.domain] = replace(
        domain,
        guard=Labelled.join([domain.guard, data[split.held]]),
        guard_groups=torch.cat([domain.guard_groups, new_groups]).unique(),
    )
    return data[split.train]


def _check_new_classes(state: State, train: Labelled) -> None:
    head = state.model.head
    lacking = head.rowless() & (train.labels.bincount(minlength=len(head.classes)) == 0)
    if lacking.any():
        raise InputError(
            f"every image of the new class {head.classes[int(lacking.nonzero()[0])]!r} is held out "
            "with the guard set; supply more images of it"
        )


def _accuracy(state: State, guards: list[gate.GuardEvidence]) -> Accuracy:
    measured = {found.domain: float((found.now == found.truth).mean()) for found in guards}
    return {name: measured.get(name) for name in state.domains}


def _some(free: Tensor) -> Tensor:
    if not free.any():
        raise InputError(
            "every image is held out with the guard set; supply them together with others"
        )
    return free
