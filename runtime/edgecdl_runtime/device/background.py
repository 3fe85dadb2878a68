"""A thread that does one thing again and again."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger(__name__)
_SECONDS_TO_STOP = 5


class Repeater:
    def __init__(self, action: Callable[[], object], seconds: float) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(action, seconds), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Wait a little for the action to end; building an engine may take minutes."""
        self._stopping.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_SECONDS_TO_STOP)

    def _run(self, action: Callable[[], object], seconds: float) -> None:
        while not self._stopping.wait(seconds):
            try:
                action()
            except Exception:  # noqa: BLE001 - nobody is there to start it again
                _log.exception("a background task failed, and will be tried again")
