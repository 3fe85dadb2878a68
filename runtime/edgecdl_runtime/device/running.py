"""The model that a device is running: the newest installed one that works."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.device.probation import CRASHES, FAILURES, FRAMES, Watch
from edgecdl_runtime.device.repeats import Repeats
from edgecdl_runtime.device.updates import Loaded, Updates
from edgecdl_runtime.errors import EdgecdlError, InputError
from edgecdl_runtime.frames.images import Picture, Pixels, Region, prepare

_log = logging.getLogger(__name__)
SECONDS_TO_RETRY = 600  # a release that did not load, perhaps for lack of memory
_SECONDS_FAILING = 30  # since the last failure; a server that is not ready gets no frame to try


class Running:
    """`loaded` is replaced whole once its successor is ready, so readers need no lock."""

    def __init__(self, updates: Updates) -> None:
        self.loaded: Loaded | None = None
        self.problems: list[str] = []
        self._updates = updates
        self._stamp: object = None
        self._retry_at = self._give_up_at = 0.0
        self._failed: deque[bool] = deque(maxlen=FRAMES)  # the release's latest frames
        self._failure = "", 0.0  # the last, and when
        self._watch: Watch | None = None  # while the release is on probation
        self._repeats: Repeats | None = None
        self._lock = threading.Lock()

    def get(self) -> Loaded:
        if loaded := self.loaded or self.refresh():
            return loaded
        raise InputError(
            "; ".join(self.problems)
            or "no model is installed; run `edgecdl device sync` or `edgecdl device install BUNDLE`"
        )

    def classify(
        self, pictures: Sequence[Picture], region: Region, places: Sequence[Hashable] | None
    ) -> tuple[Classifier, list[Pixels], list[Prediction]]:
        """A release that keeps failing gives way to the one before, which then answers.

        With the names of their `places`, pictures that have not changed may be passed over.
        """
        loaded, watch = self.get(), self._watch
        pixels = _prepared(pictures, region, loaded.classifier)
        if watch:
            watch.begin_frame()
        try:
            predictions, has_run = self._predict(loaded.classifier, pixels, places)
        except EdgecdlError as error:
            self._failed.append(True)
            self._failure = str(error), time.monotonic()
            with self._lock:
                if self.loaded is loaded and self._failed.count(True) >= FAILURES:
                    self._give_up(loaded.release, str(error), partial(_try, pictures, region))
            if self.loaded is loaded:
                raise
            return self.classify(pictures, region, places)
        if has_run:
            self._failed.append(False)
        if watch and watch.succeed(counts=has_run) and self._watch is watch:
            self._watch = None
        return loaded.classifier, pixels, predictions

    def failure(self) -> str | None:
        """Return why the model fails, while it has failed on all of its latest frames."""
        (cause, when), latest = self._failure, list(self._failed)[-FAILURES:]
        is_failing = sum(latest) == FAILURES and time.monotonic() - when < _SECONDS_FAILING
        return f"the model keeps failing: {cause}" if is_failing else None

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

    def _predict(
        self, classifier: Classifier, pixels: list[Pixels], places: Sequence[Hashable] | None
    ) -> tuple[list[Prediction], bool]:
        """Also return whether the model ran: a repeated answer proves nothing of it."""
        if places is None:
            return classifier.classify(pixels), True
        repeats = self._repeats
        if repeats is None or repeats.classifier is not classifier:
            repeats = self._repeats = Repeats(classifier)
        return repeats.classify(pixels, places)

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


def _prepared(pictures: Sequence[Picture], region: Region, classifier: Classifier) -> list[Pixels]:
    return [prepare(picture, classifier.card.image_size, region=region) for picture in pictures]


def _try(pictures: Sequence[Picture], region: Region, classifier: Classifier) -> None:
    classifier.classify(_prepared(pictures, region, classifier))
