"""When a region's label becomes an event. No I/O.

The window is the shortest run of the latest frames that has `hold_frames` frames and spans
`hold_seconds`. A label has held if it is that of the window's first frame, of its last, and of
three quarters of all. Invariants:

- A label that is seen for less than the window is no event, unless it is `instant`.
- A label that is seen in every frame of a window is the state by the end of it.
- Each run of frames with an `instant` label is an event, at its first frame. Neither an unsure
  frame nor a restart ends a run.
"""

from collections import Counter, deque

from pydantic import Field

from edgecdl_runtime.system.records import Record

_SHARE = 0.75  # so that an odd frame now and then does not put an event off for ever


class Rule(Record):
    hold_seconds: float = Field(default=0.5, ge=0, le=3600)
    hold_frames: int = Field(default=3, ge=1, le=10_000)
    min_confidence: float = Field(default=0, ge=0, le=1)  # a frame below it counts for no label
    instant: list[str] = Field(default_factory=list)


class Holder:
    """One region's state."""

    def __init__(self, rule: Rule, label: str | None = None) -> None:
        self.label, self._rule = label, rule
        self._window: deque[tuple[float, str | None]] = deque()
        self._votes: Counter[str | None] = Counter()
        self._last_sure = label  # the last vote that was for a label

    def see(self, time: float, label: str, confidence: float) -> bool:
        """Return whether this frame is an event. Its label is then the state."""
        vote = label if confidence >= self._rule.min_confidence else None
        before = self._last_sure
        self._last_sure = before if vote is None else vote
        self._add(time, vote)
        if vote in self._rule.instant:
            is_event = vote != before
            self._window.clear()  # the next label holds from here
            self._votes.clear()
        else:
            is_event = vote is not None and vote != self.label and self._has_held(vote)
        if is_event:
            self.label = vote
        return is_event

    def _add(self, time: float, vote: str | None) -> None:
        window, rule = self._window, self._rule
        window.append((time, vote))
        self._votes[vote] += 1
        while len(window) > rule.hold_frames and time - window[1][0] >= rule.hold_seconds:
            self._votes[window.popleft()[1]] -= 1

    def _has_held(self, vote: str) -> bool:
        (start, first), (end, _), count = self._window[0], self._window[-1], len(self._window)
        is_long = count >= self._rule.hold_frames and end - start >= self._rule.hold_seconds
        return is_long and first == vote and self._votes[vote] >= _SHARE * count
