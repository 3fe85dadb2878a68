"""Check a URL, and show it without its secrets."""

import re
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

PIPELINE = "gst:"  # begins a GStreamer pipeline
_PLAIN = re.compile(r"(\w[\w+.-]*://)(?:[^/?#]*@)?([\w.:\[\]-]*)(?:[/?#][^@]*)?")


def is_url(text: str) -> bool:
    return "://" in text


def url_fault(url: str, schemes: Sequence[str]) -> str | None:
    """Return what is wrong with it, in words that quote no part of it."""
    if url.partition("://")[0].lower() not in schemes:
        return f"it must begin with {' or '.join(f'{scheme}://' for scheme in schemes)}"
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and "@" not in parts.fragment and url.isprintable():
            return None
    return "it has no host, or is cut short; in a password, write # / ? [ as %23 %2F %3F %5B"


def shown(text: str) -> str:
    """Return a path as it is, and of a URL only the scheme, host and port.

    Some cameras take their password in the path or the query. If a password might hold `/`, `?`
    or `#`, even the host cannot be told from it.
    """
    if text.startswith(PIPELINE):
        return PIPELINE + "".join(re.findall(r"^\s*([a-z]\w*)(?:\s|$)", text[len(PIPELINE) :]))
    if not is_url(text):
        return text
    found = _PLAIN.fullmatch(text)
    return found[1] + found[2] if found else "(a URL)"
