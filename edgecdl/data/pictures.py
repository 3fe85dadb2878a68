"""The forms in which an image is held, and a round's cache of them. Needs no torch."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from edgecdl.data.disk_cache import DiskCache
from edgecdl_runtime.frames.images import Pixels, encode, prepare, shrink
from edgecdl_runtime.frames.thumbnails import CELLS, thumbnail

_JPEG_END = b"\xff\xd9"
_CELL = "<i2"


def fingerprint(data: bytes) -> int:
    """Return a hash from 0 up to 2**63. That of an image's prepared pixels is its key."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big") >> 1


@dataclass(frozen=True)
class Forms:
    """One image: as the model sees it, as duplicates are found by, and as the library keeps it."""

    key: int
    pixels: Pixels
    thumbnail: bytes
    file: bytes | None

    @classmethod
    def of(cls, picture: bytes | Pixels, size: int, *, keep: bool) -> "Forms":
        # An array takes the way of its lossless file, so that both have one key.
        pixels = prepare(picture if isinstance(picture, bytes) else Image.fromarray(picture), size)
        cells = thumbnail(pixels).astype(_CELL).tobytes()
        file = _compress(picture, size) if keep else None
        return cls(fingerprint(pixels.tobytes()), pixels, cells, file)


def _compress(picture: bytes | Pixels, size: int) -> bytes:
    """Return a file with no metadata. One that is small enough loses nothing that it had."""
    pixels = shrink(picture, size)
    if not isinstance(picture, bytes):
        return png(pixels) if pixels.shape[:2] == picture.shape[:2] else encode(pixels)
    with Image.open(io.BytesIO(picture)) as original:
        if original.width * original.height > len(pixels) * len(pixels[0]):
            return encode(pixels)
        is_bare = isinstance(original, JpegImageFile) and all(
            data.startswith(b"JFIF") for _, data in original.applist
        )
    return picture if is_bare and picture.find(_JPEG_END) == len(picture) - 2 else png(pixels)


def png(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


class Stored(Protocol):
    """Where the images that a project has already are read from."""

    def files(self, keys: Sequence[int]) -> list[bytes]: ...
    def thumbnails(self, keys: Sequence[int]) -> list[bytes]: ...
    def embeddings(self, keys: Sequence[int], teacher: str) -> dict[int, bytes]: ...


class Pictures:
    """Images by key: new ones, and those of the library, each decoded when first needed."""

    def __init__(self, size: int, scratch: Path | None, library: Stored) -> None:
        self.size, self._library = size, library
        self._pixels, self._thumbnails, self._files = (DiskCache(scratch) for _ in range(3))
        self.new_embeddings: dict[int, tuple[str, bytes]] = {}  # each with its teacher's identity

    def add(self, forms: Forms) -> None:
        if forms.key not in self._thumbnails:
            self._pixels[forms.key] = forms.pixels.tobytes()
            self._thumbnails[forms.key] = forms.thumbnail
            if forms.file:
                self._files[forms.key] = forms.file

    def new_file(self, key: int) -> tuple[bytes, bytes] | None:
        """Return the file and the thumbnail of an image that was added to be kept."""
        return (self._files[key], self._thumbnails[key]) if key in self._files else None

    def file(self, key: int) -> bytes:
        return self._files[key] if key in self._files else self._library.files([key])[0]

    def embeddings(self, keys: Sequence[int], teacher: str) -> dict[int, bytes]:
        """Return those that this teacher has made already."""
        new = {key: data for key, (by, data) in self.new_embeddings.items() if by == teacher}
        return self._library.embeddings(keys, teacher) | new

    def pixels(self, keys: Sequence[int]) -> Pixels:
        missing = list({key for key in keys if key not in self._pixels})
        for key, file in zip(missing, self._library.files(missing), strict=True):
            self._pixels[key] = prepare(file, self.size).tobytes()
        data = bytearray().join(self._pixels[key] for key in keys)
        return np.frombuffer(data, np.uint8).reshape(-1, self.size, self.size, 3)

    def thumbnails(self, keys: Sequence[int]) -> NDArray[np.int16]:
        missing = [key for key in keys if key not in self._thumbnails]
        stored = dict(zip(missing, self._library.thumbnails(missing), strict=True))
        data = b"".join(stored.get(key) or self._thumbnails[key] for key in keys)
        return np.frombuffer(data, _CELL).reshape(-1, CELLS)
