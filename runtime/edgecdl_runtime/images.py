"""The one way from a picture to model input, shared by training, export checks and devices.

The whole frame is resized to a square. Nothing is cropped unless a region is given, since a fixed
camera's subject is often at the edge. Normalisation happens inside the model.
"""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from edgecdl_runtime.errors import ImageError, InputError, first_line

Pixels = NDArray[np.uint8]
Picture = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]
Color = Literal["rgb", "bgr"]
Region = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the frame
WHOLE: Region = (0, 0, 1, 1)

MAX_PIXELS = 250_000_000  # phones have 200 million
if Image.MAX_IMAGE_PIXELS:  # Pillow has only this one limit, for the whole process
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

_CHANNELS = (1, 3, 4)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
    | {".ppm", ".pgm", ".pnm"}
    | {".avif", ".heic", ".heif"}  # not read, but reported as unreadable rather than passed over
)


def prepare(picture: Picture, size: int, color: Color = "rgb", region: Region = WHOLE) -> Pixels:
    """Return `picture` upright, as uint8 RGB of shape (size, size, 3).

    `color` is the channel order of an array; files and PIL images know their own.
    """
    if color not in ("rgb", "bgr"):
        raise InputError(f"color is {color!r}; expected 'rgb' or 'bgr'")
    if isinstance(picture, np.ndarray):
        pixels = _resize(_from_array(picture), size, region)
        return np.ascontiguousarray(pixels[..., ::-1]) if color == "bgr" else pixels
    if not isinstance(picture, str | os.PathLike | bytes | Image.Image):
        raise ImageError(
            f"got a {type(picture).__name__}; expected a path, encoded bytes, a PIL image "
            "or a NumPy array"
        )
    with _reading():
        if isinstance(picture, Image.Image):
            return _resize(ImageOps.exif_transpose(picture), size, region)
        with _open(picture, MAX_PIXELS) as image:
            least = round(size / min(region[2] - region[0], region[3] - region[1]))
            image.draft(None, (least, least))  # JPEG decodes straight to 1/2, 1/4 or 1/8 scale
            ImageOps.exif_transpose(image, in_place=True)
            return _resize(image, size, region)


def check_size(data: bytes, limit: int) -> None:
    """Refuse an encoded image that has more than `limit` pixels, from its header alone."""
    with _reading():
        _open(data, limit).close()


def _open(file: str | os.PathLike[str] | bytes, limit: int) -> Image.Image:
    too_large = ImageError(f"the image has over {limit // 10**6} megapixels; scale it down")
    try:
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    if image.width * image.height > limit:
        image.close()
        raise too_large
    return image


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ImageError(f"cannot read the image: {first_line(error)}") from None


def encode(pixels: Pixels) -> bytes:
    """Compress prepared pixels for storage, with no metadata and full colour resolution."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _from_array(array: NDArray[Any]) -> Image.Image:
    if kind := _misfit(array):
        raise ImageError(
            f"got a {kind} array of shape {array.shape}; expected uint8 from 0 to 255, of shape "
            "(height, width, 3) or (height, width)"
        )
    if array.shape[2:] == (1,):
        array = array[..., 0]
    # A camera's fourth channel is padding, often zero, so it is not read as transparency.
    return Image.fromarray(array[..., :3] if array.ndim == 3 else array)


def _misfit(array: NDArray[Any]) -> str | None:
    if array.dtype != np.uint8:
        return "floating-point" if array.dtype.kind == "f" else str(array.dtype)
    if array.ndim == 4:
        return "batch"
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        return "channels-first" if array.shape[0] in _CHANNELS else f"{array.shape[2]}-channel"
    return None if array.ndim in (2, 3) and array.size else "flat or empty"


def _resize(image: Image.Image, size: int, region: Region) -> Pixels:
    if region != WHOLE:
        left, top, right, bottom = np.multiply(region, image.size * 2)
        image = image.crop((int(left), int(top), math.ceil(right), math.ceil(bottom)))
    if image.mode == "F":
        raise ImageError("the image has floating-point pixels; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.array(image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2.0))
