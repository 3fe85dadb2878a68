"""The default labelled round: Duct's steps, with the replay set and the GMM put to use.

The expert starts from the current model, not the pretrained one, and half of what it sees is
replayed. Its task vector is merged, and the head is then retrained. The first round has nothing
to merge with, and keeps its expert whole.
"""

import torch
from torch import Tensor

from edgecdl.data.sets import Labelled
from edgecdl.methods import duct
from edgecdl.methods.jobs import LearnJob
from edgecdl.methods.retraining import retrain_head
from edgecdl.methods.training import (
    ClassLoss,
    Trainer,
    own_batches,
    steps_for,
    weighted_batches,
)
from edgecdl.model.head import SHARED_BLOCK


def learn(job: LearnJob) -> None:
    model, config = job.model, job.config.duct_plus
    if not model.head.blocks:
        fine_tune(job)
        return
    before = [parameter.detach().clone() for parameter in model.backbone.parameters()]
    fine_tune(job)
    for parameter, start in zip(model.backbone.parameters(), before, strict=True):
        parameter.data.lerp_(start, 1 - config.merge)
    retrain_head(job)


def fine_tune(job: LearnJob) -> None:
    """Train backbone and head. Replayed images count towards the epochs, so they cost no more."""
    model, config = job.model, job.config.learn
    trainer = Trainer(model, job.config.training)
    _add_missing_rows(trainer, job)
    replayed = config.batch_size // 2 if len(job.replay) else 0
    order = own_batches(job, config.batch_size - replayed)
    replay_order = weighted_batches(job.replay_weights, replayed)
    cross_entropy = ClassLoss(model.head, job.data.labels, job.replay.labels)
    strength = job.config.duct_plus.later_styles if replayed else 1
    sets = (Labelled.join([job.data[own], job.replay[next(replay_order)]]) for own in order)
    feed = trainer.feed(sets, strength)

    def loss_at(_: int) -> Tensor:
        batch = next(feed)
        return cross_entropy(batch.embeddings, batch.labels, batch.confidence)

    groups = [trainer.backbone_group(config.rate), ([model.head.rows], config.head_rate)]
    steps = steps_for(config, len(job.data), config.batch_size)
    trainer.minimise("fine-tuning", loss_at, groups, steps)


def _add_missing_rows(trainer: Trainer, job: LearnJob) -> None:
    """Start the row of each new class at its centre, less the mean of all centres."""
    head = job.model.head
    missing = head.rowless()
    if not missing.any():
        return
    parts = (job.data, job.replay)
    embeddings = torch.cat([trainer.embed_all(part.images) for part in parts])
    labels, targets = torch.cat([part.labels for part in parts]).unique(return_inverse=True)
    centres = duct.class_centres(embeddings, targets.to(embeddings.device))
    if len(centres) > 1:
        centres = centres - centres.mean(0)
    head.set_rows(SHARED_BLOCK, labels[missing[labels]], centres[missing[labels]])
