"""A round on a stream of images with no labels, from folders, videos, packs or the inbox."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from edgecdl import methods
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.pseudo_labels import PseudoLabels
from edgecdl.model.inference import embed_all, logits_from
from edgecdl.rounds import evidence, gate
from edgecdl.rounds.candidate import ALL_HELD_OUT, Candidate, Outcome
from edgecdl.rounds.consolidation import consolidate
from edgecdl.rounds.field import Field
from edgecdl.rounds.guesses import Guesses
from edgecdl_runtime.errors import InputError


def adapt(candidate: Candidate, images: Images, field: Field) -> Outcome:
    state, sets, request = candidate.state, candidate.sets, candidate.request
    config = request.config
    if not len(stream := images[~sets.reserved(images)]):
        raise InputError(ALL_HELD_OUT)
    stream = sets.distinct(stream)  # copies would outvote an image's true neighbours
    if reasons := gate.judge_size(len(stream), config.gate):
        return Outcome(config, reasons=reasons)
    candidate.take_number({})
    embeddings = embed_all(state.model, stream).cpu()
    before = logits_from(state.model, embeddings).argmax(1)
    observed = field.observe(stream, embeddings, before)
    weights = field.weights(observed[1])
    guessed, teacher = _label(candidate, stream, embeddings, weights)
    foreign = float(guessed.foreign.double().mean())
    if reasons := gate.judge_labels(foreign, guessed.doubt, config.gate):
        return Outcome(config, reasons=reasons, teacher=teacher, needs_labels=True)
    if reasons := gate.judge_size(int((~guessed.foreign).sum()), config.gate):
        return Outcome(config, reasons=reasons, teacher=teacher)
    guesses = Guesses.hold_back(candidate, stream, guessed, before, weights)
    field = field.beside(*observed)
    return replace(_train(candidate, images, guesses, field), teacher=teacher)


def _label(
    candidate: Candidate, stream: Images, embeddings: Tensor, weights: Tensor
) -> tuple[PseudoLabels, str | None]:
    """Also return the teacher's name, if the method or the gate needs one."""
    model, request = candidate.state.model, candidate.request
    if not (request.config.gate.enabled or request.method in methods.TAUGHT):
        return PseudoLabels.unaided(logits_from(model, embeddings)), None
    teaching = candidate.teaching()
    return teaching.label(model, request.domain, stream, embeddings, weights), teaching.teacher.name


def _train(candidate: Candidate, given: Images, guesses: Guesses, field: Field) -> Outcome:
    state, sets, request = candidate.state, candidate.sets, candidate.request
    model, config, train = state.model, request.config, guesses.to_train()
    replay = candidate.replay(without=set(given[~sets.by_person(given)].keys.tolist()))
    guards = candidate.guards()
    job = AdaptJob(
        model=model,
        images=train.images,
        labels=train.labels,
        confidence=train.confidence,
        weights=guesses.weights[guesses.split.train],
        replay=replay.data,
        replay_weights=replay.weights(),
        gmm=state.known()[0],
        config=config,
    )
    own_guard = evidence.predict_guard(state, guards, request.domain)
    candidate.train(methods.ADAPT[request.method], job)

    embeddings = embed_all(model, guesses.data.images).cpu()
    after, found = logits_from(model, embeddings).argmax(1), evidence.on_guard(state, guards)
    reasons = []
    if config.gate.enabled:
        reasons = gate.judge_guard(found, config.gate.adapt_risk)
        reasons += gate.judge_changes(*guesses.support(after), config.gate)
    if not reasons:
        guesses.note(candidate, after)
        fresh, held = embeddings[guesses.split.train], guesses.held_back()
        predicted = Labelled(train.images, after[guesses.split.train])
        as_seen = partial(field.as_seen, labels=predicted.labels, weights=job.weights)
        consolidate(state, sets, request.domain, predicted, fresh, replay, held, as_seen)
    return Outcome(
        config,
        trained=len(train),
        held_out=len(given) - len(train),
        guard=candidate.accuracy(found),
        reasons=reasons,
        effect=guesses.effect(after, own_guard, found, request.domain),
    )
