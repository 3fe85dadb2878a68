"""Duct: dual consolidation of backbone and head (Zhou et al., CVPR 2025, arXiv 2410.00911).

For a labelled domain t, with φ₀ the pretrained backbone and φ the current one:

1. fine-tune an expert φ_t from φ₀, with a new block of cosine rows W_t;
2. merge: φ ← φ + α_φ · Sim_t · (φ_t − φ₀);
3. retrain W_t on the frozen φ;
4. move each old block towards the transport of W_t: W_k ← (1 − α_W) W_k + α_W · T(W_t).

It reads no stored image. docs/methods.md gives the departures from the paper and their reasons.
"""

import warnings

import ot
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

from edgecdl.config import Config
from edgecdl.data.sets import Labelled
from edgecdl.methods.jobs import Expert, LearnJob
from edgecdl.methods.training import Trainer, batches, steps_for, steps_per_epoch
from edgecdl.methods.transfer import upload
from edgecdl.model.backbone import Weights
from edgecdl.model.head import Head, cosine_logits
from edgecdl.model.student import Model
from edgecdl_runtime.errors import InputError, NumericalError

MARGINAL_TOLERANCE = 1e-2  # largest relative error in a row or column sum of a transport plan


def learn(job: LearnJob) -> None:
    labels, targets = job.data.labels.unique(return_inverse=True)
    if len(labels) < 2:
        raise InputError("duct needs images of at least two classes; add another class")
    data = Labelled(job.data.images, targets)
    expert, rows = train_expert(job, labels, data)
    earlier = job.experts.get(job.domain)
    merge(job, expert)
    rows = retrain_rows(Trainer(job.model, job.config.training), data, rows, job.config)
    head = job.model.head
    for block in head.blocks:
        if block != job.domain and block in job.experts:
            transport_block(head, block, job.experts[block], expert, rows, job.config)
    if earlier and job.domain in head.blocks:  # average with the domain's earlier rows
        known = torch.isin(labels, earlier.labels)
        share = expert.images / (earlier.images + expert.images)
        rows[known] = head.get_rows(job.domain, labels[known]).lerp(rows[known], share)
    head.set_rows(job.domain, labels, rows)


def train_expert(job: LearnJob, labels: Tensor, data: Labelled) -> tuple[Expert, Tensor]:
    """Fine-tune φ₀ on `data`, whose labels count from 0; return the expert and its rows."""
    config = job.config
    tuned = Model(job.model.spec, job.pretrained).to(job.model.device)
    trainer = Trainer(tuned, config.training)
    targets = data.labels.to(tuned.device)
    before = class_centres(trainer.embed_all(data.images), targets)
    rows = nn.Parameter(normalize(before - before.mean(0)))
    feed = trainer.feed(data[chosen] for chosen in batches(len(data), config.learn.batch_size))

    def loss_at(_: int) -> Tensor:
        batch = next(feed)
        return cross_entropy(cosine_logits(batch.embeddings, rows), batch.labels)

    groups = [trainer.backbone_group(config.learn.rate), ([rows], config.learn.head_rate)]
    steps = steps_for(config.learn, len(data), config.learn.batch_size)
    trainer.minimise("training the expert", loss_at, groups, steps)

    weight = config.duct.merge
    if config.duct.similarity:
        weight *= similarity(before, class_centres(trainer.embed_all(data.images), targets))
    task_vector = {
        name: weight * (parameter.detach().cpu() - job.pretrained[name])
        for name, parameter in tuned.backbone.named_parameters()
    }
    return Expert(task_vector, labels, before.cpu(), len(data)), normalize(rows.detach())


def class_centres(embeddings: Tensor, targets: Tensor) -> Tensor:
    """Return the mean embedding (L, D) of each class; `targets` has every value below L."""
    counts = targets.bincount()
    sums = embeddings.new_zeros(len(counts), embeddings.shape[1]).index_add(0, targets, embeddings)
    return sums / counts[:, None]


def similarity(before: Tensor, after: Tensor) -> float:
    """Sim: the mean over classes of the cosine between a centre under φ₀ and under the expert."""
    return float(cosine_similarity(before, after).mean())


