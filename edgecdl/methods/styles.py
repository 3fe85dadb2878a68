"""Random changes of style, which keep an image's shapes and alter its colours and textures.

Each takes planes (N, 3, S, S) with values from 0 to 1.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, pad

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
    stacked = planes.view(1, -1, *planes.shape[2:])
    filtered = _filter(stacked, torch.randn(3 * len(planes), 3, 3, 3)).view_as(planes)
    filtered = filtered - filtered.amin((1, 2, 3), keepdim=True)
    filtered = filtered / (filtered.amax((1, 2, 3), keepdim=True) + 1e-6)
    return planes.lerp(filtered, _each(planes, 0, 1))


def _jitter(planes: Tensor) -> Tensor:
    """Change saturation, contrast and brightness, but not hue."""
    planes = _grey(planes).lerp(planes, _each(planes, 0.4, 1.6))
    level = planes.mean((1, 2, 3), keepdim=True)
    return level.lerp(planes, _each(planes, 0.6, 1.4)) * _each(planes, 0.6, 1.4)


def _posterise(planes: Tensor) -> Tensor:
    levels = _each(planes, 2, 5).round()
    return (_blur(planes) * levels).round() / levels


def _grey(planes: Tensor) -> Tensor:
    return planes.mean(1, keepdim=True).expand_as(planes)


def _outline(planes: Tensor) -> Tensor:
    """Keep only the edges, dark on white."""
    sobel = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
    slopes = _filter(_blur(planes.mean(1, keepdim=True)), torch.stack([sobel, sobel.T])[:, None])
    edges = slopes.square().sum(1, keepdim=True).sqrt()
    edges = edges / (edges.mean((1, 2, 3), keepdim=True) + 1e-6)
    return (1 - (edges - _each(planes, 0.8, 1.8)) / 2).expand_as(planes)


def _invert(planes: Tensor) -> Tensor:
    return 1 - planes


def _each(planes: Tensor, low: float, high: float) -> Tensor:
    return uniform(len(planes), low, high).to(planes).view(-1, 1, 1, 1)


def _blur(planes: Tensor) -> Tensor:
    return avg_pool2d(planes, 3, stride=1, padding=1, count_include_pad=False)


def _filter(planes: Tensor, kernels: Tensor) -> Tensor:
    padded = pad(planes, (1, 1, 1, 1), mode="replicate")
    return conv2d(padded, kernels.to(planes), groups=planes.shape[1] // kernels.shape[1])


_STYLES = (
    (_random_filter, 0.3),
    (_jitter, 0.8),
    (_posterise, 0.2),
    (_grey, 0.2),
    (_outline, 0.25),
    (_invert, 0.1),
)
