"""A round on images that people have labelled, whether in folders, in a list or as answers."""

from dataclasses import replace

import torch
from torch import Tensor

from edgecdl import methods
from edgecdl.data.arrivals import NO_GROUP
from edgecdl.data.groups import find_groups
from edgecdl.data.holdouts import split_guard
from edgecdl.data.listing import new_classes
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.jobs import LearnJob
from edgecdl.model.head import Head
from edgecdl.model.inference import classify, embed_all, logits_from
from edgecdl.rounds import evidence, gate, relabelling
from edgecdl.rounds.candidate import ALL_HELD_OUT, Candidate, Outcome
from edgecdl.rounds.consolidation import consolidate
from edgecdl.rounds.guesses import Guesses
from edgecdl.rounds.sets import Sets
from edgecdl_runtime.errors import InputError


def learn(candidate: Candidate, given: Images) -> Outcome:
    state, sets, domain = candidate.state, candidate.sets, candidate.request.domain
    head, catalogue = state.model.head, sets.catalogue
    names = {item.key: str(catalogue.read(item).name) for item in sets.items(given)}
    edit = relabelling.implied_edit(catalogue, domain, names, head.classes)
    candidate.take_number(edit)
    if edit:
        relabelling.restate(catalogue, names)
    head.add_classes(added := new_classes(names.values(), head.classes))
    if len(head.classes) < 2:
        raise InputError("a model needs images of at least two classes; add another class")
    data = _with_waiting_labels(sets, given, domain)
    train = _extend_guard(candidate, data)
    _check_new_classes(head, train)
    outcome = _train(candidate, data, train) if len(train) else _verify(candidate)
    held_out = int((~given.among(train.images)).sum())
    if effect := outcome.effect:  # and the domain's other images that it did not train on
        held_out += effect.images + effect.foreign - (outcome.trained - len(train))
    return replace(outcome, held_out=held_out, new_classes=added, edit=edit)


def _train(candidate: Candidate, data: Labelled, labelled: Labelled) -> Outcome:
    """Answers are trained on together with the labels that they spread over their domain."""
    state, sets, request = candidate.state, candidate.sets, candidate.request
    guards = candidate.guards()
    own_guard = evidence.predict_guard(state, guards, request.domain)
    spreads = request.answers and request.method in methods.TAUGHT
    guesses, teacher = _spread(candidate) if spreads else (None, None)
    guessed = guesses.to_train() if guesses else labelled[:0]
    train = Labelled.join([labelled, guessed])
    foreign = guesses.foreign if guesses else guessed.images
    own = Images.join([data.images, guessed.images, foreign])
    replay = candidate.replay(without=set(own.keys.tolist()))
    job = LearnJob(
        model=state.model,
        domain=request.domain,
        data=train,
        replay=replay.data,
        replay_weights=replay.weights(),
        pretrained=candidate.pretrained,
        experts=state.experts,
        config=request.config,
        weights=_draw_weights(labelled, guessed) if len(guessed) else None,
    )
    candidate.train(methods.LEARN[request.method], job)
    found, config = evidence.on_guard(state, guards), request.config
    reasons = gate.judge_guard(found, config.gate.learn_risk) if config.gate.enabled else []
    effect = None
    if guesses:
        after = classify(state.model, guesses.data.images)
        effect = guesses.effect(after, own_guard, found, request.domain)
    if not reasons:
        sets.catalogue.update(labelled.images.keys.tolist(), role="replay", trained=True)
        if guesses:
            guesses.note(candidate, after)
        embeddings = embed_all(state.model, train.images)
        held = guesses.held_back() if guesses else None
        consolidate(state, sets, request.domain, train, embeddings, replay, held)
    accuracy = candidate.accuracy(found)
    return Outcome(
        config, len(train), guard=accuracy, reasons=reasons, teacher=teacher, effect=effect
    )


