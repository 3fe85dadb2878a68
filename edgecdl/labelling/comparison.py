"""Whether a domain's last round helped, from labels of images whose prediction it changed."""

from collections.abc import Mapping

import torch
from torch import Tensor

from edgecdl.data.sets import Images
from edgecdl.model.inference import classify
from edgecdl.model.intervals import gain
from edgecdl.model.student import Model
from edgecdl.project import Project
from edgecdl.rounds.history import Check
from edgecdl.rounds.naming import Label, Naming
from edgecdl.store import states
from edgecdl.store.library import Comparison, Questions


class Changes:
    """Where the current `model` differs from the version before a domain's last round."""

    def __init__(self, project: Project, earlier: int, model: Model, images: Images) -> None:
        old, naming = states.load(project.versions, earlier).model, project.naming()
        then = [naming.name(Label(name, earlier, True)) or "" for name in old.head.classes]
        pairs = zip(classify(old.to(model.device), images), classify(model, images), strict=True)
        named = ((then[before], model.head.classes[after]) for before, after in pairs)
        by_key = zip(images.keys.tolist(), named, strict=True)
        self._changed = {key: pair for key, pair in by_key if pair[0] != pair[1]}
        self._earlier, self._share = earlier, len(self._changed) / max(len(images), 1)

    def among(self, images: Images) -> Tensor:
        return torch.tensor(
            [key in self._changed for key in images.keys.tolist()], dtype=torch.bool
        )

    def record(self, sample: Images) -> Comparison:
        """The `sample` must have been drawn at random."""
        asked = {key: self._changed[key] for key in sample[self.among(sample)].keys.tolist()}
        return Comparison(earlier=self._earlier, changed=self._share, predictions=asked)


def version_before(project: Project, domain: str) -> int | None:
    """Return the parent of the last round that trained on `domain`, if it still has its weights."""
    for version in map(project.versions.record, reversed(project.naming().lineage)):
        if version.round.domain == domain and version.round.images:
            parent = version.parent
            return None if parent is None or project.versions.is_pruned(parent) else parent
    return None


def check(questions: Questions, answers: Mapping[int, str], naming: Naming) -> Check | None:
    """Score an export's comparison by its `answers`, which name the present classes."""
    if (compared := questions.comparison) is None:
        return None
    hits = [
        [naming.name(Label(name, questions.version, True)) == answers[key] for name in pair]
        for key, pair in compared.predictions.items()
        if key in answers
    ]
    if not hits:
        return None
    wins = sum(after and not before for before, after in hits)
    losses = sum(before and not after for before, after in hits)
    found = gain(compared.changed, wins, losses, len(hits))
    return Check(version=questions.version, earlier=compared.earlier, gain=found)
