"""The default labelled round: Duct's merge, then fine-tuning with the replay set.

An expert takes the first share of the round's epochs and is merged as in `duct`. The rest go to
fine-tuning the merged model on strong views, half new and half replayed, which does the work of
Duct's retraining and transport. The first round has nothing to merge with, and only fine-tunes.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from edgecdl.data.sets import Labelled
from edgecdl.methods import duct
from edgecdl.methods.jobs import LearnJob
from edgecdl.methods.training import SMOOTHING, Trainer, batches, replay_batches, steps_per_epoch
from edgecdl.model import SHARED_BLOCK
from edgecdl_runtime.errors import InputError


def learn(job: LearnJob) -> None:
    config, epochs = job.config.duct_plus, job.config.learn.epochs
    labels, targets = job.data.labels.unique(return_inverse=True)
    expert_epochs = int(config.expert_share * epochs)
    if job.model.head.blocks and len(labels) > 1 and expert_epochs:
        brief = job.config.override(learn={"epochs": expert_epochs}, duct={"merge": config.merge})
        data = Labelled(job.data.images, targets)
        duct.merge(job, duct.train_expert(replace(job, config=brief), labels, data)[0])
        epochs -= expert_epochs
    fine_tune(job, epochs)


def fine_tune(job: LearnJob, epochs: int) -> None:
    """Train backbone and head. Replayed images count towards the epochs, so they cost no more."""
    model, config = job.model, job.config.learn
    if len(model.head.classes) < 2:
        raise InputError("a model needs images of at least two classes; add another class")
    trainer = Trainer(model, job.config.training)
    _add_missing_rows(trainer, job)
    replayed = config.batch_size // 2 if len(job.replay) else 0
    order = batches(len(job.data), config.batch_size - replayed)
    replay_order = replay_batches(job.trusted, replayed)
    strength = job.config.duct_plus.later_styles if replayed else 1

    def loss_at(_: int) -> Tensor:
        batch = Labelled.join([job.data[next(order)], job.replay[next(replay_order)]])
        logits = model.head(trainer.embed_sparsely(trainer.strong_view(batch.images, strength)))
        return cross_entropy(logits, batch.labels.to(model.device), label_smoothing=SMOOTHING)

    groups = [trainer.backbone_group(config.rate), ([model.head.rows], config.head_rate)]
    steps = epochs * steps_per_epoch(len(job.data), config.batch_size)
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
