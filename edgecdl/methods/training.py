"""The one training loop, and the batches and views that methods feed it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from edgecdl.config import Adapt, Learn, Training
from edgecdl.data.sets import Images
from edgecdl.methods import ranks
from edgecdl.methods.augment import PatchDropout, bend, crop
from edgecdl.methods.jobs import LearnJob
from edgecdl.methods.styles import restyle
from edgecdl.model.head import Head
from edgecdl.model.inference import autocast, embed_unchecked, finite, is_mixed
from edgecdl.model.student import Model
from edgecdl_runtime.errors import NumericalError

_SMOOTHING = 0.05  # of every label, since a strong view may hide its subject
_HANDICAP, _FEWEST_COUNTED = 12.0, 6  # κ; a larger handicap would let a class swallow the others
_FEWEST_STEPS = 60
_WARM_UP = 0.1  # share of the steps over which the rate rises
_MAX_GRADIENT_NORM = 5.0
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

    def view(self, images: Images) -> Tensor:
        """Return a random crop of each image, on the model's device."""
        return crop(images.pixels().to(self.model.device), self.config)

    def strong_view(self, images: Images, strength: float = 1) -> Tensor:
        """Return each image whole but bent; `strength` scales how many are also restyled."""
        bent = bend(images.pixels().to(self.model.device), self.config)
        return restyle(bent, strength * self.config.styles)

    def embed_sparsely(self, pixels: Tensor) -> Tensor:
        """As `embed`, but a plain ViT sees only some patches of each image, which saves time."""
        backbone: Any = self.model.backbone
        if not isinstance(self.model.backbone, VisionTransformer):
            return self.embed(pixels)
        backbone.patch_drop = PatchDropout(
            self.config.patch_dropout, backbone.num_prefix_tokens, len(pixels)
        )
        try:
            return self.embed(pixels)
        finally:
            backbone.patch_drop = nn.Identity()

    def embed(self, pixels: Tensor) -> Tensor:
        """Embed with gradients. Only the backbone runs in mixed precision; losses stay in FP32."""
        with autocast(self.model.device, self.mixed):
            own = self.model.embed(pixels[ranks.share(len(pixels))])
        return ranks.gather(own, len(pixels))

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
        for step in progress:
            warmth = min(1, (step + 1) / (_WARM_UP * steps))
            for group, (_, rate) in zip(optimiser.param_groups, groups, strict=True):
                group["lr"] = rate * warmth * (1 + math.cos(math.pi * step / steps)) / 2
            loss = loss_at(step)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM, foreach=True)
            if not (loss + norm).isfinite():
                raise NumericalError(
                    f"the loss or its gradient is not finite at step {step + 1} of {title}; "
                    "lower the learning rate in edgecdl.toml"
                )
            optimiser.step()
            optimiser.zero_grad()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        self.model.zero_grad()

    def _optimiser(
        self, groups: Sequence[tuple[Sequence[nn.Parameter], float]]
    ) -> torch.optim.Optimizer:
        listed = [{"params": list(parameters), "lr": rate} for parameters, rate in groups]
        if self.config.optimiser == "sgd":
            return torch.optim.SGD(listed, momentum=0.9, weight_decay=self.config.weight_decay)
        return torch.optim.AdamW(listed, weight_decay=self.config.weight_decay, fused=True)
