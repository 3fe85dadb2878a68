"""Carry events out of the log, in order and at least once, in a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from edgecdl_runtime.errors import DeliveryError
from edgecdl_runtime.events.log import Event, EventLog
from edgecdl_runtime.system.outages import Outage
from edgecdl_runtime.system.web import post_json

_log = logging.getLogger(__name__)
MQTT, WEBHOOK = "mqtt", "webhook"
_POLL = 0.2  # seconds between looks at a link that has nothing to send
_SECONDS_TO_POST = 10
_SECONDS_TO_STOP = 2
_SECONDS_TO_STALL = 3 * _SECONDS_TO_POST  # as with an answer that comes a byte at a time

Send = Callable[[Sequence[Event]], Iterator[Event]]  # yields each one that has arrived
Link = Callable[[], AbstractContextManager[Send]]


class Courier:
    def __init__(self, name: str, link: Link, log: EventLog) -> None:
        self._name, self._link, self._log = name, link, log
        self._outage, self._moved = Outage(), time.monotonic()
        self._finishing, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def problem(self) -> str | None:
        stalled = f"{self._name} is not answering" if self._idle() > _SECONDS_TO_STALL else None
        return (cause := self._outage.cause or stalled) and f"{cause}, so events wait"

    def close(self, hurry: threading.Event | None = None) -> None:
        """Go on while events get through, unless in a `hurry`. The rest wait for the next run."""
        self._finishing.set()
        while self._idle() < _SECONDS_TO_POST + 1 and self._thread.is_alive():
            if hurry and hurry.is_set():
                break
            self._thread.join(_POLL)
        self._thread.join(_SECONDS_TO_STOP)
        self._closed.set()
        if waiting := len(self._log.waiting(self._name)):
            _log.warning(
                "%d events have not gone out by %s; the next run sends them", waiting, self._name
            )

    def _idle(self) -> float:
        return time.monotonic() - self._moved

    def _run(self) -> None:
        while True:
            try:
                with self._link() as send:
                    self._carry(send)
                return
            except DeliveryError as error:
                cause = str(error)
            except Exception as error:  # noqa: BLE001 - nobody is there to start it again
                cause = f"{self._name} failed ({type(error).__name__})"
            if self._finishing.wait(self._outage.note(cause)):
                return

    def _carry(self, send: Send) -> None:
        is_last = False
        while not is_last:
            is_last = self._finishing.is_set()
            for event in send(self._log.waiting(self._name, 0 if is_last else _POLL)):
                self._log.deliver(self._name, event.number)
                self._note_progress()
                if self._closed.is_set():
                    return
            self._note_progress()

    def _note_progress(self) -> None:
        self._moved = time.monotonic()
        self._outage.end()


@contextmanager
def webhook(url: str) -> Iterator[Send]:
    def send(events: Sequence[Event]) -> Iterator[Event]:
        for event in events:
            post_json(url, event.to_json(), _SECONDS_TO_POST)
            yield event

    yield send
