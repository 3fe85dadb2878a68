"""The one way from a picture to model input, shared by training, export checks and devices.

The whole frame is resized to a square. Nothing is cropped unless a region is given, since a fixed
camera's subject is often at the edge. Normalisation happens inside the model.

A file's prepared pixels must never change, since their hash is its key in a project's library.
"""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from edgecdl_runtime.errors import ImageError, InputError, first_line
from edgecdl_runtime.frames.arrays import Color as Color
from edgecdl_runtime.frames.arrays import Pixels as Pixels
from edgecdl_runtime.frames.arrays import check_array, from_array
from edgecdl_runtime.frames.yuv import VideoFrame

Picture = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | VideoFrame
Detached = bytes | Image.Image | VideoFrame
Region = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the frame
WHOLE: Region = (0, 0, 1, 1)

MAX_PIXELS = 250_000_000  # phones have 200 million
if Image.MAX_IMAGE_PIXELS:  # Pillow has only this one limit, for the whole process
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

_KEPT_SIDE = 224  # enough for a teacher, a person and most backbones
_KEPT_ASPECT = 4  # the longest side that is kept, over that; a longer one is squeezed

_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ANIMATED = (".gif", ".webp", ".png")
_UNTIMED_MS = 100  # of a frame that does not tell, as in browsers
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
    if isinstance(picture, VideoFrame) and region == WHOLE and picture.shrinks_to(size):
        return picture.squared(size)
    with _decoded(picture, size, color, region) as image:
        return _resize(image, (size, size), reducing_gap=2)


def shrink(picture: Picture, size: int, region: Region = WHOLE) -> Pixels:
    """Return `picture` upright, at the size at which it is kept for a model of `size` pixels.

    Its shorter side becomes `size` or 224, whichever is more, and it is never enlarged.
    """
    side = max(size, _KEPT_SIDE)
    with _decoded(picture, side, "rgb", region) as image:
        scale = min(1, side / min(image.size))
        width, height = (min(round(scale * length), _KEPT_ASPECT * side) for length in image.size)
        return _resize(image, (width, height), reducing_gap=1)


def detach(picture: Picture, size: int, color: Color = "rgb", region: Region = WHOLE) -> Detached:
    """Return a copy that stays as it is when the caller reuses its array or rewrites its file.

    It is the whole picture, with as much detail as `prepare` and `shrink` take from its `region`.
    """
    _check(picture, color)
    if isinstance(picture, VideoFrame):
        return picture
    if isinstance(picture, str | os.PathLike | bytes):
        return read_image(picture)
    if isinstance(picture, np.ndarray):
        return from_array(picture, color, _least(max(size, _KEPT_SIDE), region))
    with _decoded(picture, max(picture.size), color, WHOLE) as image:
        copy = image.copy()
    copy.info = {}  # it is upright already
    return copy


def upright(picture: Picture, color: Color = "rgb") -> Pixels:
    """Return it at its full size, with colours in the order RGB. An array is not copied."""
    _check(picture, color)
    if isinstance(picture, VideoFrame):
        return picture.whole()
    if isinstance(picture, np.ndarray):
        is_reversed = color == "bgr" and picture.ndim == 3
        return picture[..., 2::-1] if is_reversed else picture
    with _decoded(picture, MAX_PIXELS, color, WHOLE) as image:
        return np.asarray(_opaque(image))


