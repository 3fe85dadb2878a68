"""SHOT (Liang, Hu and Feng, ICML 2020): adapt the backbone under a frozen head.

The loss is the mean entropy, less the entropy of the mean prediction, plus β times the
cross-entropy against pseudo-labels. Those come from class centroids, found again in each epoch.

`shot+` adds what the default method has and SHOT lacks: its strong views, its batches that are
half replayed, and its cross-entropy on that half. A short round has a lower rate.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot

from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.training import (
    ClassLoss,
    Trainer,
    batches,
    steps_per_epoch,
    weighted_batches,
)
from tools.baselines.tent import entropy

_BETA = 0.3
_SETTLING_STEPS = 100


def adapt(job: AdaptJob) -> None:
    trainer = Trainer(job.model, job.config.training)

    def forward(batch: Tensor) -> tuple[Tensor, float]:
        return job.model.head(trainer.embed(trainer.view(job.images[batch]))), 0.0

    _train(job, trainer, job.config.adapt.batch_size, job.config.adapt.rate, forward)


def adapt_with_replay(job: AdaptJob) -> None:
    trainer, styles = Trainer(job.model, job.config.training), job.config.ldaucid_plus
    size = max(2, job.config.adapt.batch_size // 2)
    replay_loss = ClassLoss(job.model.head, job.replay.labels)
    replay_order = weighted_batches(job.replay_weights, size)

    def forward(batch: Tensor) -> tuple[Tensor, Tensor | float]:
        views = trainer.view(job.images[batch], styles.styles)
        if not len(replay := job.replay[next(replay_order)]):
            return job.model.head(trainer.embed(views, sparsely=True)), 0.0
        views = torch.cat([views, trainer.view(replay.images, styles.styles)])
        own, replayed = trainer.embed(views, sparsely=True).tensor_split([len(batch)])
        return job.model.head(own), replay_loss(replayed, replay.labels, replay.confidence)

    steps = job.config.adapt.epochs * steps_per_epoch(len(job.images), size)
    _train(
        job, trainer, size, job.config.adapt.rate * min(1, steps / _SETTLING_STEPS) ** 0.5, forward
    )


def _train(
    job: AdaptJob,
    trainer: Trainer,
    size: int,
    rate: float,
    forward: Callable[[Tensor], tuple[Tensor, Tensor | float]],
) -> None:
    """`forward` gives a batch's logits, and any loss that is to be added to SHOT's."""
    model, config = job.model, job.config.adapt
    order, epoch = batches(len(job.images), size), steps_per_epoch(len(job.images), size)
    labels = torch.empty(len(job.images), dtype=torch.long, device=model.device)

    def loss_at(step: int) -> Tensor:
        if step % epoch == 0:
            embeddings = trainer.embed_all(job.images)
            labels.copy_(nearest_centroid(embeddings, model.head(embeddings).detach().softmax(1)))
        logits, added = forward(batch := next(order))
        diversity = torch.special.entr(logits.softmax(1).mean(0) + 1e-6).sum()
        return entropy(logits) - diversity + _BETA * cross_entropy(logits, labels[batch]) + added

    trainer.minimise("shot", loss_at, [trainer.backbone_group(rate)], config.epochs * epoch)


def nearest_centroid(embeddings: Tensor, probabilities: Tensor) -> Tensor:
    """Label by centroids weighted with the predictions, then once more by those labels' own."""
    labels = (embeddings @ normalize(probabilities.T @ embeddings).T).argmax(1)
    members = one_hot(labels, probabilities.shape[1]).to(embeddings)
    return (embeddings @ normalize(members.T @ embeddings).T).argmax(1)
