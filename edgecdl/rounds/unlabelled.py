"""A round on a stream of images with no labels, from folders, videos, packs or the inbox."""

import torch
from torch import Tensor

from edgecdl import methods
from edgecdl.data.duplicates import one_of_each
from edgecdl.data.holdouts import Split, split_stream
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods import ranks
from edgecdl.methods.jobs import AdaptJob
from edgecdl.model.inference import embed_all, logits_from
from edgecdl.model.teacher import Teacher
from edgecdl.rounds import evidence, gate
from edgecdl.rounds.candidate import ALL_HELD_OUT, Candidate, Outcome
from edgecdl.rounds.consolidation import consolidate
from edgecdl_runtime.errors import InputError


def adapt(candidate: Candidate, images: Images, mix: Tensor | None) -> Outcome:
    state, sets, request = candidate.state, candidate.sets, candidate.request
    model, config = state.model, request.config
    if not len(stream := images[~sets.reserved(images)]):
        raise InputError(ALL_HELD_OUT)
    stream = stream[one_of_each(stream)]  # copies would outvote an image's true neighbours
    if reasons := gate.judge_size(len(stream), config.gate):
        return Outcome(config, reasons=reasons)
    candidate.take_number({})
    split = _hold_back(candidate, stream)
    replay = candidate.replay(without=set(images[~sets.by_person(images)].keys.tolist()))
    guards = candidate.guards()
    labelled = Labelled.join([*guards.values(), replay.data[replay.by_person]])
    needed = config.gate.enabled or mix is not None  # it costs a pass over the stream
    before = evidence.Before.of(model, stream, labelled.images, mix) if needed else None

    train, teacher = stream[split.train], Teacher(model.spec, candidate.pretrained).to(model.device)
    weights = before.weights[split.train] if before else torch.ones(len(train))
    job = AdaptJob(
        model, train, weights, teacher, replay.data, replay.weights(), *state.known(), config
    )
    train = ranks.run(methods.ADAPT[request.method], job, request.seed) or train

    embeddings = embed_all(model, stream).cpu()
    after = Labelled(stream, logits_from(model, embeddings).argmax(1))
    found = evidence.on_guard(state, guards)
    if before and config.gate.enabled:
        guard = guards.get(request.domain, after[:0])
        seen = evidence.on_stream(job, after, split.held, before, guard, labelled)
        reasons = gate.judge_guard(found, config.gate.adapt_risk)
        reasons += gate.judge_stream(seen, config.gate)
    if not reasons:
        used = stream.among(train)
        _note_guesses(candidate, after[used])
        consolidate(state, sets, request.domain, after[used], embeddings[used], replay)
    held_out = len(images) - len(train)
    return Outcome(config, len(train), held_out, candidate.accuracy(found), reasons)


def _hold_back(candidate: Candidate, stream: Images) -> Split:
    """Choose the domain's held-back images, in place of those of its last stream."""
    sets, domain = candidate.sets, candidate.request.domain
    barred = sets.trained_on(stream) | sets.by_person(stream)
    split = split_stream(stream, sets.groups(stream), barred, candidate.request.config.memory)
    held = [item for item in sets.catalogue if item.role == "held back"]
    sets.catalogue.update((item.key for item in held if item.domain == domain), role="waiting")
    sets.catalogue.update(stream[split.held & ~barred].keys.tolist(), role="held back")
    return split


def _note_guesses(candidate: Candidate, predicted: Labelled) -> None:
    catalogue, keys = candidate.sets.catalogue, predicted.images.keys.tolist()
    names = [candidate.sets.head.classes[label] for label in predicted.labels.tolist()]
    catalogue.update(keys, trained=True)
    catalogue.guess(zip(keys, names, strict=True), candidate.request.domain)
