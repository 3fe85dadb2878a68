"""The default unlabelled round: LDAuCID's Eq. 4, made class-conditional by pseudo-labels.

LDAuCID pulls a stream towards the whole GMM, so it assumes equal classes and may match the wrong
ones. With Ŷ_t the pseudo-labels, and Z_p^c draws from class c's Gaussian, this minimises

    CE(h(Z_p), Y_p) + Σ_(X, Y) [CE(h(φ(X)), Y) + λ Σ_c D(φ(X^c), Z_p^c)]

where (X, Y) is the stream (X_t, Ŷ_t), and then the replay set (X_b, Y_b).
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from edgecdl.data.sets import Labelled
from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.ldaucid import random_directions, sliced_wasserstein
from edgecdl.methods.training import (
    ClassLoss,
    Trainer,
    steps_for,
    weighted_batches,
)
from edgecdl_runtime.statistics.gmm import Gmm


def adapt(job: AdaptJob) -> None:
    model, config, paper = job.model, job.config.adapt, job.config.ldaucid
    trainer, size = Trainer(model, job.config.training), max(2, config.batch_size // 2)
    stream = Labelled(job.images, job.labels, job.confidence)
    # Draw sure labels more often, and go half way from the samples' class mix to the field's.
    order = weighted_batches(job.confidence.square() * job.weights.sqrt(), size)
    replay_order = weighted_batches(job.replay_weights, size)
    cross_entropy = ClassLoss(model.head, job.labels, job.replay.labels)
    gaussians = Gaussians(job.gmm, model.device)
    sets = (Labelled.join([stream[own], job.replay[next(replay_order)]]) for own in order)
    feed = trainer.feed(sets, job.config.ldaucid_plus.styles)

    def loss_at(_: int) -> Tensor:
        drawn = gaussians.draw_labels(size)
        loss = cross_entropy(gaussians.draw(drawn), drawn, torch.ones(size, device=model.device))
        for part in next(feed).split(size):
            loss = loss + cross_entropy(part.embeddings, part.labels, part.confidence)
            distance = gaussians.distance(part.embeddings, part.labels, paper.projections)
            loss = loss + paper.alignment * distance
        return loss

    rate = job.config.ldaucid_plus.rate_boost * config.rate
    groups = [trainer.backbone_group(rate), ([model.head.rows], config.head_rate)]
    trainer.minimise("adapting", loss_at, groups, steps_for(config, len(stream), size))


class Gaussians:
    def __init__(self, gmm: Gmm, device: torch.device) -> None:
        self._classes = torch.tensor(gmm.counts).nonzero()[:, 0].to(device)
        self._means = torch.tensor(gmm.means).float().to(device)
        self._deviations = torch.tensor(gmm.smoothed_variances()).to(self._means).sqrt()

    def draw_labels(self, count: int) -> Tensor:
        classes = self._classes
        return classes[torch.randint(len(classes), (count,), device=classes.device)]

    def draw(self, labels: Tensor) -> Tensor:
        """Return a unit embedding for each label."""
        means = self._means[labels]
        return normalize(means + self._deviations[labels] * torch.randn_like(means))

    def distance(self, embeddings: Tensor, labels: Tensor, projections: int) -> Tensor:
        """Return D within each class, weighted by its share, between embeddings and draws."""
        directions = random_directions(embeddings, projections)
        return sliced_wasserstein(embeddings, self.draw(labels), directions, labels)
