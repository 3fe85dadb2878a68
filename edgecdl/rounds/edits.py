"""Rename, merge and remove classes, in all that a version holds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from edgecdl.methods.duct import class_centres
from edgecdl.methods.jobs import Expert
from edgecdl.rounds.history import Edit
from edgecdl.rounds.state import State
from edgecdl_runtime.statistics.gmm import Gmm

_Targets = Sequence[int | None]  # each old class's place among the new ones


def apply(state: State, edit: Edit) -> None:
    head = state.model.head
    names = [edit.get(name, name) for name in head.classes]
    classes = list(dict.fromkeys(filter(None, names)))
    targets = [None if name is None else classes.index(name) for name in names]
    if len(classes) == len(names):
        head.classes = classes
        return
    head.regroup(classes, targets)
    state.gmm = _regrouped(state.known()[0], targets, len(classes), state.model.digest())
    state.experts = {name: _expert(expert, targets) for name, expert in state.experts.items()}
    state.domains = {
        name: {key: new for key, old in best.items() if (new := targets[old]) is not None}
        for name, best in state.domains.items()
    }


def _regrouped(gmm: Gmm, targets: _Targets, classes: int, model: str) -> Gmm:
    """Pool the Gaussians of merged classes, by their counts and their first two moments."""
    members = np.array([[target == new for target in targets] for new in range(classes)])
    counts = members @ gmm.counts
    shares = members * gmm.counts / np.maximum(counts, 1)[:, None]
    means = shares @ gmm.means
    variances = (shares @ (gmm.variances + gmm.means**2) - means**2).clip(0)
    return Gmm(model=model, counts=counts, means=means, variances=variances)


def _expert(expert: Expert, targets: _Targets) -> Expert:
    moved = torch.tensor([-1 if target is None else target for target in targets])[expert.labels]
    labels, places = moved[moved >= 0].unique(return_inverse=True)
    return replace(expert, labels=labels, centres=class_centres(expert.centres[moved >= 0], places))
