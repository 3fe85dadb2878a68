"""Label a stream from the student's and the teacher's opinions, and from any answers.

1. Images that the teacher finds like none of the classes are foreign, and are set aside.
2. The opinions vote. A model favours some classes on a new domain, so the vote is evened a little.
3. Similar images mostly share a class, so the vote is smoothed over each image's neighbours.
4. Where an answer differs from the label, images like that one are corrected too.

A skewed stream and a biased vote look alike. So the stream is also labelled as if its classes were
even. If that fits the labelled images better, the labels that it changes are contested.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from edgecdl.config import LdaucidPlus
from edgecdl.methods.neighbours import Graph
from edgecdl.methods.opinions import Knowledge

UNANSWERED = -1
_FOREIGN_BELOW = 0.15  # familiarity
_SHARPNESS = 3  # smoothing flattens probabilities; this power makes them honest again
_ANSWER_NOISE = 0.1  # the variance of a correction that holds for its own image alone
_ITERATIONS = 30


@dataclass(frozen=True)
class Stream:
    logits: Tensor  # (N, C) the student's
    by_student: Tensor  # (N, D) unit embeddings
    by_teacher: Tensor
    answers: Tensor  # (N,) a person's label, or UNANSWERED
    weights: Tensor  # (N,) how much of the field's stream each image stands for

    def __getitem__(self, selection: Tensor) -> "Stream":
        return Stream(*(part[selection] for part in vars(self).values()))

    def features(self) -> Tensor:
        """Return both models' embeddings as one, less what the whole stream has in common."""
        parts = [normalize(part - part.mean(0)) for part in (self.by_student, self.by_teacher)]
        return normalize(torch.cat(parts, 1))


@dataclass(frozen=True)
class PseudoLabels:
    labels: Tensor  # (N,) a foreign image has the student's
    confidence: Tensor  # (N,) that the label is right; 0 for a foreign image
    foreign: Tensor  # (N,)
    contested: float = 0.0  # the share of the other images

    @classmethod
    def unaided(cls, logits: Tensor) -> "PseudoLabels":
        """Return the student's own predictions."""
        confidence, labels = logits.softmax(1).max(1)
        return cls(labels, confidence, torch.zeros_like(labels, dtype=torch.bool))

    @property
    def doubt(self) -> float:
        """Return the share of the labels that are contested, or that are expected to be wrong."""
        known = self.confidence[~self.foreign]
        return max(self.contested, 1 - float(known.mean())) if len(known) else 1.0

    def __getitem__(self, selection: Tensor | slice) -> "PseudoLabels":
        parts = (self.labels, self.confidence, self.foreign)
        labels, confidence, foreign = (part[selection] for part in parts)
        return PseudoLabels(labels, confidence, foreign, self.contested)


def pseudo_labels(whole: Stream, knowledge: Knowledge, config: LdaucidPlus) -> PseudoLabels:
    foreign = _foreign(whole, knowledge, config)
    labels, confidence = whole.logits.argmax(1), torch.zeros(len(foreign))
    if foreign.all():
        return PseudoLabels(labels, confidence, foreign)
    stream = whole[~foreign]
    vote, features = knowledge.vote(stream.logits, stream.by_teacher), stream.features()
    graph = Graph(features, config.neighbours)
    usual, even = (
        correct(graph.smooth(balance(vote, stream.weights, strength)), features, stream.answers)
        for strength in (config.balance, 1)
    )
    confidence[~foreign], labels[~foreign] = normalize(usual**_SHARPNESS, p=1).max(1)
    usual_fit, even_fit = (knowledge.fit(stream.by_teacher, of.argmax(1)) for of in (usual, even))
    differing = stream.weights[usual.argmax(1) != even.argmax(1)].sum() / stream.weights.sum()
    return PseudoLabels(labels, confidence, foreign, float(differing) * (even_fit > usual_fit))


def balance(vote: Tensor, weights: Tensor, strength: float) -> Tensor:
    """Sinkhorn's scaling with a relaxed class marginal: 0 leaves the mix, 1 makes it uniform."""
    shifts, shares = torch.zeros(vote.shape[1]), normalize(weights, p=1, dim=0)
    for _ in range(_ITERATIONS):
        mix = shares @ (vote + shifts).softmax(1)
        shifts = strength * (shifts - (len(shifts) * mix).log())
    return (vote + shifts).softmax(1)


def correct(probabilities: Tensor, features: Tensor, answers: Tensor) -> Tensor:
    """Add a Gaussian process's estimate of the errors, with the kernel exp(cosine − 1)."""
    answered = answers != UNANSWERED
    truth = one_hot(answers[answered], probabilities.shape[1]).float()
    kernel = (features @ features[answered].T - 1).exp()
    among = kernel[answered] + _ANSWER_NOISE * torch.eye(len(truth))
    errors = kernel @ torch.linalg.solve(among, truth - probabilities[answered])
    corrected = normalize((probabilities + errors).clamp(min=0), p=1)
    corrected[answered] = truth
    return corrected


def _foreign(stream: Stream, knowledge: Knowledge, config: LdaucidPlus) -> Tensor:
    answered = stream.answers != UNANSWERED
    familiarity = knowledge.familiarity(stream.by_teacher, stream.by_teacher[answered])
    smoothed = Graph(stream.features(), config.neighbours).smooth(familiarity[:, None])[:, 0]
    return (smoothed < _FOREIGN_BELOW) & ~answered
