"""What a device says over MQTT, and where. No I/O. Names are percent-encoded, so they stay text."""

import json
from dataclasses import dataclass
from urllib.parse import quote

from edgecdl_runtime.events.log import Place
from edgecdl_runtime.system.files import sha256

ONLINE, OFFLINE = "online", "offline"


@dataclass(frozen=True)
class Topics:
    prefix: str
    device: str

    def events(self) -> str:
        return self._under("events")

    def availability(self, camera: str | None = None) -> str:
        return self._under(camera, "availability")

    def state(self, place: Place) -> str:
        return self._under(*place, "state")

    def discovery(self, place: Place) -> str:
        return f"homeassistant/sensor/{_identifier(self.state(place))}/config"

    def description(self, place: Place) -> str:
        """Return what makes Home Assistant show a region as a sensor."""
        topics = (self.availability(), self.availability(place[0]))
        return json.dumps(
            {
                "name": " ".join(filter(None, place)),
                "unique_id": _identifier(self.state(place)),
                "state_topic": self.state(place),
                "availability": [{"topic": topic} for topic in topics],
                "availability_mode": "all",
                "device": {"identifiers": [self.client()], "name": self.device, "model": "edgecdl"},
            }
        )

    def client(self) -> str:
        return _identifier(self._under())

    def _under(self, *names: str | None) -> str:
        levels = (quote(name, safe="") for name in (self.device, *names) if name)
        return "/".join([self.prefix, *levels])


def _identifier(topic: str) -> str:
    """It has 23 letters and digits, which every broker and Home Assistant accept."""
    return f"edgecdl{sha256(topic.encode())[:16]}"
