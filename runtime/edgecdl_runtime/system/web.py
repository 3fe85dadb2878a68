"""Post JSON to a webhook. No error shows more of its URL than the host."""

import base64
import urllib.request
from http.client import HTTPException
from urllib.parse import unquote, urlsplit

from edgecdl_runtime.errors import DeliveryError, first_line
from edgecdl_runtime.system.urls import shown

SCHEMES = ("http", "https")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would turn the POST into a GET, and lose the message without a word."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def post_json(url: str, body: bytes, seconds: float) -> None:
    parts, headers = urlsplit(url), {"Content-Type": "application/json"}
    credentials, _, host = parts.netloc.rpartition("@")
    if credentials:
        headers["Authorization"] = (
            f"Basic {base64.b64encode(unquote(credentials).encode()).decode()}"
        )
    try:
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
        urllib.request.build_opener(_NoRedirects).open(request, timeout=seconds).close()
    except (OSError, HTTPException, ValueError) as error:  # the last two may quote the URL
        cause = first_line(error) if isinstance(error, OSError) else type(error).__name__
        raise DeliveryError(f"the webhook at {shown(url)} failed ({cause})") from None
