"""Match labels to classes, so that no class becomes two by the way that it is written. No I/O."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal

from edgecdl_runtime.errors import InputError

WHOLE = re.compile(r"(-?\d+)([.,](?!000$)0+)?")  # 5,000 and 5.000 may be thousands
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_SPACING = re.compile(r"[\s_]+|(?<=\w)-(?=\w)")


class Classes:
    """A model's classes, and the new ones that labels bring."""

    def __init__(self, known: Sequence[str]) -> None:
        self._known = set(known)
        self._names = {spelling(name): name for name in known}

    def match(self, label: str, where: str) -> str:
        """Return the label's class. A whole number finds a known class, however it is written."""
        name = unicodedata.normalize("NFC", label.strip())  # macOS stores accents decomposed
        if not name or any(unicodedata.category(part) in ("Cc", "Cs") for part in name):
            raise InputError(
                f"{where}: the class {name[:40]!r} is blank, has control characters or is not "
                "UTF-8; rename it"
            )
        other = self._names.setdefault(spelling(name), name)
        same_number = other in self._known and WHOLE.fullmatch(name) and WHOLE.fullmatch(other)
        if other != name and not same_number:
            raise InputError(
                f"{where}: the classes {name!r} and {other!r} differ only in case, in spacing or "
                "in how a number is written; rename one"
            )
        return other


def spelling(name: str) -> str:
    """Return what a name's spellings share. Spreadsheets turn 01 into 1, and pandas 1 into 1.0."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    plain = "".join(part for part in folded if unicodedata.category(part) != "Cf")  # invisible
    if _NUMBER.fullmatch(plain):
        return f"{Decimal(plain.replace(',', '.')).normalize(Context(len(plain))):f}"
    return _SPACING.sub(" ", plain)


def are_places(labels: Iterable[str], known: Sequence[str]) -> bool:
    """Whether the labels seem to count the known classes, from 0 or 1, rather than name them."""
    places = set(map(str, range(len(known) + 1)))
    named = bool(known) and not any(map(_NUMBER.fullmatch, known))
    return named and places.issuperset(map(spelling, labels))


def new_classes(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    return sorted(set(labels) - set(known))
