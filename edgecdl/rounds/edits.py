"""Rename, merge and remove classes, in all that a version holds."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch

from edgecdl.methods.duct import class_centres
from edgecdl.methods.jobs import Expert
from edgecdl.rounds.catalogue import Catalogue
from edgecdl.rounds.history import Edit
from edgecdl.rounds.state import State
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.statistics.gmm import Gmm

_log = logging.getLogger(__name__)

_Targets = Sequence[int | None]  # each old class's place among the new ones


def apply(state: State, edit: Edit) -> None:
    head = state.model.head
    names = [edit.get(name, name) for name in head.classes]
    classes = list(dict.fromkeys(filter(None, names)))
    if len(classes) < 2:
        raise InputError("a model needs at least two classes, and this would leave fewer")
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


def shown_by(catalogue: Catalogue, keys: Collection[int], domain: str, known: list[str]) -> Edit:
    """Return the edit that a user made by relabelling, as by moving one folder into another.

    A class is gone when the domain has no image of it left, and most of its labelled images
    anywhere have been given another. It is merged into the class that they all went to. If they
    went to several, it is removed, once no image at all has its label.
    """
    left: dict[str | None, Counter[str]] = defaultdict(Counter)  # by class, then by domain
    moved: dict[str | None, Counter[str]] = defaultdict(Counter)  # by old class, then by new
    for item in catalogue:
        if (reading := catalogue.read(item)).by_person and reading.name:
            left[reading.name][item.domain] += 1
            if reading.former != reading.name:
                moved[reading.former][reading.name] += 1
    corrected = {catalogue.read(catalogue.items[key]).former for key in keys}
    edit: Edit = {}
    for name in known:
        if name not in corrected or not moved[name] or left[name][domain]:
            continue
        if len(moved[name]) == 1 and moved[name].total() >= left[name].total():
            (edit[name],) = moved[name]
        elif not left[name]:
            edit[name] = None
        else:
            _log.warning(
                "%s has no image of %s any more, but other domains have, so the class stays; "
                "`edgecdl classes merge` or `remove` acts on them all",
                domain,
                name,
            )
    return edit


def _regrouped(gmm: Gmm, targets: _Targets, classes: int, model: str) -> Gmm:
    """Pool the Gaussians of merged classes, by their counts and their first two moments."""
    known = targets[: len(gmm.counts)]  # a round's new classes have no Gaussian yet
    members = np.array([[target == new for target in known] for new in range(classes)])
    counts = members @ gmm.counts
    shares = members * gmm.counts / np.maximum(counts, 1)[:, None]
    means = shares @ gmm.means
    variances = (shares @ (gmm.variances + gmm.means**2) - means**2).clip(0)
    return Gmm(model=model, counts=counts, means=means, variances=variances)


def _expert(expert: Expert, targets: _Targets) -> Expert:
    moved = torch.tensor([-1 if target is None else target for target in targets])[expert.labels]
    labels, places = moved[moved >= 0].unique(return_inverse=True)
    return replace(expert, labels=labels, centres=class_centres(expert.centres[moved >= 0], places))
