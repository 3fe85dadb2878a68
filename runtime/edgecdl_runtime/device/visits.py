"""Which frames belong to one visit or burst, so that the host keeps them together. No I/O.

A visit is a run of frames in which each is new and follows on from the one before. It ends when the
picture cuts to another, returns to one seen before, such as the empty scene, or stops changing.
"""

import secrets

import numpy as np

from edgecdl_runtime.frames.thumbnails import COLOURS, TOLERANCE, Thumbnail

_PAUSE = 10.0  # seconds with no change, which end a visit
_LONGEST = 300.0  # seconds; a scene that never rests must not be one visit for ever


class Visits:
    def __init__(self) -> None:
        self._name = ""
        self._began = self._changed = -np.inf  # seconds of uptime

    def of(self, cells: Thumbnail, before: Thumbnail, uptime: float, *, is_new: bool) -> str:
        """Return the visit of a frame that differs from the one `before`."""
        is_cut = np.median(np.abs(cells - before)[:COLOURS]) > TOLERANCE
        is_late = uptime - self._changed > _PAUSE or uptime - self._began > _LONGEST
        if is_cut or is_late or not is_new:
            self._name, self._began = secrets.token_hex(8), uptime
        self._changed = uptime
        return self._name

    def end(self) -> None:
        self._changed = -np.inf
