"""The model that a device is running: the newest installed one that works."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.device.probation import CRASHES, FAILURES, FRAMES, Watch
from edgecdl_runtime.device.updates import Loaded, Updates
from edgecdl_runtime.errors import EdgecdlError, InputError
from edgecdl_runtime.frames.images import Picture, Pixels, Region, prepare

_log = logging.getLogger(__name__)
SECONDS_TO_RETRY = 600  # a release that did not load, perhaps for lack of memory


class Running:
    """`loaded` is replaced whole once its successor is ready, so readers need no lock."""

    def __init__(self, updates: Updates) -> None:
        self.loaded: Loaded | None = None
        self.problems: list[str] = []
        self._updates = updates
        self._stamp: object = None
        self._retry_at = self._give_up_at = 0.0
        self._failed: deque[bool] = deque(maxlen=FRAMES)  # the release's latest frames
        self._watch: Watch | None = None  # while the release is on probation
        self._lock = threading.Lock()

    def get(self) -> Loaded:
        if loaded := self.loaded or self.refresh():
            return loaded
        raise InputError(
            "; ".join(self.problems)
            or "no model is installed; run `edgecdl device sync` or `edgecdl device install BUNDLE`"
        )

    def classify(self, picture: Picture, region: Region) -> tuple[Classifier, Pixels, Prediction]:
        """A release that keeps failing gives way to the one before, which then answers."""
        loaded, watch = self.get(), self._watch
        pixels = prepare(picture, loaded.classifier.card.image_size, region=region)
        if watch:
            watch.begin_frame()
        try:
            prediction = loaded.classifier.classify(pixels)
        except EdgecdlError as error:
            self._failed.append(True)
            with self._lock:
                if self.loaded is loaded and self._failed.count(True) >= FAILURES:
                    self._give_up(loaded.release, str(error), partial(_try, picture, region))
            if self.loaded is loaded:
                raise
            return self.classify(picture, region)
        self._failed.append(False)
        if watch and watch.succeed() and self._watch is watch:
            self._watch = None
        return loaded.classifier, pixels, prediction

    def refresh(self) -> Loaded | None:
        """Take up what another process has installed or rolled back to."""
        with self._lock:
            stamp = self._updates.stamp()
            retry = self.problems and time.monotonic() >= self._retry_at
            if stamp != self._stamp or self.loaded is None or retry:
                self._stamp, self.problems = stamp, self._load_newest()
                self._retry_at = time.monotonic() + SECONDS_TO_RETRY
            return self.loaded

    def switch(self, change: Callable[[], Loaded]) -> Loaded:
        """Run what `change` installs, without loading it a second time."""
        with self._lock:
            loaded, self.problems = self._run(change()), []
            return loaded

    def _run(self, loaded: Loaded) -> Loaded:
        self._failed.clear()
        self._watch = self._updates.probation.watch(loaded.release)
        self.loaded = loaded
        return loaded

    def _give_up(self, release: int, failure: str, check: Callable[[Classifier], object]) -> None:
        """Loading the earlier release is slow, so it is not tried for every frame."""
        if time.monotonic() >= self._give_up_at:
            try:
                self._run(self._updates.give_up(release, failure, check))
                _log.warning("%s", self._updates.failure())
            except (EdgecdlError, OSError) as error:
                self._give_up_at = time.monotonic() + SECONDS_TO_RETRY
                _log.warning("release %d keeps failing, but stays: %s", release, error)

    def _load_newest(self) -> list[str]:
        for newest in self._updates.releases()[:1]:
            if self._updates.probation.crashes(newest) >= CRASHES:
                self._give_up(newest, f"the program ended in it {CRASHES} times", lambda _: None)
        problems = []
        for release in self._updates.releases():
            try:
                if self.loaded is None or self.loaded.release != release:
                    self._run(self._updates.load(self._updates.read(release)))
                break
            except (EdgecdlError, OSError) as error:
                problems.append(f"release {release} does not run: {error}")
        if self.loaded:
            for problem in problems:
                _log.warning("%s", problem)
        return problems


def _try(picture: Picture, region: Region, classifier: Classifier) -> Prediction:
    return classifier.classify(prepare(picture, classifier.card.image_size, region=region))
