"""Random views of a batch of images (N, S, S, 3), made on the training device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample

from edgecdl.config import Training
from edgecdl.methods import ranks


class Draws:
    """Uniform numbers from 0 to 1 for each image, on the CPU and on the training device.

    They are copied once for a whole view. What the CPU must know of them, it reads from its own.
    """

    COLUMNS = 112  # more than any view takes

    def __init__(self, on_cpu: Tensor, on_device: Tensor) -> None:
        self._on_cpu, self._on_device, self._used = on_cpu, on_device, 0

    def take(self, columns: int) -> Tensor:
        """Return numbers (N, columns) that have not been used."""
        self._used += columns
        return self._on_device.narrow(1, self._used - columns, columns)

    def choose(self, share: float) -> Tensor:
        """Return the indices of images that each have this chance."""
        count = int((self._on_cpu[:, self._used] < share).sum())
        return self.take(1)[:, 0].argsort()[:count]


def between(low: float, high: float, numbers: Tensor) -> Tensor:
    return low + (high - low) * numbers


def crop(images: Tensor, draws: Draws, config: Training) -> Tensor:
    """Return a random resized crop of each image, as the papers use."""
    area = between(config.min_crop, 1, draws.take(1))
    aspect = between(math.log(3 / 4), math.log(4 / 3), draws.take(1)).exp()
    sides = torch.cat([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centres = (1 - sides) * between(-1, 1, draws.take(2))
    points = _points(images) * sides[:, None, None] + centres[:, None, None]
    return _resample(images, points, draws, config.flip)


def bend(images: Tensor, draws: Draws, config: Training) -> Tensor:
    """Zoom, shift and shear the middle of each image. Its edges stay, so nothing leaves the view.

    A point (x, y), from −1 to 1, is read from x + (1 − x²)(a x + b + c y), and likewise for y.
    """

    def draw(low: float, high: float) -> Tensor:
        return between(low, high, draws.take(2))[:, None, None]

    points = _points(images) * draw(1, 1.1)
    moves = draw(-0.45, 0.05) * points + draw(-0.25, 0.25) + draw(-0.25, 0.25) * points.flip(-1)
    points = points + (1 - points.square()).clamp(min=0) * moves
    return _resample(images, points, draws, config.flip)


def _points(images: Tensor) -> Tensor:
    """Return each pixel's own place (1, S, S, 2)."""
    identity = torch.eye(2, 3, device=images.device)[None]
    return affine_grid(identity, [1, 1, *images.shape[1:3]], align_corners=False)


def _resample(images: Tensor, points: Tensor, draws: Draws, flip: bool) -> Tensor:
    if flip:
        points[..., 0] *= torch.where(draws.take(1) < 0.5, -1, 1)[..., None]
    planes = images.permute(0, 3, 1, 2).float()
    sampled = grid_sample(planes, points, padding_mode="border", align_corners=False)
    return sampled.permute(0, 2, 3, 1)


@contextmanager
def hiding(backbone: nn.Module, share: float, batch: int) -> Iterator[None]:
    """Hide a share of each image's patches, if the backbone is a plain ViT."""
    if not (share and isinstance(backbone, VisionTransformer)):
        yield
        return
    backbone.add_module("patch_drop", _PatchDropout(share, backbone.num_prefix_tokens, batch))
    try:
        yield
    finally:
        backbone.add_module("patch_drop", nn.Identity())


class _PatchDropout(nn.Module):
    """It draws for the whole `batch`, so ranks stay in step."""

    def __init__(self, share: float, prefix_tokens: int, batch: int) -> None:
        super().__init__()
        self.share, self.prefix_tokens, self.batch = share, prefix_tokens, batch

    def forward(self, tokens: Tensor) -> Tensor:
        prefix, patches = tokens[:, : self.prefix_tokens], tokens[:, self.prefix_tokens :]
        draws = torch.randn(self.batch, patches.shape[1], device=tokens.device)
        kept = max(1, int(patches.shape[1] * (1 - self.share)))
        order = ranks.own(draws).argsort(1)[:, :kept]
        return torch.cat([prefix, patches.take_along_dim(order[..., None], 1)], 1)
