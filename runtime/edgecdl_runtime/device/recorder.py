"""Carry classified frames to the buffer, off the caller's thread.

Choosing happens in memory, and only what is still chosen at a commit is written. A caller never
waits for the disk, and no failure of it reaches one.
"""

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from itertools import groupby

from edgecdl_runtime.device.allowance import seconds_to_earn
from edgecdl_runtime.device.buffer import ROUTINE, Buffer, commit_bytes
from edgecdl_runtime.device.frame_filter import Classified, FrameFilter
from edgecdl_runtime.device.selection import Selection
from edgecdl_runtime.device.settings import MIB
from edgecdl_runtime.device.tables import Contents
from edgecdl_runtime.errors import EdgecdlError, first_line
from edgecdl_runtime.statistics.drift import drift
from edgecdl_runtime.statistics.summary import Statistics, joined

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
        self._filters: dict[str, FrameFilter] = {}  # by camera, as are the three after the next
        self._selection = Selection(buffer.settings)
        self._whole: dict[str, Statistics] = {}  # the buffer's, and then the unsaved ones
        self._unsaved: dict[str, Statistics] = {}
        self._frames, self._backend = Counter[str](), ""  # that are not counted yet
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
            self.sift()

    def tick(self) -> None:
        self.sift()
        if (unsaved := dict(self._unsaved)) and time.monotonic() >= self._due:
            self.commit()
            affordable = seconds_to_earn(commit_bytes(unsaved), self._buffer.settings)
            self._pause = min(2 * self._pause, max(_LONGEST_PAUSE, affordable / _ROUTINE_SHARE))
            self._due = time.monotonic() + self._pause

    def commit(self, share: float = ROUTINE) -> None:
        """Write what has been gathered. If that fails, it stays in memory for the next time."""
        self.sift()
        with self._committing:
            with self._sifting:
                statistics, frames = self._unsaved, self._frames
                offered = self._selection.unwritten()
                self._unsaved, self._frames = {}, Counter()
            if not statistics:
                return
            try:
                done = self._buffer.add(offered, statistics, frames, self._backend, share)
                self.problem = None
            except (EdgecdlError, OSError) as error:
                done = None
                self._note(error)
            with self._sifting:
                if not (done and done.with_statistics):
                    self._unsaved = joined(self._unsaved, statistics)
                if done:
                    self._follow(done.contents, {sample.key for sample in offered})
                else:
                    self._frames += frames

    def sift(self) -> None:
        with self._sifting:
            cameras = defaultdict(list)
            for frame in [self._waiting.popleft() for _ in range(len(self._waiting))]:
                cameras[frame.camera].append(frame)
            for frames in cameras.values():
                for _, group in groupby(frames, lambda frame: frame.classifier):
                    run = list(group)
                    for start in range(0, len(run), _BATCH):
                        self._sift_batch(run[start : start + _BATCH])

    def _sift_batch(self, frames: list[Classified]) -> None:
        card, camera = frames[0].classifier.card, frames[0].camera
        if camera not in self._filters or self._filters[camera].card is not card:
            own = (sample for sample in self._selection.samples if sample.claim.camera == camera)
            self._filters[camera] = FrameFilter(card, own)
        earlier = self._whole.get(camera)
        recent = earlier.recent if earlier and earlier.model == card.gmm.model else None
        batch = self._filters[camera].sift(frames, self._selection, recent)
        self._whole[camera] = whole = batch.after(earlier)
        batch = batch.model_copy(update={"peak": drift(whole.recent, card.gmm, card.covariance)})
        self._unsaved[camera] = batch.after(self._unsaved.get(camera))
        self._frames[camera] += len(frames)
        self._backend = frames[0].classifier.backend.name

    def _follow(self, contents: Contents, settled: set[bytes]) -> None:
        """Take the buffer's word for what it holds: other processes write to it too."""
        later = [sample for sample in self._selection.unwritten() if sample.key not in settled]
        self._selection = Selection(self._buffer.settings, contents.samples)
        for sample in later:
            self._selection.offer(sample)
        self._whole = joined(self._unsaved, contents.statistics)

    def _note(self, error: Exception) -> None:
        if (problem := first_line(error)) != self.problem:
            _log.warning("%s; frames are still classified", problem)
        self.problem = problem
