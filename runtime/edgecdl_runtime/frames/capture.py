"""Read a V4L2 camera or a GStreamer pipeline through a child process.

A driver can block for ever, and its buffers vanish with an unplug. A child can be killed, and its
crash is its own. It writes YUV4MPEG to a pipe, so no frame points into the driver's memory.
"""

import os
import re
import shlex
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.video import open_container
from edgecdl_runtime.system.records import Record
from edgecdl_runtime.system.urls import PIPELINE

GSTREAMER = "gst-launch-1.0"
_TO_PIPE = "! videoconvert ! video/x-raw,format=I420,colorimetry=bt601 ! y4menc ! fdsink"
_SECRETS = re.compile(r"://|pw|pass|key|token", re.IGNORECASE)  # which its errors might quote
_POLL = 0.1  # seconds


class Capture(Record):
    """What is asked of a camera. None leaves the choice to it."""

    format: str | None = Field(default=None, pattern="^[a-z0-9_]{1,32}$")
    size: str | None = Field(default=None, pattern=r"^[1-9]\d{0,4}x[1-9]\d{0,4}$")
    rate: float | None = Field(default=None, gt=0, le=1000)  # frames a second, at most


class CaptureError(Exception):
    """Why the child gave no more frames. It holds no secret."""


def is_v4l2(source: str) -> bool:
    return source.startswith(("/dev/video", "/dev/v4l/"))


def is_captured(source: str) -> bool:
    return is_v4l2(source) or source.startswith(PIPELINE)


def elements(source: str) -> list[str]:
    """Split a pipeline as a shell would. No shell runs it."""
    with suppress(ValueError):
        if (words := shlex.split(source.removeprefix(PIPELINE))) and words[0][:1].isalpha():
            return words
    raise InputError(f"the pipeline is empty or has an open quote; write {PIPELINE}ELEMENT ! …")


@contextmanager
def captured(source: str, capture: Capture, should_end: Callable[[], bool]) -> Iterator[Any]:
    """Yield the child's frames as a container. It is killed once `should_end` is true."""
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb"):
            child = _start(source, capture, writer)
        errors: deque[str] = deque(maxlen=20)
        listener = threading.Thread(target=errors.extend, args=[child.stderr], daemon=True)
        listener.start()
        threading.Thread(target=_kill_when, args=(child, should_end), daemon=True).start()
        try:
            with open_container(f"pipe:{reader}", format="yuv4mpegpipe") as container:
                yield container
        finally:
            listener.join(1)  # a child that fails says why first
            child.kill()
            raise CaptureError(_cause(source, list(errors), child.poll()))


def _start(source: str, capture: Capture, pipe: int) -> subprocess.Popen[str]:
    if is_v4l2(source):
        asked = {
            "input_format": capture.format,
            "video_size": capture.size,
            "framerate": capture.rate,
        }
        options = [f"{key}={value}" for key, value in asked.items() if value]
        script = str(Path(__file__).with_name("v4l2.py"))
        command = [sys.executable, script, source, str(pipe), *options]
    else:
        command = [GSTREAMER, "-q", *elements(source), *_TO_PIPE.split(), f"fd={pipe}"]
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # NVIDIA's elements chat there
            stderr=subprocess.PIPE,
            errors="replace",
            pass_fds=[pipe],
            start_new_session=True,  # Ctrl-C is the parent's; without it the pipe breaks
        )
    except FileNotFoundError:
        raise CaptureError(f"{GSTREAMER} is not installed") from None


def _kill_when(child: subprocess.Popen[str], should_end: Callable[[], bool]) -> None:
    while not should_end():
        with suppress(subprocess.TimeoutExpired):
            child.wait(_POLL)
            return
    child.kill()
    child.wait()


def _cause(source: str, errors: list[str], code: int | None) -> str:
    told = (line for line in errors if line.startswith(("ERROR: ", "WARNING: erroneous")))
    if (line := next(told, None)) and ("no element" in line or not _SECRETS.search(source)):
        return line.partition(": ")[2].strip()
    return "the stream ended" if code == 0 else "it failed, or sent no frame in time"
