"""Show a URL without its secrets."""

import re

_PLAIN = re.compile(r"(\w[\w+.-]*://)(?:[^/?#]*@)?([\w.:\[\]-]*)(?:[/?#][^@]*)?")


def is_url(text: str) -> bool:
    return "://" in text


def shown(text: str) -> str:
    """Return a path as it is, and of a URL only the scheme, host and port.

    Some cameras take their password in the path or the query. If a password might hold `/`, `?`
    or `#`, even the host cannot be told from it.
    """
    if not is_url(text):
        return text
    found = _PLAIN.fullmatch(text)
    return found[1] + found[2] if found else "(a URL)"
