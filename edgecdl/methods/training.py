"""The one training loop, and the batches and views that methods feed it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from edgecdl.config import Adapt, Learn, Training
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods import ranks
from edgecdl.methods.augment import Draws, bend, crop, hiding
from edgecdl.methods.jobs import LearnJob
from edgecdl.methods.styles import restyle
from edgecdl.methods.transfer import prefetched, upload
from edgecdl.model.head import Head
from edgecdl.model.inference import autocast, embed_unchecked, finite, is_mixed
from edgecdl.model.student import Model
from edgecdl_runtime.errors import NumericalError

_SMOOTHING = 0.05  # of every label, since a strong view may hide its subject
_HANDICAP, _FEWEST_COUNTED = 12.0, 6  # κ; a larger handicap would let a class swallow the others
_FEWEST_STEPS = 60
_WARM_UP = 0.1  # share of the steps over which the rate rises
_MAX_GRADIENT_NORM = 5.0
_STEPS_TO_CHECK = 25  # reading a loss makes the CPU wait for the GPU
_USUAL_WEIGHT = 0.06  # the root mean square at which a rate is taken as it is


def batches(count: int, batch_size: int) -> Iterator[Tensor]:
    """Yield batches of indices without end: each pass covers all items, in nearly equal batches."""
    while True:
        yield from torch.randperm(count).tensor_split(steps_per_epoch(count, batch_size))


def weighted_batches(weights: Tensor, batch_size: int) -> Iterator[Tensor]:
    """Yield batches of indices, drawn by `weights`; empty ones if there is nothing to draw."""
    while True:
        if len(weights):
            yield torch.multinomial(weights, batch_size, replacement=True)
        else:
            yield torch.empty(0, dtype=torch.long)


def own_batches(job: LearnJob, batch_size: int) -> Iterator[Tensor]:
    if job.weights is None:
        return batches(len(job.data), batch_size)
    return weighted_batches(job.weights, batch_size)


def steps_per_epoch(count: int, batch_size: int) -> int:
    return max(1, math.ceil(count / batch_size))


def steps_for(config: Learn | Adapt, count: int, batch_size: int) -> int:
    """The default epochs are too few steps on a few images. Epochs that a user set are kept to."""
    steps = config.epochs * steps_per_epoch(count, batch_size)
    return steps if "epochs" in config.model_fields_set else max(steps, _FEWEST_STEPS)


class ClassLoss:
    """Cross-entropy against labels that may be unsure, with more room for a class of few images.

    A model learns a few images by heart, and draws its boundary tightly around them. So a class of
    n images trains with a handicap of κ / n on its logit, which it does not have afterwards.
    """

    def __init__(self, head: Head, *labels: Tensor) -> None:
        counts = torch.cat(labels).bincount(minlength=len(head.classes))
        self._head = head
        self._handicaps = (_HANDICAP * (counts > 0) / counts.clamp(min=_FEWEST_COUNTED)).to(
            head.rows
        )

    def __call__(self, embeddings: Tensor, labels: Tensor, confidence: Tensor) -> Tensor:
        logits = self._head(embeddings) - self._handicaps
        targets = soft_labels(logits, labels, confidence)
        return cross_entropy(logits, targets, label_smoothing=_SMOOTHING)


def soft_labels(logits: Tensor, labels: Tensor, confidence: Tensor) -> Tensor:
    """Share what each label's `confidence` lacks among the other classes."""
    sure = confidence.to(logits).expand(len(logits))[:, None]
    others = ((1 - sure) / max(logits.shape[1] - 1, 1)).expand_as(logits)
    return others.scatter(1, labels.to(logits.device)[:, None], sure)


@dataclass(frozen=True)
class Batch:
    """N images, on the training device."""

    embeddings: Tensor  # (N, D)
    labels: Tensor  # (N,)
    confidence: Tensor  # (N,)

    def split(self, size: int) -> list["Batch"]:
        fields = (self.embeddings, self.labels, self.confidence)
        return list(map(Batch, *(field.split(size) for field in fields)))


