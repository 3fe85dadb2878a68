"""A stream with its pseudo-labels, on its way through a round of either kind."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from edgecdl.data.holdouts import Split, split_stream
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.pseudo_labels import PseudoLabels
from edgecdl.model.intervals import gain
from edgecdl.rounds.candidate import Candidate
from edgecdl.rounds.gate import GuardEvidence, Names
from edgecdl.rounds.history import Effect


@dataclass(frozen=True)
class Guesses:
    data: Labelled  # without the foreign images
    before: Tensor  # the current version's predictions
    weights: Tensor  # how much of the field's stream each image stands for
    split: Split
    foreign: Images

    @classmethod
    def hold_back(
        cls,
        candidate: Candidate,
        stream: Images,
        guessed: PseudoLabels,
        before: Tensor,
        weights: Tensor,
    ) -> "Guesses":
        """Choose the domain's held-back images, in place of those of its last stream."""
        sets, request, kept = candidate.sets, candidate.request, ~guessed.foreign
        data = Labelled(stream, guessed.labels, guessed.confidence)[kept]
        barred = sets.trained_on(data.images) | sets.by_person(data.images)
        predicted = Labelled(data.images, before[kept])
        split = split_stream(predicted, sets.groups(data.images), barred, request.config.memory)
        own = (item for item in sets.catalogue if item.domain == request.domain)
        sets.catalogue.update((i.key for i in own if i.role == "held back"), role="waiting")
        sets.catalogue.update(data.images[split.held & ~barred].keys.tolist(), role="held back")
        return cls(data, before[kept], weights[kept], split, stream[~kept])

    def to_train(self) -> Labelled:
        return self.data[self.split.train]

    def held_back(self) -> Labelled:
        return self.data[self.split.held]

    def support(self, after: Tensor) -> tuple[int, int]:
        """Count the predictions that have changed to their pseudo-labels, and away from them."""
        was, now = self.before == self.data.labels, after == self.data.labels
        return int((now & ~was).sum()), int((was & ~now).sum())

    def note(self, candidate: Candidate, after: Tensor) -> None:
        """Let later rounds replay what was trained on, as the new version labels it."""
        sets, keys = candidate.sets, self.to_train().images.keys.tolist()
        names = [sets.head.classes[label] for label in after[self.split.train].tolist()]
        sets.catalogue.update(keys, trained=True)
        sets.catalogue.guess(zip(keys, names, strict=True), candidate.request.domain)
        unanswered = self.foreign[~sets.by_person(self.foreign)]
        sets.catalogue.update(unanswered.keys.tolist(), role="waiting")

    def effect(
        self, after: Tensor, on_guard: Names, found: Sequence[GuardEvidence], domain: str
    ) -> Effect:
        """`on_guard` is what the current version calls the domain's guard images."""
        changed = self.weights[after != self.before].sum() / self.weights.sum().clamp(min=1e-9)
        own = next((guard for guard in found if guard.domain == domain), None)
        truth, now = (own.truth, own.now) if own else (on_guard, on_guard)
        differ = now != on_guard
        wins, losses = (int(np.sum(differ & (names == truth))) for names in (now, on_guard))
        return Effect(
            images=len(after),
            foreign=len(self.foreign),
            changed=float(changed),
            gain=gain(float(changed), wins, losses, int(differ.sum())),
        )
