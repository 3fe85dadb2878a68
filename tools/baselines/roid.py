"""ROID (Marsden, Döbler and Yang, WACV 2024, arXiv 2306.00650): weighted self-training.

Only the scales and shifts of normalisation layers are trained. With p an image's prediction and
p̃ that of a strong view of it, the loss is the mean over a batch of

    w · (−Σ p log(p / (1 − p)) + SCE(p̃, p)),    w = exp(diversity · certainty / τ)

Diversity is 1 − cos(p, p̄), with p̄ a running mean of the predictions, and certainty is the negative
entropy; each is scaled from 0 to 1 within the batch. Images of less than the mean diversity are
left out. After every step, the weights move a little way back to where the round began.

The paper's prior correction is left out: it rescales each answer by the other images in its test
batch, and an exported model sees one frame at a time. BatchNorm statistics stay frozen, as in Tent.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy

from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.training import Trainer, batches, steps_per_epoch
from tools.baselines.tent import normalisation_alone

_TEMPERATURE = 1 / 3  # τ
_RUNNING_MEAN = 0.9  # β: the share of p̄ that a batch leaves
_ENSEMBLE = 0.99  # α: the share of the adapted weights that a step leaves
_SUREST = 0.99  # probabilities are capped here, or the likelihood ratio would be infinite


def adapt(job: AdaptJob) -> None:
    model, config = job.model, job.config.adapt
    trainer = Trainer(model, job.config.training)
    order = batches(len(job.images), config.batch_size)
    classes = len(model.head.classes)
    usual = torch.full((classes,), 1 / classes, device=model.device)

    with normalisation_alone(model) as parameters:
        origins = [parameter.detach().clone() for parameter in parameters]

        def move_back() -> None:
            for parameter, origin in zip(parameters, origins, strict=True):
                parameter.data.lerp_(origin, 1 - _ENSEMBLE)

        def loss_at(_: int) -> Tensor:
            move_back()
            images = job.images[next(order)]
            logits = model.head(trainer.embed(images.pixels().to(model.device)))
            weights = image_weights(logits.detach().softmax(1), usual)
            usual.lerp_(logits.detach().softmax(1).mean(0), 1 - _RUNNING_MEAN)
            kept = weights > 0
            viewed = model.head(trainer.embed(trainer.view(images[kept.cpu()], 0)))
            losses = _likelihood_ratio(logits[kept]) + _symmetric_entropy(viewed, logits[kept])
            return (weights[kept] * losses).sum() / len(images)

        steps = config.epochs * steps_per_epoch(len(job.images), config.batch_size)
        trainer.minimise("roid", loss_at, [(parameters, config.rate)], steps)
        move_back()


def image_weights(probabilities: Tensor, usual: Tensor) -> Tensor:
    """Return w (N,) for a batch's predictions (N, C), given their running mean (C,)."""
    diversity = _scaled(1 - cosine_similarity(probabilities, usual[None]))
    certainty = _scaled(-torch.special.entr(probabilities).sum(1))
    return (diversity * certainty / _TEMPERATURE).exp() * (diversity >= diversity.mean())


def _scaled(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)


def _likelihood_ratio(logits: Tensor) -> Tensor:
    probabilities = logits.softmax(1).clamp(1e-6, _SUREST)
    return -(probabilities * probabilities.logit()).sum(1)


def _symmetric_entropy(first: Tensor, second: Tensor) -> Tensor:
    one_way = cross_entropy(first, second.softmax(1), reduction="none")
    return (one_way + cross_entropy(second, first.softmax(1), reduction="none")) / 2
