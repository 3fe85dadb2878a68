"""What the teacher makes of a stream, from its embeddings of that and of people's labels."""

from dataclasses import dataclass
from functools import cached_property

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import normalize

from edgecdl.methods.duct import class_centres
from edgecdl.model.names import NAME_SCALE

_PROBE_FREEDOM = 100.0  # the inverse of the penalty on its weights
_FLOOR = -6.0  # of a log-probability, so that no one opinion can veto a class
_NAMES_POWER = 4  # names count only as they come near to being always right


@dataclass(frozen=True)
class Knowledge:
    """The teacher's unit embeddings of all that it judges by."""

    examples: Tensor  # (M, D) of images that people labelled
    labels: Tensor  # (M,)
    names: Tensor | None  # (C, D) of the class names
    meaningless: Tensor | None  # (K, D) of random patterns
    votes: bool = True  # a stand-in knows no more than the student, so it has no vote

    @property
    def can_judge(self) -> bool:
        return len(self.labels.unique()) > 1

    @cached_property
    def names_weight(self) -> float:
        """Names that always find the examples' classes weigh as much as both other opinions."""
        if self.names is None or not self.can_judge:
            return 0.0
        right = (self.examples @ self.names.T).argmax(1) == self.labels
        recalls = class_centres(right.float()[:, None], self.labels.unique(return_inverse=True)[1])
        chance = 1 / len(self.names)
        return 2 * max(0.0, (float(recalls.mean()) - chance) / (1 - chance)) ** _NAMES_POWER

    def vote(self, logits: Tensor, stream: Tensor) -> Tensor:
        """Average the log-probabilities (N, C) of the student, of a probe and of the names."""
        opinions = [(logits.log_softmax(1), 1.0)]
        if self.can_judge and self.votes:
            opinions.append((self._probed(stream, opinions[0][0]), 1.0))
        if self.names is not None:
            by_name = NAME_SCALE * stream @ self.names.T
            opinions.append((by_name.log_softmax(1), self.names_weight))
        total = torch.stack([weight * part.clamp(min=_FLOOR) for part, weight in opinions]).sum(0)
        return (total / sum(weight for _, weight in opinions)).log_softmax(1)

    def familiarity(self, stream: Tensor, answered: Tensor) -> Tensor:
        """Return how much each image is like a class: 0 as a random pattern, 1 as an example.

        It is also compared with each `answered` image (A, D) of its own domain.
        """
        if (meaningless := self.meaningless) is None or not self.can_judge:
            return torch.ones(len(stream))

        def likeness(targets: Tensor, alike: Tensor) -> Tensor:
            found, none, full = ((of @ targets.T).amax(1) for of in (stream, meaningless, alike))
            low, high = float(none.median()), float(full.median())
            return (found - low) / (high - low) if high > low else torch.ones(len(stream))

        found = likeness(normalize(self._centres()), self.examples)
        if self.names is not None:
            weight = self.names_weight
            found = (found + weight * likeness(self.names, self.examples)) / (1 + weight)
        return found.maximum(likeness(answered, answered)) if len(answered) else found

    def fit(self, stream: Tensor, labels: Tensor) -> float:
        """Return how far these labels set the classes apart in the ways that the examples do.

        Each class's offset from the overall mean in the stream is projected on its offset among
        the examples, as a share of that, capped at 1. A split along lighting scores near 0.
        """
        classes = self.labels.unique()
        kept = torch.isin(labels, classes)
        if not self.can_judge or not kept.any():
            return 0.0
        present, targets = labels[kept].unique(return_inverse=True)
        mix = targets.bincount() / len(targets)
        own = class_centres(stream[kept], targets)
        known = self._centres()[torch.searchsorted(classes, present)]
        own, known = own - mix @ own, known - mix @ known
        shares = (own * known).sum(1) / known.square().sum(1).clamp(min=1e-9)
        return float(mix @ shares.clamp(max=1))

    def _centres(self) -> Tensor:
        return class_centres(self.examples, self.labels.unique(return_inverse=True)[1])

    @cached_property
    def _probe(self) -> LogisticRegression:
        probe = LogisticRegression(C=_PROBE_FREEDOM, class_weight="balanced", max_iter=1000)
        return probe.fit((self.examples - self.examples.mean(0)).numpy(), self.labels.numpy())

    def _probed(self, stream: Tensor, otherwise: Tensor) -> Tensor:
        """A class with no example keeps the log-probability that it has `otherwise`."""
        found = self._probe.predict_proba((stream - self.examples.mean(0)).numpy())
        classes = self.labels.unique()
        together = otherwise[:, classes].logsumexp(1, keepdim=True)
        return otherwise.index_copy(1, classes, torch.tensor(found).to(otherwise).log() + together)
