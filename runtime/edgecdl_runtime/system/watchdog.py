"""Tell systemd that a service is ready, and that it is alive. Elsewhere this does nothing."""

import os
import socket
import time
from contextlib import suppress

SECONDS = 120  # of silence, after which systemd restarts the service
_PAUSE = 5.0


class Watchdog:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._due = 0.0
        self._send(b"READY=1")

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _PAUSE
            self._send(b"WATCHDOG=1")

    def _send(self, message: bytes) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
                systemd.sendto(message, socket.MSG_DONTWAIT, self._address)
