"""Random views of a batch of images (N, S, S, 3), made on the training device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from edgecdl.config import Training


def uniform(count: int, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(count)


def crop(images: Tensor, config: Training) -> Tensor:
    """Return a random resized crop of each image, mirrored at random if the config allows."""
    count = len(images)
    area = uniform(count, config.min_crop, 1)
    aspect = uniform(count, math.log(3 / 4), math.log(4 / 3)).exp()
    sides = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centres = (1 - sides) * (2 * torch.rand(count, 2) - 1)
    if config.flip:
        sides[:, 0] *= torch.where(torch.rand(count) < 0.5, -1, 1)
    return warp(images, torch.cat([sides.diag_embed(), centres[..., None]], 2))


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Resample each image through its (2, 3) affine map from output to input coordinates."""
    planes = images.permute(0, 3, 1, 2).float()
    grid = affine_grid(matrices.to(planes.device), list(planes.shape), align_corners=False)
    return grid_sample(planes, grid, padding_mode="border", align_corners=False).permute(0, 2, 3, 1)
