"""Random changes such as those between cameras: of sensor, focus, exposure and polarity.

Each takes planes (N, 3, S, S) with values from 0 to 1.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d, interpolate, pad

from edgecdl.methods.augment import uniform


def restyle(images: Tensor, strength: float) -> Tensor:
    """Apply each style to a random share of the images (N, S, S, 3), scaled by `strength`."""
    planes = images.permute(0, 3, 1, 2) / 255
    for style, share in _STYLES:
        chosen = (torch.rand(len(planes)) < strength * share).nonzero()[:, 0]
        if len(chosen):
            planes[chosen] = style(planes[chosen].contiguous()).clamp(0, 1)
    return 255 * planes.permute(0, 2, 3, 1)


def _random_filter(planes: Tensor) -> Tensor:
    """Blend each image with its convolution by a random kernel."""
    stacked = pad(planes.view(1, -1, *planes.shape[2:]), (1, 1, 1, 1), mode="replicate")
    kernels = torch.randn(3 * len(planes), 3, 3, 3).to(planes)
    filtered = conv2d(stacked, kernels, groups=len(planes)).view_as(planes)
    filtered = filtered - filtered.amin((1, 2, 3), keepdim=True)
    filtered = filtered / (filtered.amax((1, 2, 3), keepdim=True) + 1e-6)
    return planes.lerp(filtered, _each(planes, 0, 1))


def _focus(planes: Tensor) -> Tensor:
    """Blur or sharpen."""
    side = planes.shape[-1]
    blurred = interpolate(interpolate(planes, side // 3, mode="area"), side, mode="bilinear")
    return blurred.lerp(planes, _each(planes, 0, 2).square())


def _expose(planes: Tensor) -> Tensor:
    """Change saturation, contrast and brightness, but not hue."""
    planes = _grey(planes).lerp(planes, _each(planes, 0.4, 1.6))
    level = planes.mean((1, 2, 3), keepdim=True)
    contrast = _each(planes, math.log(0.3), math.log(1.6)).exp()
    return level.lerp(planes, contrast) * _each(planes, 0.5, 1.4)


def _grey(planes: Tensor) -> Tensor:
    return planes.mean(1, keepdim=True).expand_as(planes)


def _negative(planes: Tensor) -> Tensor:
    """Swap light and dark, and keep the hue."""
    return planes + 1 - 2 * _grey(planes)


def _each(planes: Tensor, low: float, high: float) -> Tensor:
    return uniform(len(planes), low, high).to(planes).view(-1, 1, 1, 1)


_STYLES = ((_random_filter, 0.3), (_focus, 0.4), (_expose, 0.8), (_grey, 0.2), (_negative, 0.2))
