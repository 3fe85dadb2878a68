"""Random views of a batch of images (N, S, S, 3), made on the training device."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample

from edgecdl.config import Training
from edgecdl.methods import ranks

_STRONG_AREA = (0.5, 1.1)
_STRONG_TILT = math.radians(15)


def uniform(count: int, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(count)


def crop(images: Tensor, config: Training) -> Tensor:
    """Return a random resized crop of each image, mirrored at random if the config allows."""
    count = len(images)
    sides = _sides(count, config.min_crop, 1).clamp(max=1)
    return _warp(images, sides, torch.zeros(count), 1 - sides, config.flip)


def distort(images: Tensor, config: Training) -> Tensor:
    """As `crop`, but also tilted, and sometimes reaching past the frame."""
    count = len(images)
    sides = _sides(count, *_STRONG_AREA)
    tilts = uniform(count, -_STRONG_TILT, _STRONG_TILT)
    return _warp(images, sides, tilts, (1 - sides).abs().clamp(min=0.08), config.flip)


def _sides(count: int, least: float, most: float) -> Tensor:
    """Draw windows' widths and heights (N, 2), with areas between `least` and `most`."""
    area = uniform(count, least, most)
    aspect = uniform(count, math.log(3 / 4), math.log(4 / 3)).exp()
    return torch.stack([area * aspect, area / aspect], 1).sqrt()


def _warp(images: Tensor, sides: Tensor, tilts: Tensor, reach: Tensor, flip: bool) -> Tensor:
    """Resample windows with `sides` (N, 2), whose centres lie within `reach` (N, 2)."""
    centres = reach * (2 * torch.rand(len(images), 2) - 1)
    if flip:
        sides[:, 0] *= torch.where(torch.rand(len(images)) < 0.5, -1, 1)
    turns = torch.stack([tilts.cos(), -tilts.sin(), tilts.sin(), tilts.cos()], 1).view(-1, 2, 2)
    matrices = torch.cat([turns * sides[:, None], centres[..., None]], 2)
    planes = images.permute(0, 3, 1, 2).float()
    grid = affine_grid(matrices.to(planes.device), list(planes.shape), align_corners=False)
    return grid_sample(planes, grid, padding_mode="border", align_corners=False).permute(0, 2, 3, 1)


class PatchDropout(nn.Module):
    """Hide a share of a ViT's patches. It draws for the whole `batch`, so ranks stay in step."""

    def __init__(self, share: float, prefix_tokens: int, batch: int) -> None:
        super().__init__()
        self.share, self.prefix_tokens, self.batch = share, prefix_tokens, batch

    def forward(self, tokens: Tensor) -> Tensor:
        prefix, patches = tokens[:, : self.prefix_tokens], tokens[:, self.prefix_tokens :]
        draws = torch.randn(self.batch, patches.shape[1], device=tokens.device)
        kept = max(1, int(patches.shape[1] * (1 - self.share)))
        order = draws[ranks.share(self.batch)].argsort(1)[:, :kept]
        return torch.cat([prefix, patches.take_along_dim(order[..., None], 1)], 1)
