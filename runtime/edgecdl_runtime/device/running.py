"""The model that a device is running: the newest installed one that works."""

import logging
import threading
import time
from collections.abc import Callable

from edgecdl_runtime.device.updates import Loaded, Updates
from edgecdl_runtime.errors import EdgecdlError, InputError

_log = logging.getLogger(__name__)
SECONDS_TO_RETRY = 600  # a release that did not load, perhaps for lack of memory


class Running:
    """`loaded` is replaced whole once its successor is ready, so readers need no lock."""

    def __init__(self, updates: Updates) -> None:
        self.loaded: Loaded | None = None
        self.problems: list[str] = []
        self._updates = updates
        self._stamp: object = None
        self._retry_at = 0.0
        self._lock = threading.Lock()

    def get(self) -> Loaded:
        if loaded := self.loaded or self.refresh():
            return loaded
        raise InputError(
            "; ".join(self.problems)
            or "no model is installed; run `edgecdl device sync` or `edgecdl device install BUNDLE`"
        )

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
            self.loaded, self.problems = change(), []
            return self.loaded

    def _load_newest(self) -> list[str]:
        problems = []
        for release in self._updates.releases():
            try:
                if self.loaded is None or self.loaded.release != release:
                    self.loaded = self._updates.load(self._updates.read(release))
                break
            except (EdgecdlError, OSError) as error:
                problems.append(f"release {release} does not run: {error}")
        if self.loaded:
            for problem in problems:
                _log.warning("%s", problem)
        return problems
