"""Read a folder of class folders, and tell it from one of splits or of domains."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.images import SUFFIXES
from edgecdl_runtime.sources import visible, walk

_log = logging.getLogger(__name__)
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)[ _-]?(\d*|set|data)", re.IGNORECASE)


def read_folders(root: Path, known: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """Yield a class folder and an image, for each image at any depth of one."""
    children = visible(root)
    if loose := [path for path in children if path.suffix.lower() in SUFFIXES and path.is_file()]:
        raise InputError(
            f"{loose[0]} is in no class folder; arrange labelled images as {root}/<class>/<image>, "
            "or list them in a CSV file"
        )
    _refuse_splits(root, most_flat=1)  # one "train" folder of images is the vehicle
    for folder in _folders(root):
        _refuse_splits(folder, most_flat=3)  # <class>/train/<image> is still of that class
        _refuse_domain(folder, known)
        files = list(walk(folder, parents=frozenset({root.resolve()})))
        others = [path for path in visible(folder) if path.is_file() and path.suffix != ".db"]
        if others and not files:
            _log.warning("skipped %s: it has no images, only files like %s", folder, others[0].name)
        yield from ((folder, file) for file in files)


def _refuse_splits(folder: Path, most_flat: int) -> None:
    """Folders with a split's name are splits if one holds folders, or if they are too many."""
    splits = [child for child in _folders(folder) if _SPLIT.fullmatch(child.name)]
    if len(splits) > most_flat or any(map(_folders, splits)):
        raise InputError(
            f"{folder} holds splits ({', '.join(split.name for split in splits)}), not classes; "
            f"name one of them, such as {splits[0]}"
        )


def _refuse_domain(folder: Path, known: Sequence[str]) -> None:
    inner = [child for child in _folders(folder) if child.name in known]
    if inner and folder.name not in known:
        raise InputError(
            f"{folder} holds the class folder {inner[0].name}, so it is no class itself; "
            "name the folder that holds the class folders"
        )


def _folders(folder: Path) -> list[Path]:
    return [child for child in visible(folder) if child.is_dir()]
