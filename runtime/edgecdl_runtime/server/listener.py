"""Open the port. Any address but loopback needs a token."""

import logging
from typing import Any

from waitress.server import create_server

from edgecdl_runtime.device import Device
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.server.app import MAX_BODY, is_loopback, make_app

_SHORTEST_TOKEN = 16
_THREADS = 4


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
    try:
        return create_server(
            app, host=host, port=port, threads=_THREADS, max_request_body_size=MAX_BODY, ident=None
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot listen on {host} port {port} ({error}); choose another --host or --port"
        ) from None


def _fits_a_header(token: str) -> bool:
    return all("!" <= character <= "~" for character in token)
