"""Open the port. Any address but loopback needs a token."""

import logging
from typing import Any

from waitress.channel import HTTPChannel
from waitress.server import BaseWSGIServer, create_server

from edgecdl_runtime.device import Device
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.server.app import MAX_BODY, is_loopback, make_app

_SHORTEST_TOKEN = 16
_THREADS = 4
_CONNECTIONS = 256  # beyond them, the one that has been idle longest is closed
_UPLOADS = 8 * MAX_BODY  # bytes of all the requests that wait, in temporary files


class _Channel(HTTPChannel):
    """Waitress stops accepting at its limit, so idle clients would shut all others out."""

    def __init__(self, server: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(server, *arguments, **options)
        channels = [other for other in server.active_channels.values() if not other.will_close]
        idle = [other for other in channels if not other.requests and other is not self]
        if len(channels) > _CONNECTIONS and idle:
            min(idle, key=lambda other: other.last_activity).will_close = True

    def received(self, data: bytes) -> bool:
        if self.request and self.request.body_bytes_received > MAX_BODY // _CONNECTIONS:
            self.will_close = self.will_close or _uploads(self.server) > _UPLOADS
        return bool(super().received(data))


def _uploads(server: Any) -> int:
    channels = list(server.active_channels.values())
    requests = (found for channel in channels for found in (channel.request, *channel.requests))
    return sum(request.body_bytes_received for request in requests if request)


def listen(device: Device, host: str, port: int, token: str | None) -> Any:
    """Return a server that is ready to `run`, until `SystemExit` is raised in its thread."""
    if token is None and not is_loopback(host):
        raise InputError(
            f"other machines could reach {host or 'every address'}, so it needs a token; put a "
            "long random one in $EDGECDL_TOKEN or in a --token-file"
        )
    if token is not None and not (len(token) >= _SHORTEST_TOKEN and _fits_a_header(token)):
        raise InputError(f"a token needs {_SHORTEST_TOKEN} ASCII characters or more, and no spaces")
    app = make_app(device, token)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # or a busy server floods its log
    sockets: dict[int, Any] = {}
    try:
        server = create_server(
            app,
            sockets,
            host=host,
            port=port,
            threads=_THREADS,
            max_request_body_size=MAX_BODY,
            connection_limit=2 * _CONNECTIONS,
            recv_bytes=2**18,
            ident=None,
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot listen on {host} port {port} ({error}); choose another --host or --port"
        ) from None
    for listener in sockets.values():
        if isinstance(listener, BaseWSGIServer):
            listener.channel_class = _Channel
    return server


def _fits_a_header(token: str) -> bool:
    return all("!" <= character <= "~" for character in token)
