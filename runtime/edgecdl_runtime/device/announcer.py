"""Turn a device's predictions into events, and see them written and delivered."""

import logging
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

from edgecdl_runtime.classifier import Prediction
from edgecdl_runtime.device.background import Repeater
from edgecdl_runtime.device.health import Health
from edgecdl_runtime.device.run import Device
from edgecdl_runtime.errors import MissingExtraError
from edgecdl_runtime.events.courier import MQTT, WEBHOOK, Courier, Link, webhook
from edgecdl_runtime.events.log import EventLog, Place
from edgecdl_runtime.events.rule import Holder
from edgecdl_runtime.frames.sources import Source

_log = logging.getLogger(__name__)
_SECONDS_TO_WRITE = 0.2
_SECONDS_TO_NOTE = 10.0  # what has been delivered; after a crash, so much is delivered again


class Announcer:
    def __init__(
        self, device: Device, places: Collection[Place], sources: Mapping[str, Source]
    ) -> None:
        self._device, self._name, self._sources = device, device.enrolment.device, sources
        settings, self._note_at = device.settings, 0.0
        urls = {MQTT: settings.mqtt, WEBHOOK: settings.webhook}
        self._log = EventLog(device.state, [name for name, url in urls.items() if url], places)
        states = {place: event.label for place, event in self._log.states().items()}
        self._holders = {place: Holder(settings.events, states.get(place)) for place in places}
        links: dict[str, Link] = {}
        if settings.mqtt:
            links[MQTT] = self._broker(settings.mqtt, places)
        if settings.webhook:
            links[WEBHOOK] = partial(webhook, settings.webhook)
        self._couriers = [Courier(name, link, self._log) for name, link in links.items()]
        for problem in self._unknown_labels():
            _log.warning("%s", problem)
        self._writer = Repeater(self._write, _SECONDS_TO_WRITE)

    def see(self, place: Place, seconds: float, found: Prediction) -> None:
        holder = self._holders[place]
        previous = holder.label
        if holder.see(seconds, found.label, found.confidence):
            self._log.add(
                device=self._name,
                camera=place[0],
                region=place[1],
                previous=previous,
                version=self._device.classifier.card.version,
                **found.as_dict(),
            )

    def close(self, hurry: threading.Event) -> None:
        """The problems that stand are left on record, until the next run."""
        for courier in self._couriers:
            courier.close(hurry)
        self._writer.stop()
        self._note_at = 0
        self._write()

    def _unknown_labels(self) -> list[str]:
        classes, instant = (
            self._device.classifier.card.classes,
            self._device.settings.events.instant,
        )
        return [
            f"the instant label {name!r} is no class" for name in instant if name not in classes
        ]

    def _broker(self, url: str, places: Collection[Place]) -> Link:
        try:
            from edgecdl_runtime.events.mqtt import Broker
        except ModuleNotFoundError:
            raise MissingExtraError("paho-mqtt", "camera") from None

        def cameras() -> dict[str, bool]:
            return {name: source.is_up() for name, source in self._sources.items()}

        return Broker(url, self._name, places, self._log, cameras).link

    def _write(self) -> None:
        problems = [*(courier.problem() for courier in self._couriers), *self._unknown_labels()]
        try:
            self._log.write()
            if time.monotonic() >= self._note_at:
                self._note_at = time.monotonic() + _SECONDS_TO_NOTE
                self._log.write_deliveries()
        except OSError as error:
            problems.append(f"the log of events cannot be written ({error.strerror})")
        problems.append(self._device.failure())
        found = {name: source.problem() for name, source in self._sources.items()}
        cameras = {name: problem for name, problem in found.items() if problem}
        with suppress(OSError):  # the buffer reports a full disk
            Health(cameras=cameras, others=list(filter(None, problems))).save(self._device.state)
