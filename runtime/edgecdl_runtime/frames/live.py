"""Receive a live source in a thread of its own, and reconnect for as long as it takes."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from edgecdl_runtime.errors import ImageError
from edgecdl_runtime.frames.capture import Capture, CaptureError, captured, is_captured
from edgecdl_runtime.frames.files import Frame
from edgecdl_runtime.frames.video import decoded, open_container
from edgecdl_runtime.frames.yuv import VideoFrame, load_av
from edgecdl_runtime.system.outages import Outage
from edgecdl_runtime.system.urls import shown

_log = logging.getLogger(__name__)

SILENCE = 10.0  # seconds without a frame, after which a source counts as lost
_GRACE = 3.0  # seconds; a source that gives one picture for each connection is not down
_STUCK = 180.0  # seconds in which its thread has neither had a frame nor tried again
_BEHIND = 60.0  # seconds for which a skipped frame is reported
_OPTIONS = {
    "rtsp_transport": "tcp",  # over UDP, lost packets smear the picture
    "fpsprobesize": "0",  # these two would keep the first frame back for seconds
    "analyzeduration": "500000",
}


class Receiver:
    """It decodes every frame as it comes, so that none queues up, and keeps the last `backlog`."""

    ended = False

    def __init__(
        self, source: str, capture: Capture, wake: threading.Event, backlog: int, prefix: str
    ) -> None:
        load_av()  # so that a missing package is an error here, and is not tried again for ever
        self._source, self._capture, self._wake = source, capture, wake
        self._frames: deque[tuple[int, float, Any]] = deque(maxlen=backlog)
        self._outage, self._stopping, self._count = Outage(prefix), threading.Event(), 0
        self._beat = self._taken = time.monotonic()
        self._received = self._due = self._skipped = -float("inf")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def take(self) -> Frame | None:
        if not self._frames:
            return None
        number, received, frame = self._frames.popleft()
        seconds, self._taken = received - self._taken, received
        return Frame(shown(self._source), number, VideoFrame(frame), seconds)

    def is_up(self) -> bool:
        return time.monotonic() - self._received < (_GRACE if self._outage.cause else SILENCE)

    def is_stuck(self) -> bool:
        return time.monotonic() - self._beat > _STUCK

    def problem(self) -> str | None:
        if not self.is_up():
            return self._outage.cause
        if self._frames.maxlen != 1 and time.monotonic() - self._skipped < _BEHIND:
            return "frames come faster than they are classified, so a brief label may be missed"
        return None

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(1)  # a silent source is not waited for

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._beat = time.monotonic()
            try:
                self._receive()
                cause = "it sends no frames" if self._should_end() else "the stream ended"
            except (CaptureError, ImageError) as error:
                cause = str(error)
            except Exception as error:  # noqa: BLE001 - and its full text would quote the URL
                cause = getattr(error, "strerror", None) or type(error).__name__
            if not self._stopping.is_set():
                pause = self._outage.note(f"{shown(self._source)}: {cause}")
                self._stopping.wait(min(pause, time.monotonic() - self._received + 0.5))

    def _receive(self) -> None:
        with self._opened() as stream:
            self._beat = time.monotonic()
            for count, frame in enumerate(filter(None, decoded(stream, self._should_end))):
                if count == 1:
                    _log.info("%s%s: connected", self._outage.prefix, shown(self._source))
                    self._outage.end()
                self._keep(frame)

    def _keep(self, frame: Any) -> None:
        self._beat = self._received = now = time.monotonic()
        if now >= self._due:
            period = 1 / self._capture.rate if self._capture.rate else 0
            self._due = max(self._due, now - period / 2) + period  # frames come early and late
            if len(self._frames) == self._frames.maxlen:
                self._skipped = now
            self._frames.append((self._count, now, frame))
            self._wake.set()
        self._count += 1

    def _should_end(self) -> bool:
        return self._stopping.is_set() or time.monotonic() - self._beat > SILENCE

    def _opened(self) -> AbstractContextManager[Any]:
        if is_captured(self._source):
            return captured(self._source, self._capture, self._should_end)
        return _streamed(self._source)


@contextmanager
def _streamed(url: str) -> Iterator[Any]:
    """FFmpeg does not recognise MJPEG that begins with no boundary, but reads it if it is told."""
    try:
        container = open_container(url, options=dict(_OPTIONS), timeout=SILENCE)
    except load_av().InvalidDataError:
        if not url.lower().startswith("http"):
            raise
        container = open_container(url, format="mjpeg", options=dict(_OPTIONS), timeout=SILENCE)
    with container:
        yield container
