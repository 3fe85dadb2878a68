"""Fit the head to plain images, once the backbone has stopped moving.

A round trains on strong views, so its head is placed for those. This is Duct's retraining, with
the replay set added. Each embedding is a fresh draw around its image, with its class's variances
in the GMM: the backbone has learnt these images by heart, and others will scatter more widely.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from edgecdl.methods.jobs import AdaptJob, LearnJob
from edgecdl.methods.training import SMOOTHING, Trainer, batches, replay_batches
from edgecdl_runtime.statistics.gmm import Gmm

_STEPS = 100
_RATE = 4e-3
_BATCH = 256  # of new images, and as many replayed


def retrain_head(job: LearnJob | AdaptJob, fresh: Tensor, fresh_labels: Tensor) -> None:
    """Retrain on the round's embeddings (N, D) and the replay set; move the rows part way."""
    trainer, head, count = Trainer(job.model, job.config.training), job.model.head, len(fresh)
    embeddings = torch.cat([fresh, trainer.embed_all(job.replay.images)])
    labels = torch.cat([fresh_labels, job.replay.labels])
    gmm = Gmm.fit("", embeddings.cpu().numpy(), labels.numpy(), len(head.classes))
    deviations = torch.tensor(gmm.smoothed_variances()).to(embeddings).sqrt()
    labels = labels.to(embeddings.device)
    order, replay_order = batches(count, _BATCH), replay_batches(job.replay_weights, _BATCH)

    def loss_on(batch: Tensor) -> Tensor:
        noise = deviations[labels[batch]] * torch.randn_like(embeddings[batch])
        logits = head(normalize(embeddings[batch] + noise))
        return cross_entropy(logits, labels[batch], label_smoothing=SMOOTHING)

    def loss_at(_: int) -> Tensor:
        parts = (next(order), count + next(replay_order))
        return torch.stack([loss_on(part) for part in parts if len(part)]).sum()

    before = normalize(head.rows.detach(), dim=-1)
    head.rows.data = before.clone()
    trainer.minimise("retraining the head", loss_at, [([head.rows], _RATE)], _STEPS)
    after = normalize(head.rows.detach(), dim=-1)
    seen = labels.bincount(minlength=len(head.classes)) > 0  # the others were only pushed away
    shares = job.config.training.retraining * seen[:, None]
    head.rows.data = normalize(before.lerp(after, shares), dim=-1)
