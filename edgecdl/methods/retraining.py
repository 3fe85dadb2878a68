"""Fit the head to plain images, once the backbone has stopped moving.

A round trains on strong views, so its head is placed for those. This is Duct's retraining, with
the replay set added. Each embedding is a fresh draw around its image, with its class's variances
in the GMM: the backbone has learnt these images by heart, and others will scatter more widely.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from edgecdl.data.sets import Labelled
from edgecdl.methods.jobs import LearnJob
from edgecdl.methods.training import ClassLoss, Trainer, own_batches, weighted_batches
from edgecdl.methods.transfer import upload
from edgecdl_runtime.statistics.gmm import Gmm

_STEPS = 100
_RATE = 4e-3
_BATCH = 256  # of new images, and as many replayed


def retrain_head(job: LearnJob) -> None:
    """Retrain on the round's images and the replay set; move the rows part way."""
    trainer, head, count = Trainer(job.model, job.config.training), job.model.head, len(job.data)
    known = Labelled.join([job.data, job.replay])
    embeddings, labels = trainer.embed_all(known.images), known.labels
    gmm = Gmm.fit("", embeddings.cpu().numpy(), labels.numpy(), len(head.classes))
    deviations = torch.tensor(gmm.smoothed_variances()).to(embeddings).sqrt()
    cross_entropy = ClassLoss(head, labels)
    targets, confidence = labels.to(embeddings.device), known.confidence.to(embeddings)
    order = own_batches(job, _BATCH)
    replay_order = weighted_batches(job.replay_weights, _BATCH)

    def loss_on(indices: Tensor) -> Tensor:
        batch = upload(indices, embeddings.device)
        noise = deviations[targets[batch]] * torch.randn_like(embeddings[batch])
        drawn = normalize(embeddings[batch] + noise)
        return cross_entropy(drawn, targets[batch], confidence[batch])

    def loss_at(_: int) -> Tensor:
        parts = (next(order), count + next(replay_order))
        return torch.stack([loss_on(part) for part in parts if len(part)]).sum()

    before = normalize(head.rows.detach(), dim=-1)
    head.rows.data = before.clone()
    trainer.minimise("retraining the head", loss_at, [([head.rows], _RATE)], _STEPS)
    after = normalize(head.rows.detach(), dim=-1)
    seen = labels.bincount(minlength=len(head.classes)) > 0  # the others were only pushed away
    shares = job.config.training.retraining * seen[:, None].to(before)
    head.rows.data = normalize(before.lerp(after, shares), dim=-1)
