"""Measure what the gate decides from."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from edgecdl.data.sets import Labelled
from edgecdl.model.inference import classify
from edgecdl.rounds.gate import GuardEvidence, Names
from edgecdl.rounds.state import Best, State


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


def predict_guard(state: State, guards: Mapping[str, Labelled], domain: str) -> Names:
    """Return what the model calls the guard images of `domain`, if it has any."""
    can_predict = domain in guards and state.model.head.blocks
    labels = classify(state.model, guards[domain].images).tolist() if can_predict else []
    return np.array([state.model.head.classes[label] for label in labels], np.str_)