def box_of(region: Region, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Return a region's box in a frame of this size, widened to whole pixels."""
    left, top, right, bottom = (
        round(share * side, 6) for share, side in zip(region, size * 2, strict=True)
    )
    return int(left), int(top), math.ceil(right), math.ceil(bottom)


def is_animation(path: Path) -> bool:
    if path.suffix.lower() in _ANIMATED and path.is_file():
        with suppress(ImageError), _opened(path, MAX_PIXELS) as image:
            return bool(getattr(image, "is_animated", False))
    return False


def animation_frames(path: Path) -> Iterator[tuple[Pixels, float]]:
    """Yield each frame, and its seconds."""
    with _opened(path, MAX_PIXELS) as image:
        for frame in ImageSequence.Iterator(image):
            pixels = np.array(_opaque(_cut(_upright(frame), WHOLE)))
            yield pixels, (frame.info.get("duration") or _UNTIMED_MS) / 1000


def read_image(file: str | os.PathLike[str] | bytes) -> bytes:
    """Return an image file's bytes. Any other file is refused by its header, before it is read."""
    if isinstance(file, bytes):
        return file
    with _opened(file, MAX_PIXELS) as image:
        assert image.fp is not None  # it is still unread
        image.fp.seek(0)
        return image.fp.read()


@contextmanager
def _decoded(picture: Picture, side: int, color: Color, region: Region) -> Iterator[Image.Image]:
    """Yield the upright region in RGB or RGBA. It may be reduced, but not below `side`."""
    _check(picture, color)
    if isinstance(picture, VideoFrame):
        picture, color = picture.whole(), "rgb"
    if isinstance(picture, np.ndarray):
        yield _cut(from_array(picture, color, _least(max(side, _KEPT_SIDE), region)), region)
        return
    if isinstance(picture, TiffImageFile) and picture.tile and picture.fp and not picture.tell():
        picture.fp.seek(0)  # it is still unread; see `_opened`
        picture = picture.fp.read()
    if isinstance(picture, Image.Image):
        with _reading():
            yield _cut(_upright(picture), region)
        return
    with _opened(picture, MAX_PIXELS) as image:
        least = _least(side, region)
        image.draft(None, (least, least))  # JPEG decodes straight to 1/2, 1/4 or 1/8 scale
        yield _cut(_upright(image), region)


def _least(side: int, region: Region) -> int:
    """Return the side that a frame needs, for its region to have `side`."""
    return round(side / min(region[2] - region[0], region[3] - region[1]))


def _check(picture: object, color: str) -> None:
    if color not in ("rgb", "bgr"):
        raise InputError(f"color is {color!r}; expected 'rgb' or 'bgr'")
    if isinstance(picture, np.ndarray):
        check_array(picture)
    elif not isinstance(picture, str | os.PathLike | bytes | Image.Image | VideoFrame):
        raise ImageError(
            f"got a {type(picture).__name__}; expected a path, encoded bytes, a PIL image "
            "or a NumPy array"
        )


def size_of(data: bytes, limit: int) -> tuple[int, int]:
    """Read an encoded image's size from its header. Refuse one of over `limit` pixels."""
    with _opened(data, limit) as image:
        return image.size


@contextmanager
def _opened(source: str | os.PathLike[str] | bytes, limit: int) -> Iterator[ImageFile]:
    """Pillow is given a file, never a name: it maps a named TIFF to memory, and turns it wrong."""
    with (
        _reading(limit),
        io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file,
        Image.open(file, formats=_FORMATS) as image,
    ):
        if image.width * image.height > limit:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _reading(limit: int = MAX_PIXELS) -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(
            f"it is damaged, or none of {', '.join(_FORMATS)}; convert others, such as HEIC"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"the image has over {limit // 10**6} megapixels; scale it down") from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise ImageError(f"cannot read the image: {first_line(error)}") from error


def _upright(image: Image.Image) -> Image.Image:
    """Return it in 8 bits. Pillow's own turning also rewrites the EXIF, and fails on odd tags."""
    image.load()  # this turns a TIFF, and drops its tag
    turn = None
    with suppress(Exception):  # with damaged EXIF, viewers show the picture as it is stored
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith(("I", "F")):
        image = _from_deep_grey(image)
    return image if turn is None else image.transpose(turn)


def _from_deep_grey(image: Image.Image) -> Image.Image:
    """Scale what `convert` would clip to white."""
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        kind = "floating-point" if image.mode == "F" else "signed or 32-bit"
        raise ImageError(f"the image has {kind} pixels; save it with 8 or 16 bits")
    tags = getattr(image, "tag_v2", {})
    (bits,) = tags.get(ExifTags.Base.BitsPerSample, (16,))
    grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
    if "transparency" in image.info:
        grey[np.asarray(image) == image.info["transparency"]] = 255
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(~grey if is_inverted else grey)


def encode(pixels: Pixels) -> bytes:
    """Compress pixels for storage, with no metadata and full colour resolution."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _cut(image: Image.Image, region: Region) -> Image.Image:
    if region != WHOLE:
        image = image.crop(box_of(region, image.size))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _resize(image: Image.Image, shape: tuple[int, int], reducing_gap: float) -> Pixels:
    """Whole blocks of pixels are averaged first, down to `reducing_gap` times the `shape`."""
    resized = image.resize(shape, Image.Resampling.BILINEAR, reducing_gap=reducing_gap)
    return np.array(_opaque(resized))


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
