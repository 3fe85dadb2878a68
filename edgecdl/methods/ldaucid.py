"""LDAuCID: adaptation to a consolidated internal distribution (Rostami, NeurIPS 2021).

With φ the backbone, h the head, X_t the unlabelled images, (X_b, Y_b) the replay set and
(Z_p, Y_p) a pseudo-data set drawn from the GMM, a round minimises Eq. 4:

    CE(h(Z_p), Y_p) + CE(h(φ(X_b)), Y_b) + λ D(φ(X_t), Z_p) + λ D(φ(X_b), Z_p)

D is the sliced Wasserstein distance. The rest of Algorithm 1, the GMM update and the choice of
replay images, follows every round of any method and is in `rounds.consolidation`.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from edgecdl.config import Ldaucid
from edgecdl.data.sets import Labelled
from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.training import Trainer, batches, steps_per_epoch, weighted_batches
from edgecdl.model.head import Head
from edgecdl_runtime.errors import NumericalError
from edgecdl_runtime.statistics.gmm import Gmm

_DRAWS_PER_CLASS = 500


def adapt(job: AdaptJob) -> None:
    model, config = job.model, job.config.adapt
    trainer = Trainer(model, job.config.training)
    pseudo = PseudoData(job.gmm, model.head, job.config.ldaucid.confidence)
    order = batches(len(job.images), config.batch_size)
    from_replay = config.batch_size // 2 if len(job.replay) else 0
    replay_order = weighted_batches(job.replay_weights, from_replay)
    stream = Labelled(job.images, torch.full((len(job.images),), -1))  # it has no labels
    sets = (Labelled.join([job.replay[next(replay_order)], stream[own]]) for own in order)
    feed = trainer.feed(sets)

    def loss_at(_: int) -> Tensor:
        batch = next(feed)
        replayed, target = batch.embeddings.tensor_split([from_replay])
        labels = batch.labels[:from_replay]
        return sum_terms(model.head, pseudo, target, replayed, labels, job.config.ldaucid)

    groups = [trainer.backbone_group(config.rate), ([model.head.rows], config.head_rate)]
    steps = config.epochs * steps_per_epoch(len(job.images), config.batch_size)
    trainer.minimise("adapting", loss_at, groups, steps)


class PseudoData:
    """Draws from the GMM that the head classifies with confidence above τ (Algorithm 1, line 13).

    Draws are put on the unit sphere, where embeddings live, and labelled by the head. Batches
    hold every class equally often: weights from the model's own predictions lock in its bias.
    """

    def __init__(self, gmm: Gmm, head: Head, confidence: float) -> None:
        fitted = gmm.counts > 0
        means = torch.tensor(gmm.means[fitted]).to(head.rows)
        deviations = torch.tensor(gmm.smoothed_variances()[fitted]).to(head.rows).sqrt()
        noise = torch.randn(_DRAWS_PER_CLASS, *means.shape).to(means)
        draws = normalize(means + deviations * noise, dim=-1)
        with torch.no_grad():
            best = [head(part).softmax(1).max(1) for part in draws]
        kept = torch.stack([part.values for part in best]) > confidence
        if not kept.any():
            raise NumericalError(
                f"no draw from the GMM reaches confidence {confidence}; learn from more labelled "
                "images or for more epochs, or lower ldaucid.confidence"
            )
        self.labels, order = torch.stack([part.indices for part in best])[kept].sort(stable=True)
        self.embeddings = draws[kept][order]
        self._counts = self.labels.unique(return_counts=True)[1]
        self._starts = self._counts.cumsum(0) - self._counts

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Return `count` embeddings and their labels, spread evenly over the classes."""
        known, device = len(self._counts), self._counts.device
        classes = torch.rand(known, device=device).argsort().repeat(-(-count // known))[:count]
        places = torch.randint(2**31, (count,), device=device) % self._counts[classes]
        chosen = self._starts[classes] + places
        return self.embeddings[chosen], self.labels[chosen]


def sum_terms(
    head: Head,
    pseudo: PseudoData,
    target: Tensor,
    replayed: Tensor,
    replay_labels: Tensor,
    config: Ldaucid,
) -> Tensor:
    """Eq. 4, for one batch of target embeddings and one, possibly empty, of replayed ones."""
    directions = random_directions(target, config.projections)
    draws, labels = pseudo.sample(len(target))
    loss = cross_entropy(head(draws), labels)
    loss = loss + config.alignment * sliced_wasserstein(target, draws, directions)
    if len(replayed):
        draws, _ = pseudo.sample(len(replayed))
        loss = loss + cross_entropy(head(replayed), replay_labels)
        loss = loss + config.alignment * sliced_wasserstein(replayed, draws, directions)
    return loss


def random_directions(points: Tensor, count: int) -> Tensor:
    """Return unit directions (D, P) for points (N, D)."""
    return normalize(points.new_empty(points.shape[1], count).normal_(), dim=0)


def sliced_wasserstein(
    first: Tensor, second: Tensor, directions: Tensor, labels: Tensor | None = None
) -> Tensor:
    """Return D · SW₂² between two sets of N points (N, D), along unit `directions` (D, P).

    In one dimension the best transport pairs points in sorted order. A random direction keeps
    1/D of a squared distance, so the factor D makes λ mean the same for every backbone. POT's
    function takes the square root, whose gradient is not finite at zero.

    With `labels` (N,), which hold for both sets, points are paired within their class.
    """

    def in_order(points: Tensor) -> Tensor:
        along, order = (points @ directions).sort(0)
        if labels is None:
            return along
        return along.gather(0, labels[order].argsort(dim=0, stable=True))

    return first.shape[1] * (in_order(first) - in_order(second)).square().mean()
