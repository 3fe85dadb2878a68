"""The pictures that a listing names: files, or boxes that are cut from them as on a device."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from edgecdl.data.listing import Entry
from edgecdl_runtime.errors import ImageError, InputError
from edgecdl_runtime.frames.images import Pixels, upright
from edgecdl_runtime.frames.regions import cut


def pictures_of(entries: Iterable[Entry]) -> Iterator[Path | Pixels | ImageError]:
    """Yield one for each entry. A frame is decoded once for the boxes that are listed together."""
    for path, group in groupby(entries, attrgetter("path")):
        boxes = [entry.box for entry in group]
        try:
            frame = upright(path) if any(boxes) else path
        except ImageError as error:
            yield from [error] * len(boxes)
            continue
        for box in boxes:
            try:
                yield cut(frame, [box])[0][1].copy() if box else path
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
