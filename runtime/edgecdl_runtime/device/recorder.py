"""Carry classified frames to the buffer, off the caller's thread.

Choosing happens in memory, and only what is still chosen at a commit is written. A caller never
waits for the disk, and no failure of it reaches one.
"""

import logging
import threading
import time
from collections import deque
from itertools import groupby

from edgecdl_runtime.device.allowance import seconds_to_earn
from edgecdl_runtime.device.buffer import ROUTINE, Buffer, Contents, commit_bytes
from edgecdl_runtime.device.frame_filter import Classified, FrameFilter
from edgecdl_runtime.device.selection import Selection
from edgecdl_runtime.device.settings import MIB
from edgecdl_runtime.errors import EdgecdlError, first_line
from edgecdl_runtime.statistics.drift import drift
from edgecdl_runtime.statistics.summary import Statistics

_log = logging.getLogger(__name__)

_BATCH = 32  # frames sifted together; drift is judged after each batch
_MAX_WAITING = 128  # past it the caller sifts, so that no frame goes uncounted
_MAX_WAITING_BYTES = 48 * MIB  # likewise
_FIRST_PAUSE = 1.0  # seconds between commits; it then doubles
_LONGEST_PAUSE = 30.0  # unless the allowance needs a longer one
_ROUTINE_SHARE = 0.25  # of the allowance, that commits take in a long run


class Recorder:
    def __init__(self, buffer: Buffer) -> None:
        self.problem: str | None = None  # why the last commit failed
        self._buffer = buffer
        self._waiting: deque[Classified] = deque()
        self._sifting, self._committing = threading.Lock(), threading.Lock()
        self._filter: FrameFilter | None = None
        self._selection = Selection(buffer.settings)
        self._whole: Statistics | None = None  # the buffer's, and then the unsaved ones
        self._unsaved: Statistics | None = None
        self._frames, self._backend = 0, ""  # of the unsaved ones
        self._pause, self._due = _FIRST_PAUSE, 0.0

    def resume(self) -> None:
        """Start from what the buffer holds."""
        self._due = time.monotonic() + self._pause
        try:
            contents = self._buffer.contents()
        except (EdgecdlError, OSError) as error:
            self._note(error)
        else:
            with self._sifting:
                self._follow(contents, set())

    def offer(self, frame: Classified) -> None:
        self._waiting.append(frame)
        count = len(self._waiting)
        if count >= _MAX_WAITING or count * frame.memory >= _MAX_WAITING_BYTES:
            self._sift()

    def tick(self) -> None:
        self._sift()
        if (unsaved := self._unsaved) and time.monotonic() >= self._due:
            self.commit()
            affordable = seconds_to_earn(commit_bytes(unsaved), self._buffer.settings)
            self._pause = min(2 * self._pause, max(_LONGEST_PAUSE, affordable / _ROUTINE_SHARE))
            self._due = time.monotonic() + self._pause

    def commit(self, share: float = ROUTINE) -> None:
        """Write what has been gathered. If that fails, it stays in memory for the next time."""
        self._sift()
        with self._committing:
            with self._sifting:
                statistics, frames = self._unsaved, self._frames
                offered = self._selection.unwritten()
                self._unsaved, self._frames = None, 0
            if statistics is None:
                return
            try:
                done = self._buffer.add(offered, statistics, frames, self._backend, share)
                self.problem = None
            except (EdgecdlError, OSError) as error:
                done = None
                self._note(error)
            with self._sifting:
                if not (done and done.with_statistics):
                    self._unsaved = self._unsaved.after(statistics) if self._unsaved else statistics
                if done:
                    self._follow(done.contents, {sample.key for sample in offered})
                else:
                    self._frames += frames

    def _sift(self) -> None:
        with self._sifting:
            frames = [self._waiting.popleft() for _ in range(len(self._waiting))]
            for _, group in groupby(frames, lambda frame: frame.classifier):
                run = list(group)
                for start in range(0, len(run), _BATCH):
                    self._sift_batch(run[start : start + _BATCH])

    def _sift_batch(self, frames: list[Classified]) -> None:
        card = frames[0].classifier.card
        if self._filter is None or self._filter.card is not card:
            self._filter = FrameFilter(card, self._selection.samples)
        earlier = self._whole if self._whole and self._whole.model == card.gmm.model else None
        batch = self._filter.sift(frames, self._selection, earlier.recent if earlier else None)
        self._whole = batch.after(earlier)
        batch = batch.model_copy(
            update={"peak": drift(self._whole.recent, card.gmm, card.covariance)}
        )
        self._unsaved = batch.after(self._unsaved)
        self._frames, self._backend = self._frames + len(frames), frames[0].classifier.backend.name

    def _follow(self, contents: Contents, settled: set[bytes]) -> None:
        """Take the buffer's word for what it holds: other processes write to it too."""
        later = [sample for sample in self._selection.unwritten() if sample.key not in settled]
        self._selection = Selection(self._buffer.settings, contents.samples)
        for sample in later:
            self._selection.offer(sample)
        saved = contents.statistics
        self._whole = self._unsaved.after(saved) if self._unsaved else saved

    def _note(self, error: Exception) -> None:
        if (problem := first_line(error)) != self.problem:
            _log.warning("%s; frames are still classified", problem)
        self.problem = problem
