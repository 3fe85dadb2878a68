"""One run of pictures from any source: a folder, an image, a video, a camera or a stream."""

import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from edgecdl_runtime.errors import ImageError, InputError, MissingExtraError
from edgecdl_runtime.frames.folders import VIDEO_SUFFIXES, find_images, is_video
from edgecdl_runtime.frames.images import Picture
from edgecdl_runtime.frames.video import check_scheme, is_live, live_frames, video_frames
from edgecdl_runtime.system.urls import shown


@dataclass(frozen=True)
class Frame:
    path: str  # with no password
    number: int | None  # from 0, in a video or a stream; a gap shows frames that were skipped
    picture: Picture | ImageError


def check_source(source: str) -> None:
    """A camera need not be there yet. A mistyped URL is not repeated, as it may hold a password."""
    check_scheme(source)
    if not is_live(source) and not os.path.exists(source):  # noqa: PTH110 - it takes any text
        name = "the source" if re.search("[:@]", source) else source
        raise InputError(
            f"{name} does not exist; name a folder, a file, a camera or an rtsp:// URL"
        )


def read_frames(source: str, stopping: threading.Event) -> Iterator[Frame]:
    check_source(source)
    if is_live(source):
        return (Frame(shown(source), *frame) for frame in live_frames(source, stopping))
    files = find_images(Path(source), VIDEO_SUFFIXES)
    found = (frame for file in files for frame in frames_of(file))
    return takewhile(lambda _: not stopping.is_set(), found)


def frames_of(file: Path) -> Iterator[Frame]:
    if not is_video(file):
        yield Frame(str(file), None, file)
        return
    try:
        yield from (Frame(str(file), *frame) for frame in enumerate(video_frames(file)))
    except (ImageError, MissingExtraError) as error:
        yield Frame(str(file), None, ImageError(str(error)))
