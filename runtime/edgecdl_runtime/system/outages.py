"""Pace the attempts to reach something that is down, and log only what changes."""

import logging
import time

_log = logging.getLogger(__name__)
_SHORTEST, _LONGEST = 0.5, 30.0  # seconds between attempts
_SHARE = 0.1  # of the outage so far, that the next attempt waits


class Outage:
    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix  # of its lines in the log
        self.cause: str | None = None
        self._since = 0.0

    def note(self, cause: str) -> float:
        """Return the seconds to wait."""
        if self.cause is None:
            self._since = time.monotonic()
        if cause != self.cause:
            _log.warning("%s%s; trying again", self.prefix, cause)
        self.cause = cause
        return min(max(_SHARE * (time.monotonic() - self._since), _SHORTEST), _LONGEST)

    def end(self) -> None:
        self.cause = None