def merge(job: LearnJob, expert: Expert) -> None:
    """Add the expert's task vector to the current backbone.

    A domain learnt again keeps one task vector, the mean of its experts' weighted by their
    images, so that the backbone does not run further from φ₀ with every round.
    """
    if earlier := job.experts.get(job.domain):
        add_task_vector(job.model.backbone, earlier.task_vector, -1)
        expert = _average(earlier, expert)
    add_task_vector(job.model.backbone, expert.task_vector, 1)
    job.experts[job.domain] = expert


@torch.no_grad()
def add_task_vector(backbone: nn.Module, task_vector: Weights, factor: float) -> None:
    for name, parameter in backbone.named_parameters():
        parameter.add_(task_vector[name].to(parameter.device), alpha=factor)


def _average(old: Expert, new: Expert) -> Expert:
    images = old.images + new.images
    share = new.images / images
    vector = {name: old.task_vector[name].lerp(end, share) for name, end in new.task_vector.items()}
    labels, targets = torch.cat([old.labels, new.labels]).unique(return_inverse=True)
    centres = class_centres(torch.cat([old.centres, new.centres]), targets)
    return Expert(vector, labels, centres, images)


def retrain_rows(trainer: Trainer, data: Labelled, start: Tensor, config: Config) -> Tensor:
    """Fit the new block to the merged backbone. That is frozen, so images are embedded once."""
    embeddings = trainer.embed_all(data.images)
    targets = data.labels.to(embeddings.device)
    rows = nn.Parameter(start.clone())
    order = batches(len(data), config.learn.batch_size)

    def loss_at(_: int) -> Tensor:
        batch = upload(next(order), embeddings.device)
        return cross_entropy(cosine_logits(embeddings[batch], rows), targets[batch])

    steps = config.duct.head_epochs * steps_per_epoch(len(data), config.learn.batch_size)
    trainer.minimise("retraining the head", loss_at, [([rows], config.duct.head_rate)], steps)
    return normalize(rows.detach())


def transport_block(
    head: Head, block: str, old: Expert, new: Expert, new_rows: Tensor, config: Config
) -> None:
    """Update an old block's rows, for the classes that it shares with the new domain.

    Uniform marginals over unequal sets of classes would force one class's row onto another.
    """
    in_old, in_new = torch.isin(old.labels, new.labels), torch.isin(new.labels, old.labels)
    if not in_old.any():
        return
    moved = transport(
        new_rows[in_new], new.centres[in_new], old.centres[in_old], config.duct.entropy
    )
    shared = old.labels[in_old]
    head.set_rows(block, shared, head.get_rows(block, shared).lerp(moved, config.duct.transport))


def transport(rows: Tensor, new_centres: Tensor, old_centres: Tensor, entropy: float) -> Tensor:
    """Estimate old rows from new ones by the barycentric map: Ŵ_j = Σ_i T_ij W_i / Σ_i T_ij."""
    plan = transport_plan(new_centres, old_centres, entropy)
    return (plan / plan.sum(0)).T.to(rows) @ rows


def transport_plan(new_centres: Tensor, old_centres: Tensor, entropy: float) -> Tensor:
    """Return the Sinkhorn plan T (L, L), with uniform marginals, for Q_ij = ‖new_i − old_j‖².

    Q is scaled to at most 1 and solved in the log domain, or the kernel exp(−Q/ε) underflows.
    """
    cost = torch.cdist(new_centres.double(), old_centres.double()).square()
    uniform = cost.new_full((len(cost),), 1 / len(cost))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # POT only warns; the marginals are checked below
        plan: Tensor = ot.sinkhorn(
            uniform, uniform, cost / cost.max().clamp(min=1e-12), entropy, method="sinkhorn_log"
        )
    error = (torch.cat([plan.sum(0), plan.sum(1)]) * len(cost) - 1).abs().max()
    if not error <= MARGINAL_TOLERANCE:
        raise NumericalError(
            f"Sinkhorn did not converge (marginals off by {error:.1%}); raise duct.entropy"
        )
    return plan
