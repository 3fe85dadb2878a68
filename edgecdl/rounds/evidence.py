"""Measure what the gate decides from."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from edgecdl.config import Gate
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.duct import class_centres
from edgecdl.methods.pseudo_labels import evenness, short_margin
from edgecdl.model.inference import classify, embed_all, logits_of
from edgecdl.model.student import Model
from edgecdl.rounds.gate import GuardEvidence, StreamEvidence
from edgecdl.rounds.state import State

_MOST_ASKED = 200  # most changed predictions that the teacher is asked about, on a narrow stream


@dataclass(frozen=True)
class Before:
    """How the current version sees a stream."""

    labels: Tensor
    sure: Tensor  # which it separates more clearly than it does half of the labelled images
    weights: Tensor  # how much of the field's stream each image stands for; 1 on average

    @classmethod
    def of(cls, state: State, stream: Images, mix: Tensor | None) -> "Before":
        """A buffer evens the classes out, so `mix` (C,) says how often the field had each."""
        logits = logits_of(state.model, stream)
        usual = _margins(logits_of(state.model, state.labelled().images))
        sure = _margins(logits) > (usual.median() if len(usual) else np.inf)
        labels, weights = logits.argmax(1), torch.ones(len(stream))
        if mix is not None:
            weights = (mix[labels].float() + 1) / labels.bincount()[labels]
        return cls(labels, sure, weights / weights.mean())


def note_best(state: State, gated: bool) -> None:
    """Before training, keep for each domain the better of its best and the current predictions.

    A round that is not `gated` may lose what it likes, so later ones are measured from its result.
    """
    if not gated:
        for name, domain in state.domains.items():
            state.domains[name] = replace(domain, best=domain.best[:0])
        return
    if not state.model.head.blocks:
        return
    for name, domain in state.domains.items():
        now = classify(state.model, domain.guard.images)
        best = torch.cat([domain.best, now[len(domain.best) :]])  # the guard set may have grown
        hits = [int((labels == domain.guard.labels).sum()) for labels in (now, best)]
        state.domains[name] = replace(domain, best=best if hits[1] > hits[0] else now)


def on_guard(state: State) -> list[GuardEvidence]:
    found = []
    for name, domain in state.domains.items():
        if len(guard := domain.guard):
            now = classify(state.model, guard.images)
            labels = torch.stack([guard.labels, domain.best if len(domain.best) else now, now])
            found.append(GuardEvidence(name, *np.array(state.model.head.classes)[labels.numpy()]))
    return found


def on_stream(
    state: State, name: str, stream: Labelled, before: Before, teacher: Model, config: Gate
) -> StreamEvidence:
    """The stream's labels are the candidate's predictions."""
    after, classes = stream.labels, len(state.model.head.classes)
    held, changed = stream.images.among(state.domains[name].held_back), after != before.labels
    spread = evenness(after, classes, before.weights) - short_margin(len(stream))
    asked = changed.nonzero()[: _MOST_ASKED if spread < config.min_breadth else 0, 0]
    votes = _nearest_class(teacher, state.labelled(), stream.images[asked])
    return StreamEvidence(
        guarded=int(torch.isin(state.domains[name].guard.labels, after).sum()),
        evenness=spread,
        held_back=int(held.sum()),
        held_back_evenness=(evenness(before.labels[held], classes), evenness(after[held], classes)),
        overturned=float(((changed & before.sure) * before.weights).double().mean()),
        teacher=(int((votes == after[asked]).sum()), int((votes == before.labels[asked]).sum())),
    )


def _margins(logits: Tensor) -> Tensor:
    best, second = logits.topk(2).values.unbind(1)
    return best - second


def _nearest_class(teacher: Model, labelled: Labelled, images: Images) -> Tensor:
    """Return the class whose centre is nearest to each image; −1 if nothing has a label."""
    if not len(labelled) or not len(images):
        return torch.full((len(images),), -1)
    labels, targets = labelled.labels.unique(return_inverse=True)
    centres = normalize(class_centres(embed_all(teacher, labelled.images).cpu(), targets))
    nearest: Tensor = labels[(embed_all(teacher, images).cpu() @ centres.T).argmax(1)]
    return nearest
