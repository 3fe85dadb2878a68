"""A device's latest events. The log is also the queue of each way out.

Events are added in memory, so no prediction waits for the disk. They are appended to a file a
moment later, with no sync, which spares the flash. One process writes at a time.
"""

import os
import secrets
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field, ValidationError

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.system.files import rename, write_atomically
from edgecdl_runtime.system.records import Record, Stored

FOLDER = "events"
FILE_EVENTS = 5000  # there are two files
_NEWER, _OLDER = "newer.jsonl", "older.jsonl"
_STATES, _DELIVERED = "states.json", "delivered.json"

Place = tuple[str, str | None]  # a camera, and a region of it


class Event(Record):
    number: int  # gives the order; the clock may be wrong
    id: str  # the same if it is delivered twice
    time: str  # UTC, ISO 8601
    device: str
    camera: str
    region: str | None
    label: str
    previous: str | None  # None for a region's first
    confidence: float
    unknown: bool
    version: int

    @property
    def place(self) -> Place:
        return self.camera, self.region

    def to_json(self) -> bytes:
        return self.model_dump_json().encode()


class _States(Stored):
    """Each region's last event, as of when the older file was dropped."""

    events: list[Event] = Field(default_factory=list)


class _Delivered(Stored):
    numbers: dict[str, int] = Field(default_factory=dict)  # the last, for each way out
    places: list[Place] = Field(default_factory=list)  # all that a broker may have been told of


_S = TypeVar("_S", _States, _Delivered)


def read_events(state: Path) -> list[Event]:
    """Return them oldest first. A line that a power cut tore is passed over."""
    return [*_read(state / FOLDER / _OLDER), *_read(state / FOLDER / _NEWER)]


class EventLog:
    def __init__(
        self, state: Path, outlets: Collection[str], places: Collection[Place] = ()
    ) -> None:
        """An outlet that is new gets no event from before."""
        self._folder, self._changed = state / FOLDER, threading.Condition()
        self._events = deque(read_events(state), 2 * FILE_EVENTS)
        self._in_file = len(_read(self._folder / _NEWER))
        known = [*_stored(_States, self._folder / _STATES).events, *self._events]
        self._states = {event.place: event for event in sorted(known, key=lambda e: e.number)}
        self._saved = _stored(_Delivered, self._folder / _DELIVERED)
        self.places = list(dict.fromkeys([*self._saved.places, *self._states, *places]))
        self._last = self._written = max(
            [0, *(e.number for e in known), *self._saved.numbers.values()]
        )
        self._delivered = {name: self._saved.numbers.get(name, self._last) for name in outlets}

    def add(self, **values: Any) -> Event:
        time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        with self._changed:
            self._last += 1
            event = Event(number=self._last, id=secrets.token_hex(16), time=time, **values)
            self._events.append(event)
            self._states[event.place] = event
            self._changed.notify_all()
        return event

    def states(self) -> dict[Place, Event]:
        with self._changed:
            return dict(self._states)

    def waiting(self, outlet: str, seconds: float = 0) -> list[Event]:
        """Return the events that an outlet has yet to deliver, having waited a little for one."""
        with self._changed:
            self._changed.wait_for(lambda: self._last > self._delivered[outlet], seconds)
            return self._after(self._delivered[outlet])

    def deliver(self, outlet: str, number: int) -> None:
        with self._changed:
            self._delivered[outlet] = number

    def write(self) -> None:
        with self._changed:
            new = self._after(self._written)
        for event in new:
            if self._in_file >= FILE_EVENTS:
                self._rotate()
            _append(self._folder / _NEWER, event.to_json())
            self._in_file, self._written = self._in_file + 1, event.number

    def write_deliveries(self) -> None:
        with self._changed:
            record = _Delivered(numbers=dict(self._delivered), places=self.places)
        if record != self._saved:
            write_atomically(self._folder / _DELIVERED, record.to_json())
            self._saved = record

    def _after(self, number: int) -> list[Event]:
        return list(takewhile(lambda event: event.number > number, reversed(self._events)))[::-1]

    def _rotate(self) -> None:
        states = _States(events=list(self.states().values()))
        write_atomically(self._folder / _STATES, states.to_json())
        with suppress(FileNotFoundError):
            rename(self._folder / _NEWER, self._folder / _OLDER)
        self._in_file = 0


def _append(path: Path, line: bytes) -> None:
    """After a torn line, the next begins on its own."""
    with path.open("a+b") as file:
        size = file.tell()
        is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * bool(is_torn) + line + b"\n")


def _read(path: Path) -> list[Event]:
    events = []
    with suppress(FileNotFoundError):
        for line in path.read_bytes().split(b"\n"):
            with suppress(ValidationError):
                events.append(Event.model_validate_json(line))
    return events


def _stored(kind: type[_S], path: Path) -> _S:
    try:
        return kind.read(path)
    except (FormatError, FileNotFoundError):
        return kind()
