"""Take a camera's array into Pillow. A large one is averaged down first, where it lies."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgecdl_runtime.errors import ImageError

Pixels = NDArray[np.uint8]
Color = Literal["rgb", "bgr"]

_CHANNELS = (1, 3, 4)
_WORTH_A_THREAD = 2**22  # bytes
_LARGEST_BLOCK = 16  # whose sum fits in 16 bits


def check_array(array: NDArray[Any]) -> None:
    if kind := _misfit(array):
        raise ImageError(
            f"got a {kind} array of shape {array.shape}; expected uint8 from 0 to 255, of shape "
            "(height, width, 3) or (height, width)"
        )


def from_array(array: Pixels, color: Color, side: int) -> Image.Image:
    """Return a copy, reduced by a whole factor but not below `side`, as a JPEG is when decoded."""
    height, width = array.shape[:2]
    factors = range(2, min(min(height, width) // side, _LARGEST_BLOCK) + 1)
    factor = max((n for n in factors if height % n == width % n == 0), default=1)
    if array.shape[2:] in ((), (1,)):
        return Image.frombytes("L", (width, height), array.tobytes()).reduce(factor)
    if array.strides[2] < 0 and array.shape[2] == 3:  # `frame[..., ::-1]`, which is slow to read
        array, color = array[..., ::-1], "bgr" if color == "rgb" else "rgb"
    pixels = _reduced(array, factor) if factor > 1 else np.ascontiguousarray(array)
    # A camera's fourth channel is padding, often zero, so it is not read as transparency.
    layout = color.upper() + ("X" if pixels.shape[2] == 4 else "")
    return Image.frombytes("RGB", (width // factor, height // factor), pixels, "raw", layout)


def _reduced(array: Pixels, factor: int) -> Pixels:
    if array.size >= _WORTH_A_THREAD:
        top, bottom = np.split(array, [len(array) // factor // 2 * factor])
        # A pool refuses work once the main thread has ended, though other threads go on.
        with suppress(RuntimeError), ThreadPoolExecutor(1) as pool:
            lower = pool.submit(_block_means, bottom, factor)
            return np.concatenate([_block_means(top, factor), lower.result()])
    return _block_means(array, factor)


def _block_means(array: Pixels, factor: int) -> Pixels:
    """Return each square block's mean colour, with a fourth channel of padding.

    NumPy is quick only along long rows. So whole rows are added first. Then each pixel's sums, of
    16 bits each, are read as one number of 64, and one addition serves all its channels.
    """
    height, width, channels = array[::factor].shape
    memory = np.empty(height * width * channels + 1, np.uint16)  # the last pixel reads one more
    rows = memory[:-1].reshape(height, width, channels)
    rows[:] = array[::factor]
    for offset in range(1, factor):
        rows += array[offset::factor]
    pixels = np.ndarray(height * width, np.uint64, memory, strides=rows.strides[1:2])
    sums = pixels[::factor] + pixels[1::factor]
    for offset in range(2, factor):
        sums += pixels[offset::factor]
    means: Pixels = ((sums.view(np.uint16) + factor**2 // 2) // factor**2).astype(np.uint8)
    return means.reshape(height, -1, 4)


def _misfit(array: NDArray[Any]) -> str | None:
    if array.dtype != np.uint8:
        return "floating-point" if array.dtype.kind == "f" else str(array.dtype)
    if array.ndim == 4:
        return "batch"
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        return "channels-first" if array.shape[0] in _CHANNELS else f"{array.shape[2]}-channel"
    if array.ndim == 2 and min(array.shape) <= max(_CHANNELS):  # encoded, or a list of pixels
        return "flat"
    return None if array.ndim in (2, 3) and array.size else "flat or empty"
