"""Frames from video files, cameras and network streams, through PyAV."""

import logging
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgecdl_runtime.errors import ImageError, InputError, MissingExtraError
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.system.urls import is_url, shown

_log = logging.getLogger(__name__)

_SCHEMES = ("rtsp", "rtsps", "http", "https")
# None of these can name other files, as a playlist does.
_FILE_FORMATS = "mov,avi,matroska,mpeg,mpegts,asf,h264,hevc,mjpeg,jpeg_pipe"
_SILENCE = 10.0  # seconds without data, after which a source counts as lost
_PAUSES = (0.5, 30.0)  # seconds before the first reconnection, doubling up to the second
_POLL = 0.1  # seconds between looks at whether to stop


def is_live(source: str) -> bool:
    return is_url(source) or source.startswith(("/dev/video", "/dev/v4l/"))


def check_scheme(source: str) -> None:
    if is_url(source) and source.partition("://")[0].lower() not in _SCHEMES:
        raise InputError(
            f"{shown(source)} is no camera; its scheme is none of {', '.join(_SCHEMES)}"
        )


def video_frames(path: Path) -> Iterator[Pixels]:
    """Yield every frame of a file that can be read, upright. Damage then raises `ImageError`."""
    av, count, damaged = _av(), 0, 0
    try:
        options = {"format_whitelist": _FILE_FORMATS}
        with _open(f"file:{path}", container_options=options) as video:
            promised, reached = _seconds(video), 0.0
            for frame in _decoded(video):
                if frame is None:
                    damaged += 1
                    continue
                count += 1
                reached = max(reached, (frame.time or 0) + frame.duration * (frame.time_base or 0))
                yield _pixels(frame)
    except (av.FFmpegError, OSError) as error:
        raise ImageError(f"cannot read the video after {count} frames: {error.strerror}") from None
    if not count or 0 < reached < 0.9 * promised:
        raise ImageError(f"cannot read the video after {count} frames: it is cut short")
    if damaged:
        raise ImageError(f"cannot read the video whole: {damaged} damaged frames were skipped")


def live_frames(source: str, stopping: threading.Event) -> Iterator[tuple[int, Pixels]]:
    """Yield the newest frame and its number whenever asked, until `stopping` is set."""
    receiver, taken = _Receiver(source), None
    try:
        while not stopping.is_set():
            if receiver.fresh.wait(_POLL):
                receiver.fresh.clear()
                number, frame = receiver.newest
                if number != taken:
                    taken = number
                    yield number, _pixels(frame)
    finally:
        receiver.stop()


class _Receiver:
    """Decodes every frame as it comes, so that none queues up, and keeps only the last."""

    def __init__(self, source: str) -> None:
        self.newest: tuple[int, Any] = (-1, None)
        self.fresh = threading.Event()
        self._trouble: str | None = None
        _av()  # so that a missing package is an error here, and is not tried again for ever
        self._source, self._stopping = source, threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(1)  # a silent source is not waited for

    def _run(self) -> None:
        """Only changes are logged: a camera may be down for weeks, or give one picture a time."""
        pause = _PAUSES[0]
        while not self._stopping.is_set():
            before = self.newest[0]
            try:
                self._receive()
                cause = "the stream ended"
            except Exception as error:  # noqa: BLE001 - and its full text would quote the URL
                cause = getattr(error, "strerror", None) or type(error).__name__
            pause = _PAUSES[0] if self.newest[0] > before else min(2 * pause, _PAUSES[1])
            if cause != self._trouble and not self._stopping.is_set():
                _log.warning("%s: %s; trying again", shown(self._source), cause)
            self._trouble = cause
            self._stopping.wait(pause)

    def _receive(self) -> None:
        with _open(
            self._source,
            format=None if is_url(self._source) else "v4l2",
            options={"rtsp_transport": "tcp"},  # over UDP, lost packets smear the picture
            timeout=_SILENCE,
        ) as stream:
            for count, frame in enumerate(filter(None, _decoded(stream))):
                if count == 1:
                    _log.info("%s: connected", shown(self._source))
                    self._trouble = None
                if self._stopping.is_set():
                    return
                self.newest = (self.newest[0] + 1, frame)
                self.fresh.set()


def _seconds(container: Any) -> float:
    """Return the length that the header gives the picture, or 0. Its sound may last longer."""
    for stream in container.streams.video[:1]:
        if stream.duration:
            return float(stream.duration * stream.time_base)
    return float(container.duration or 0) / 1e6 if len(container.streams) == 1 else 0


def _decoded(container: Any) -> Iterator[Any]:
    """Yield the frames, and None for each packet that is damaged."""
    for stream in container.streams.video[:1]:
        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except _av().FFmpegError:
                yield None


def _pixels(frame: Any) -> Pixels:
    upright: Pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    return upright


def _open(source: str, **options: Any) -> Any:
    """Before PyAV 19, a tag that is not UTF-8 is an error unless it is told otherwise."""
    av = _av()
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(source, **options, **lenient)


def _av() -> Any:
    try:
        import av
    except ModuleNotFoundError:
        raise MissingExtraError("av", "camera") from None
    return av
