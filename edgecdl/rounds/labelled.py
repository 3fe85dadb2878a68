"""A round on images that people have labelled, whether in folders, in a list or as answers."""

from dataclasses import replace

import torch

from edgecdl import methods
from edgecdl.config import Config
from edgecdl.data.holdouts import split_guard
from edgecdl.data.listing import new_classes
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods import ranks
from edgecdl.methods.jobs import LearnJob
from edgecdl.methods.training import steps_per_epoch
from edgecdl.model.head import Head
from edgecdl.model.inference import embed_all
from edgecdl.rounds import evidence, gate, relabelling
from edgecdl.rounds.candidate import ALL_HELD_OUT, Candidate, Outcome
from edgecdl.rounds.consolidation import consolidate
from edgecdl.rounds.sets import Sets
from edgecdl_runtime.errors import InputError

_FEWEST_STEPS = 60  # on answers, which are too few for their epochs to make a round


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
    return replace(outcome, held_out=held_out, new_classes=added, edit=edit)


def _train(candidate: Candidate, data: Labelled, train: Labelled) -> Outcome:
    state, sets, request = candidate.state, candidate.sets, candidate.request
    config = _long_enough(candidate, train)
    replay = candidate.replay(without=set(data.images.keys.tolist()))
    guards = candidate.guards()
    job = LearnJob(
        model=state.model,
        domain=request.domain,
        data=train,
        replay=replay.data,
        replay_weights=replay.weights(),
        pretrained=candidate.pretrained,
        experts=state.experts,
        config=config,
    )
    ranks.run(methods.LEARN[request.method], job, request.seed)
    found = evidence.on_guard(state, guards)
    reasons = gate.judge_guard(found, config.gate.learn_risk) if config.gate.enabled else []
    if not reasons:
        sets.catalogue.update(train.images.keys.tolist(), role="replay", trained=True)
        embeddings = embed_all(state.model, train.images)
        consolidate(state, sets, request.domain, train, embeddings, replay)
    return Outcome(config, len(train), guard_accuracy=candidate.accuracy(found), reasons=reasons)


def _verify(candidate: Candidate) -> Outcome:
    """With nothing to train on, a round can still add guard images, or correct their labels."""
    if candidate.sets.catalogue.items == candidate.sets.catalogue.stored:
        raise InputError(ALL_HELD_OUT)
    found = evidence.on_guard(candidate.state, candidate.guards())
    return Outcome(candidate.request.config, guard_accuracy=candidate.accuracy(found))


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
    split = split_guard(data, sets.groups(data.images), barred, held, request.config.memory)
    sets.catalogue.update(data.images[split.held].keys.tolist(), role="guard")
    return data[split.train]


def _check_new_classes(head: Head, train: Labelled) -> None:
    lacking = head.rowless() & (train.labels.bincount(minlength=len(head.classes)) == 0)
    if lacking.any():
        raise InputError(
            f"every image of the new class {head.classes[int(lacking.nonzero()[0])]!r} is held out "
            "with the guard set; supply more images of it"
        )


def _long_enough(candidate: Candidate, train: Labelled) -> Config:
    request, learn = candidate.request, candidate.request.config.learn
    if request.epochs or not any(item.asked for item in candidate.sets.items(train.images)):
        return request.config
    enough = -(-_FEWEST_STEPS // steps_per_epoch(len(train), learn.batch_size))
    return request.config.override(learn={"epochs": max(learn.epochs, enough)})
