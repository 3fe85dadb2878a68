"""Random changes such as those between cameras: of sensor, focus, exposure and polarity.

Each takes planes (N, 3, S, S) with values from 0 to 1, and uniform numbers (K, N, 1, 1, 1).
"""

import math

from torch import Tensor
from torch.nn.functional import conv2d, interpolate, pad

from edgecdl.methods.augment import Draws, between

_KERNEL = (3, 3, 3, 3)  # colours out and in, rows and columns


def restyle(images: Tensor, draws: Draws, strength: float) -> Tensor:
    """Apply each style to a random share of the images (N, S, S, 3), scaled by `strength`."""
    planes = images.permute(0, 3, 1, 2) / 255
    for style, share, count in _STYLES:
        chosen, numbers = draws.choose(strength * share), draws.take(count)
        if len(chosen):
            own = numbers[chosen].T[..., None, None, None]
            planes[chosen] = style(planes[chosen].contiguous(), own).clamp(0, 1)
    return 255 * planes.permute(0, 2, 3, 1)


def _random_filter(planes: Tensor, numbers: Tensor) -> Tensor:
    """Blend each image with its convolution by a random kernel."""
    stacked = pad(planes.view(1, -1, *planes.shape[2:]), (1, 1, 1, 1), mode="replicate")
    normal = between(-0.9999, 0.9999, numbers[1:]).erfinv()
    kernels = normal.transpose(0, 1).reshape(-1, *_KERNEL[1:])
    filtered = conv2d(stacked, kernels, groups=len(planes)).view_as(planes)
    filtered = filtered - filtered.amin((1, 2, 3), keepdim=True)
    filtered = filtered / (filtered.amax((1, 2, 3), keepdim=True) + 1e-6)
    return planes.lerp(filtered, numbers[0])


def _focus(planes: Tensor, numbers: Tensor) -> Tensor:
    """Blur or sharpen."""
    side = planes.shape[-1]
    blurred = interpolate(interpolate(planes, side // 3, mode="area"), side, mode="bilinear")
    return blurred.lerp(planes, between(0, 2, numbers[0]).square())


def _expose(planes: Tensor, numbers: Tensor) -> Tensor:
    """Change saturation, contrast and brightness, but not hue."""
    planes = _grey(planes, numbers).lerp(planes, between(0.4, 1.6, numbers[0]))
    level = planes.mean((1, 2, 3), keepdim=True)
    contrast = between(math.log(0.3), math.log(1.6), numbers[1]).exp()
    return level.lerp(planes, contrast) * between(0.5, 1.4, numbers[2])


def _grey(planes: Tensor, _: Tensor) -> Tensor:
    return planes.mean(1, keepdim=True).expand_as(planes)


def _negative(planes: Tensor, numbers: Tensor) -> Tensor:
    """Swap light and dark, and keep the hue."""
    return planes + 1 - 2 * _grey(planes, numbers)


_STYLES = (  # each with its share of the images, and its K
    (_random_filter, 0.3, 1 + math.prod(_KERNEL)),
    (_focus, 0.4, 1),
    (_expose, 0.8, 3),
    (_grey, 0.2, 0),
    (_negative, 0.2, 0),
)
