"""Random views of a batch of images (N, S, S, 3), made on the training device."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample

from edgecdl.config import Training
from edgecdl.methods import ranks


def uniform(count: int, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(count)


def crop(images: Tensor, config: Training) -> Tensor:
    """Return a random resized crop of each image, as the papers use."""
    count = len(images)
    area = uniform(count, config.min_crop, 1)
    aspect = uniform(count, math.log(3 / 4), math.log(4 / 3)).exp()
    sides = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centres = (1 - sides) * (2 * torch.rand(count, 2) - 1)
    sides, centres = (part.to(images.device)[:, None, None] for part in (sides, centres))
    return _resample(images, _points(images) * sides + centres, config.flip)


def bend(images: Tensor, config: Training) -> Tensor:
    """Zoom, shift and shear the middle of each image. Its edges stay, so nothing leaves the view.

    A point (x, y), from −1 to 1, is read from x + (1 − x²)(a x + b + c y), and likewise for y.
    """

    def draw(low: float, high: float) -> Tensor:
        return uniform(2 * len(images), low, high).view(-1, 1, 1, 2).to(images.device)

    points = _points(images) * draw(1, 1.1)
    moves = draw(-0.45, 0.05) * points + draw(-0.25, 0.25) + draw(-0.25, 0.25) * points.flip(-1)
    return _resample(images, points + (1 - points.square()).clamp(min=0) * moves, config.flip)


def _points(images: Tensor) -> Tensor:
    """Return each pixel's own place (1, S, S, 2)."""
    identity = torch.eye(2, 3, device=images.device)[None]
    return affine_grid(identity, [1, 1, *images.shape[1:3]], align_corners=False)


def _resample(images: Tensor, points: Tensor, flip: bool) -> Tensor:
    if flip:
        signs = torch.where(torch.rand(len(images)) < 0.5, -1, 1).to(points)
        points[..., 0] *= signs[:, None, None]
    planes = images.permute(0, 3, 1, 2).float()
    sampled = grid_sample(planes, points, padding_mode="border", align_corners=False)
    return sampled.permute(0, 2, 3, 1)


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
