"""A link to an MQTT broker. Each connection begins by restating all that is retained."""

import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion

from edgecdl_runtime.errors import DeliveryError
from edgecdl_runtime.events.courier import MQTT, Send
from edgecdl_runtime.events.log import Event, EventLog, Place
from edgecdl_runtime.events.topics import OFFLINE, ONLINE, Topics
from edgecdl_runtime.system.urls import shown

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_SECONDS = 10  # for the broker to answer
_KEEPALIVE = 30  # seconds
_BATCH = 64  # events that are sent before the first has been acknowledged


@dataclass(frozen=True)
class Broker:
    url: str
    device: str
    places: Collection[Place]  # all that the device has
    log: EventLog
    cameras: Callable[[], Mapping[str, bool]]  # whether each is up

    @contextmanager
    def link(self) -> Iterator[Send]:
        topics = Topics(unquote(urlsplit(self.url).path).strip("/") or "edgecdl", self.device)
        with _Connection(self.url, topics) as connection:
            self._restate(connection, topics)
            told: dict[str, bool] = {}

            def send(events: Sequence[Event]) -> Iterator[Event]:
                connection.check()
                for camera, is_up in self.cameras().items() - told.items():
                    connection.publish(topics.availability(camera), ONLINE if is_up else OFFLINE)
                    told[camera] = is_up
                for start in range(0, len(events), _BATCH):
                    batch = events[start : start + _BATCH]
                    sent = [self._publish(connection, topics, event) for event in batch]
                    for event, message in zip(batch, sent, strict=True):
                        connection.wait(message)
                        yield event

            yield send
            connection.wait(connection.publish(topics.availability(), OFFLINE))

    def _restate(self, connection: "_Connection", topics: Topics) -> None:
        """A broker may have lost it all. A region whose event still waits is stated by that."""
        states = self.log.states()
        waiting = {event.place for event in self.log.waiting(MQTT)}
        for camera in {place[0] for place in self.log.places} - {place[0] for place in self.places}:
            connection.publish(topics.availability(camera), "")
        for place in {*self.log.places, *states} - set(self.places):
            connection.publish(topics.discovery(place), "")
            connection.publish(topics.state(place), "")
        for place in self.places:
            connection.publish(topics.discovery(place), topics.description(place))
            if place in states and place not in waiting:
                connection.publish(topics.state(place), states[place].label)
        connection.wait(connection.publish(topics.availability(), ONLINE))

    def _publish(self, connection: "_Connection", topics: Topics, event: Event) -> MQTTMessageInfo:
        if event.place in self.places:
            connection.publish(topics.state(event.place), event.label)
        return connection.publish(topics.events(), event.to_json().decode(), retain=False)


class _Connection:
    """One connection, which never reconnects: what has arrived is for the log to know."""

    def __init__(self, url: str, topics: Topics) -> None:
        self._url, self._answered = url, threading.Event()
        self._lost: str | None = None
        self._client = Client(
            CallbackAPIVersion.VERSION2, topics.client(), reconnect_on_failure=False
        )
        self._client.on_connect, self._client.on_disconnect = self._on_connect, self._on_disconnect
        self._client.on_socket_open = _send_at_once
        self._client.will_set(topics.availability(), OFFLINE, qos=1, retain=True)

    def __enter__(self) -> "_Connection":
        parts, client = urlsplit(self._url), self._client
        if parts.username:
            client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        try:
            if parts.scheme == "mqtts":
                client.tls_set()
            client.connect(str(parts.hostname), parts.port or _PORTS[parts.scheme], _KEEPALIVE)
        except (OSError, ValueError) as error:
            raise self._failure(getattr(error, "strerror", None) or type(error).__name__) from None
        client.loop_start()
        if not self._answered.wait(_SECONDS):
            self._lost = "it does not answer"
        return self

    def __exit__(self, *_: object) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def check(self) -> None:
        if self._lost:
            raise self._failure(self._lost)

    def publish(self, topic: str, payload: str, *, retain: bool = True) -> MQTTMessageInfo:
        self.check()
        return self._client.publish(topic, payload, qos=1, retain=retain)

    def wait(self, message: MQTTMessageInfo) -> None:
        deadline = time.monotonic() + _SECONDS
        while time.monotonic() < deadline:
            try:
                message.wait_for_publish(0.1)
                if message.is_published():
                    return
            except (RuntimeError, ValueError):
                raise self._failure("the connection was lost") from None
            self.check()
        raise self._failure("it does not answer")

    def _failure(self, cause: str) -> DeliveryError:
        return DeliveryError(f"the broker at {shown(self._url)} failed ({cause})")

    def _on_connect(
        self, _client: Client, _data: Any, _flags: Any, reason: Any, _more: Any
    ) -> None:
        self._lost = str(reason) if reason.is_failure else None
        self._answered.set()

    def _on_disconnect(self, *_: Any) -> None:
        self._lost = self._lost or "the connection was lost"
        self._answered.set()


def _send_at_once(_client: Client, _data: Any, opened: Any) -> None:
    with suppress(OSError):
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
