"""Decode each picture once, on all cores."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from edgecdl.data.pictures import Forms, Pictures
from edgecdl_runtime.errors import ImageError, InputError
from edgecdl_runtime.frames.files import timed_frames
from edgecdl_runtime.frames.images import Pixels, prepare, read_image, upright
from edgecdl_runtime.frames.thumbnails import Gallery, is_blank, thumbnail
from edgecdl_runtime.system.cores import usable_cores

_log = logging.getLogger(__name__)
_CHUNK = 256  # pictures in memory at a time
_MOST_THREADS = 16
_VIDEO_FRAMES = 1000  # the most that one video gives

_Tag = TypeVar("_Tag")
Encoded = Path | bytes | Pixels | Forms | ImageError  # or what decoding it has given already


def decode(
    pictures: Iterable[tuple[str, Encoded, _Tag]], into: Pictures, *, keep: bool
) -> tuple[list[tuple[int, _Tag]], int]:
    """Take (name, picture, tag). Return the readable ones' keys and tags, and the others' number.

    Those that cannot be read are logged. With `keep`, each is also made ready for the library.
    """

    def attempt(named: tuple[str, Encoded, _Tag]) -> Forms | ImageError:
        picture = named[1]
        if isinstance(picture, Forms | ImageError):
            return picture
        try:
            return Forms.of(
                picture if isinstance(picture, np.ndarray) else read_image(picture),
                into.size,
                keep=keep,
            )
        except ImageError as error:
            return error

    found, unreadable = [], []
    remaining = iter(tqdm(pictures, "decoding", unit="image", leave=False, disable=None))
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        while chunk := list(islice(remaining, _CHUNK)):
            for (name, _, tag), result in zip(chunk, pool.map(attempt, chunk), strict=True):
                if isinstance(result, ImageError):
                    unreadable.append(f"{name}: {result}")
                else:
                    into.add(result)
                    found.append((result.key, tag))
    if not found:
        cause = unreadable[0] if unreadable else "the packs or videos hold none"
        raise InputError(f"there is no readable image ({cause}); check the files")
    for problem in unreadable:
        _log.warning("skipped %s", problem)
    return found, len(unreadable)


def distinct_frames(video: Path, size: int) -> Iterator[Forms | ImageError]:
    """Yield a video's distinct frames, spread evenly over it if it has too many."""
    seen, kept, stride = Gallery(_VIDEO_FRAMES), [], 1
    try:
        for number, (frame, _) in enumerate(timed_frames(video)):
            if number % stride or is_blank(pixels := prepare(frame, size)):
                continue
            if seen.admit(thumbnail(pixels)):
                kept.append(Forms.of(upright(frame), size, keep=True))
            if len(kept) > _VIDEO_FRAMES:
                kept, stride = kept[::2], 2 * stride
    except ImageError as error:
        yield error
    yield from kept
