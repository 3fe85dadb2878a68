"""Cut boxes out of a frame, in the same way for training and on devices."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.images import Color, Picture, Pixels, upright

Box = Sequence[float]  # left, top, right, bottom, in pixels of the upright frame
Corners = tuple[int, int, int, int]


def cut(frame: Picture, boxes: Iterable[Box], color: Color = "rgb") -> list[tuple[Corners, Pixels]]:
    """Return each box's corners, and a view of its pixels. The frame is decoded once, in full."""
    pixels = np.atleast_3d(upright(frame, color))
    found = [corners(box, (pixels.shape[1], len(pixels))) for box in boxes]
    return [(box, pixels[box[1] : box[3], box[0] : box[2]]) for box in found]


def corners(box: Box, size: tuple[int, int]) -> Corners:
    """Widen a box to whole pixels, and clip it to the frame: a detector's often overhangs."""
    try:
        left, top, right, bottom = map(float, box)
        found = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"a box is {box!r:.60}; expected (left, top, right, bottom)") from None
    name, (width, height) = f"the box ({left:g}, {top:g}, {right:g}, {bottom:g})", size
    if left >= right or top >= bottom:
        raise InputError(f"{name} is empty; give its corners, and not its width and height")
    if 0 < max(right, bottom) <= 1:
        raise InputError(f"{name} looks like shares of the frame; give it in pixels")
    if left >= width or top >= height or right <= 0 or bottom <= 0:
        raise InputError(f"{name} lies outside the frame, which is {width} x {height}")
    return max(found[0], 0), max(found[1], 0), min(found[2], width), min(found[3], height)