def _draw_weights(answers: Labelled, guessed: Labelled) -> Tensor:
    """Answers fill at least half of what is drawn, and the surer pseudo-labels the rest."""
    weights = guessed.confidence.square()
    each = max(float(weights.sum()) / len(answers), 1.0)
    return torch.cat([torch.full((len(answers),), each), weights])


def _spread(candidate: Candidate) -> tuple[Guesses | None, str | None]:
    """Label the domain's other images by its answers. Also return the teacher's name."""
    sets, model, domain = candidate.sets, candidate.state.model, candidate.request.domain
    own = (item for item in sets.catalogue if item.domain == domain)
    stream = sets.images(sorted(own, key=lambda item: item.key))
    stream = stream[~sets.by_person(stream)]
    stream = stream[~sets.reserved(stream)]
    if not len(stream := sets.distinct(stream)):
        return None, None
    embeddings, weights = embed_all(model, stream).cpu(), torch.ones(len(stream))
    teaching, before = candidate.teaching(), logits_from(model, embeddings).argmax(1)
    guessed = teaching.label(model, domain, stream, embeddings, weights)
    return Guesses.hold_back(candidate, stream, guessed, before, weights), teaching.teacher.name


def _verify(candidate: Candidate) -> Outcome:
    """With nothing to train on, a round can still add guard images, or correct their labels."""
    if candidate.sets.catalogue.items == candidate.sets.catalogue.stored:
        raise InputError(ALL_HELD_OUT)
    found = evidence.on_guard(candidate.state, candidate.guards())
    return Outcome(candidate.request.config, guard=candidate.accuracy(found))


def _with_waiting_labels(sets: Sets, given: Images, domain: str) -> Labelled:
    """Add the domain's labels that no accepted round has used, such as a refused round's."""
    catalogue = sets.catalogue
    waiting = [item for item in catalogue if item.domain == domain and item.role == "waiting"]
    keys = {*given.keys.tolist(), *(i.key for i in waiting if catalogue.read(i).by_person)}
    return sets.labelled(catalogue.items[key] for key in sorted(keys))


def _extend_guard(candidate: Candidate, data: Labelled) -> Labelled:
    """Move some of `data` to the domain's guard set; return what may be trained on.

    Answers to useful questions all train: they are few, and no fair sample.
    """
    sets, request = candidate.sets, candidate.request
    data = data[~sets.reserved(data)]
    asked = torch.tensor([bool(item.asked) for item in sets.items(data.images)], dtype=torch.bool)
    barred = asked if asked.all() else asked | sets.trained_on(data.images)
    guard = sets.guards().get(request.domain, data[:0])
    held = guard.labels.bincount(minlength=len(sets.head.classes))
    groups, config = sets.groups(data.images), request.config.memory
    unnamed = (groups == NO_GROUP) & ~barred & (held[data.labels] < config.guard_per_class)
    if config.guard_share:
        groups[unnamed] = _found_groups(candidate, data[unnamed])
    split = split_guard(data, groups, barred, held, config, unnamed)
    for index in (unnamed & ~split.train).nonzero()[:, 0].tolist():
        sets.catalogue.update([int(data.images.keys[index])], group=int(groups[index]))
    sets.catalogue.update(data.images[split.held].keys.tolist(), role="guard")
    return data[split.train]


def _found_groups(candidate: Candidate, data: Labelled) -> Tensor:
    """A group that is found among the embeddings takes the key of its first image for a name."""
    embeddings = embed_all(candidate.state.model, data.images).cpu()
    return data.images.keys[find_groups(embeddings, data.labels)]


def _check_new_classes(head: Head, train: Labelled) -> None:
    lacking = head.rowless() & (train.labels.bincount(minlength=len(head.classes)) == 0)
    if lacking.any():
        raise InputError(
            f"every image of the new class {head.classes[int(lacking.nonzero()[0])]!r} is held out "
            "with the guard set; supply more images of it"
        )
