"""Measure what the gate decides from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.duct import class_centres
from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.pseudo_labels import evenness, short_margin
from edgecdl.model.inference import classify, embed_all, logits_of
from edgecdl.model.student import Model
from edgecdl.rounds.gate import GuardEvidence, StreamEvidence
from edgecdl.rounds.state import Best, State

_MOST_ASKED = 200  # most changed predictions that the teacher is asked about, on a narrow stream


@dataclass(frozen=True)
class Before:
    """How the current version sees a stream."""

    labels: Tensor
    sure: Tensor  # which it separates more clearly than it does half of the labelled images
    weights: Tensor  # how much of the field's stream each image stands for; 1 on average

    @classmethod
    def of(cls, model: Model, stream: Images, labelled: Images, mix: Tensor | None) -> "Before":
        """A buffer evens the classes out, so `mix` (C,) says how often the field had each."""
        logits = logits_of(model, stream)
        usual = _margins(logits_of(model, labelled))
        sure = _margins(logits) > (usual.median() if len(usual) else np.inf)
        labels, weights = logits.argmax(1), torch.ones(len(stream))
        if mix is not None:
            weights = (mix[labels].float() + 1) / labels.bincount()[labels]
        return cls(labels, sure, weights / weights.mean())


def note_best(state: State, guards: Mapping[str, Labelled], gated: bool) -> None:
    """Before training, keep for each domain the better of its best and the current predictions.

    A round that is not `gated` may lose what it likes, so later ones are measured from its result.
    """
    earlier, state.domains = state.domains, {name: {} for name in state.domains}
    if not gated or not state.model.head.blocks:
        return
    for name, guard in guards.items():
        now = classify(state.model, guard.images)
        best = _best(earlier.get(name, {}), guard, now)
        better = best if (best == guard.labels).sum() > (now == guard.labels).sum() else now
        state.domains[name] = dict(zip(guard.images.keys.tolist(), better.tolist(), strict=True))


def on_guard(state: State, guards: Mapping[str, Labelled]) -> list[GuardEvidence]:
    found = []
    for name, guard in guards.items():
        now = classify(state.model, guard.images)
        labels = torch.stack([guard.labels, _best(state.domains.get(name, {}), guard, now), now])
        found.append(GuardEvidence(name, *np.array(state.model.head.classes)[labels.numpy()]))
    return found


def _best(best: Best, guard: Labelled, now: Tensor) -> Tensor:
    """A guard image that is newer than the record counts with its present prediction."""
    pairs = zip(guard.images.keys.tolist(), now.tolist(), strict=True)
    return now.new_tensor([best.get(key, label) for key, label in pairs])


def on_stream(
    job: AdaptJob,
    stream: Labelled,
    held: Tensor,
    before: Before,
    guard: Labelled,
    labelled: Labelled,
) -> StreamEvidence:
    """The stream's labels are the candidate's predictions, and `guard` is its own domain's."""
    after, classes = stream.labels, len(job.model.head.classes)
    changed = after != before.labels
    spread = evenness(after, classes, before.weights) - short_margin(len(stream))
    asked = changed.nonzero()[:_MOST_ASKED, 0]
    if spread >= job.config.gate.min_breadth:  # only a narrow stream needs the teacher's word
        asked = asked[:0]
    votes = _nearest_class(job.teacher, labelled, stream.images[asked])
    return StreamEvidence(
        guarded=int(torch.isin(guard.labels, after).sum()),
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
