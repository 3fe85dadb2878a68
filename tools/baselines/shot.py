"""SHOT (Liang, Hu and Feng, ICML 2020): adapt the backbone under a frozen head.

The loss is the mean entropy, less the entropy of the mean prediction, plus β times the
cross-entropy against pseudo-labels. Those come from class centroids, found again in each epoch.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot

from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.training import Trainer, batches, steps_per_epoch
from tools.baselines.tent import entropy

_BETA = 0.3


def adapt(job: AdaptJob) -> None:
    model, config = job.model, job.config.adapt
    trainer = Trainer(model, job.config.training)
    order = batches(len(job.images), config.batch_size)
    epoch = steps_per_epoch(len(job.images), config.batch_size)
    labels = torch.empty(len(job.images), dtype=torch.long, device=model.device)

    def loss_at(step: int) -> Tensor:
        if step % epoch == 0:
            embeddings = trainer.embed_all(job.images)
            labels.copy_(nearest_centroid(embeddings, model.head(embeddings).detach().softmax(1)))
        batch = next(order)
        logits = model.head(trainer.embed(trainer.view(job.images[batch])))
        diversity = torch.special.entr(logits.softmax(1).mean(0) + 1e-6).sum()
        return entropy(logits) - diversity + _BETA * cross_entropy(logits, labels[batch])

    trainer.minimise("shot", loss_at, [trainer.backbone_group(config.rate)], config.epochs * epoch)


def nearest_centroid(embeddings: Tensor, probabilities: Tensor) -> Tensor:
    """Label by centroids weighted with the predictions, then once more by those labels' own."""
    labels = (embeddings @ normalize(probabilities.T @ embeddings).T).argmax(1)
    members = one_hot(labels, probabilities.shape[1]).to(embeddings)
    return (embeddings @ normalize(members.T @ embeddings).T).argmax(1)