@dataclass(frozen=True)
class Trainer:
    model: Model
    config: Training

    def __post_init__(self) -> None:
        # On a CPU, the backward pass of fused attention takes longer than all the rest together.
        if self.model.device.type == "cpu":
            for module in self.model.modules():
                if hasattr(module, "fused_attn"):
                    vars(module)["fused_attn"] = False

    @property
    def mixed(self) -> bool:
        return is_mixed(self.model.device, self.config)

    def feed(self, sets: Iterator[Labelled], styles: float | None = None) -> Iterator[Batch]:
        """Yield each of the endless sets, embedded with gradients. It takes two copies to a GPU.

        The images are cropped as by `view`. With `styles`, they get strong views, seen sparsely.
        """
        for data, pixels in prefetched(sets, self.model.device):
            count = len(data)
            numbers = torch.rand(count, Draws.COLUMNS)
            table = torch.column_stack([data.labels, data.confidence.expand(count), numbers])
            table = upload(table.float(), self.model.device)
            views = self._view(pixels, Draws(ranks.own(numbers), ranks.own(table[:, 2:])), styles)
            embeddings = self._embed_share(views, count, sparsely=styles is not None)
            yield Batch(embeddings, table[:, 0].long(), table[:, 1])

    def view(self, images: Images, styles: float | None = None) -> Tensor:
        """Return a random crop of each image, on the model's device.

        With `styles`, return a strong view: whole but bent, with that scale on the share restyled.
        """
        device, numbers = self.model.device, torch.rand(len(images), Draws.COLUMNS)
        draws = Draws(numbers, upload(numbers, device))
        return self._view(upload(images.pixels(), device), draws, styles)

    def embed(self, pixels: Tensor, *, sparsely: bool = False) -> Tensor:
        """Embed with gradients. A plain ViT saves time if it may see its patches `sparsely`."""
        return self._embed_share(ranks.own(pixels), len(pixels), sparsely=sparsely)

    def embed_all(self, images: Images) -> Tensor:
        own = embed_unchecked(self.model, images[ranks.share(len(images))], mixed=self.mixed)
        return finite(ranks.gather(own, len(images)))

    def backbone_group(self, rate: float) -> tuple[list[nn.Parameter], float]:
        """Return the backbone's parameters, and `rate` scaled to their size by a power of two.

        Adam's step does not depend on a weight's size, which varies 16-fold between backbones.
        So a rate that barely moves a ResNet destroys DINOv2.
        """
        parameters = list(self.model.backbone.parameters())
        if self.config.relative_rates:
            sizes = [part.detach().square().mean().sqrt() for part in parameters if part.dim() > 1]
            rate *= 2.0 ** round(math.log2(torch.stack(sizes).median() / _USUAL_WEIGHT))
        return parameters, rate

    def minimise(
        self,
        title: str,
        loss_at: Callable[[int], Tensor],
        groups: Sequence[tuple[Sequence[nn.Parameter], float]],
        steps: int,
    ) -> None:
        """Descend `loss_at(step)` for each (parameters, peak rate), with warm-up, cosine decay."""
        optimiser = self._optimiser(groups)
        parameters = [parameter for group, _ in groups for parameter in group]
        loss_at = ranks.averaging(loss_at, parameters)
        progress = tqdm(range(steps), title, unit="step", leave=False, disable=None)
        unchecked = []
        for step in progress:
            warmth = min(1, (step + 1) / (_WARM_UP * steps))
            for group, (_, rate) in zip(optimiser.param_groups, groups, strict=True):
                group["lr"] = rate * warmth * (1 + math.cos(math.pi * step / steps)) / 2
            loss = loss_at(step)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM, foreach=True)
            optimiser.step()
            optimiser.zero_grad()
            unchecked.append(loss.detach() + 0 * norm)  # which is not finite if either is not
            if len(unchecked) == _STEPS_TO_CHECK or step + 1 == steps:
                mean = _finite_mean(torch.stack(unchecked).cpu(), step + 1, title)
                progress.set_postfix(loss=f"{mean:.3f}", refresh=False)
                unchecked.clear()
        self.model.zero_grad()

    def _view(self, pixels: Tensor, draws: Draws, styles: float | None) -> Tensor:
        if styles is None:
            return crop(pixels, draws, self.config)
        return restyle(bend(pixels, draws, self.config), draws, styles * self.config.styles)

    def _embed_share(self, views: Tensor, count: int, *, sparsely: bool) -> Tensor:
        """Only the backbone runs in mixed precision; losses stay in FP32."""
        share = self.config.patch_dropout if sparsely else 0
        with autocast(self.model.device, self.mixed), hiding(self.model.backbone, share, count):
            own = self.model.embed(views)
        return ranks.gather(own, count)

    def _optimiser(
        self, groups: Sequence[tuple[Sequence[nn.Parameter], float]]
    ) -> torch.optim.Optimizer:
        listed = [{"params": list(parameters), "lr": rate} for parameters, rate in groups]
        if self.config.optimiser == "sgd":
            return torch.optim.SGD(listed, momentum=0.9, weight_decay=self.config.weight_decay)
        return torch.optim.AdamW(listed, weight_decay=self.config.weight_decay, fused=True)


def _finite_mean(losses: Tensor, last_step: int, title: str) -> float:
    if not losses.isfinite().all():
        step = last_step - len(losses) + int(losses.isfinite().int().argmin()) + 1
        raise NumericalError(
            f"the loss or its gradient is not finite at step {step} of {title}; "
            "lower the learning rate in edgecdl.toml"
        )
    return float(losses.mean())
