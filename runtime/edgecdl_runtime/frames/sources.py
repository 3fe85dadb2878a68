"""Any source of frames: a folder, an image, a video, a camera, a stream or a pipeline."""

import os
import re
import threading
from pathlib import Path
from typing import Protocol

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.capture import Capture, elements, is_captured
from edgecdl_runtime.frames.files import Frame, frames_of
from edgecdl_runtime.frames.folders import VIDEO_SUFFIXES, find_images
from edgecdl_runtime.frames.live import Receiver
from edgecdl_runtime.system.urls import PIPELINE, is_url, url_fault

_SCHEMES = ("rtsp", "rtsps", "http", "https")


class Source(Protocol):
    ended: bool

    def take(self) -> Frame | None:
        """Return the next frame, or at once None if there is none yet."""

    def is_up(self) -> bool: ...
    def is_stuck(self) -> bool: ...
    def problem(self) -> str | None: ...
    def close(self) -> None: ...


def is_live(source: str) -> bool:
    return is_url(source) or is_captured(source)


def check_source(source: str) -> None:
    """A camera need not be there yet. A mistyped URL is not repeated, as it may hold a password."""
    if source.startswith(PIPELINE):
        elements(source)
    elif is_url(source):
        anonymous = re.sub(
            r"(?<=://)[^/?#]*@", "", source, count=1
        )  # FFmpeg takes more in a password
        if fault := url_fault(anonymous, _SCHEMES):
            raise InputError(f"the camera's URL is wrong: {fault}")
    elif not is_live(source) and not os.path.exists(source):  # noqa: PTH110 - it takes any text
        name = "the source" if re.search("[:@]", source) else source
        raise InputError(
            f"{name} does not exist; name a folder, a file, a camera, an rtsp:// URL or a "
            f"{PIPELINE} pipeline"
        )


def open_source(
    source: str, capture: Capture, wake: threading.Event, backlog: int = 1, prefix: str = ""
) -> Source:
    """A live one sets `wake` at each frame, and keeps its newest `backlog` frames.

    Its lines in the log begin with `prefix`.
    """
    check_source(source)
    if is_live(source):
        return Receiver(source, capture, wake, backlog, prefix)
    return Files(sorted(find_images(Path(source), VIDEO_SUFFIXES), key=_as_counted))


def _as_counted(path: Path) -> list[list[str | int]]:
    """Events need frames in order, so 9.jpg comes before 10.jpg."""
    words = (re.split(r"([0-9]+)", part) for part in path.parts)
    return [[int(word) if n % 2 else word for n, word in enumerate(own)] for own in words]


class Files:
    """Every frame of some files. With a `failure`, it stands in for a source that did not open."""

    def __init__(self, files: list[Path], failure: str | None = None) -> None:
        self.ended, self._failure = False, failure
        self._frames = (frame for file in files for frame in frames_of(file))

    def take(self) -> Frame | None:
        frame = next(self._frames, None)
        self.ended = frame is None
        return frame

    def is_up(self) -> bool:
        return not self.ended

    def is_stuck(self) -> bool:
        return False

    def problem(self) -> str | None:
        return self._failure

    def close(self) -> None:
        self._frames.close()
