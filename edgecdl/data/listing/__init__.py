"""Read which image has which label, from class folders or a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgecdl.data.listing.classes import Classes, are_places, new_classes
from edgecdl.data.listing.folders import read_folders
from edgecdl.data.listing.tables import read_table
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.folders import find_images

__all__ = ["Classes", "Entry", "new_classes", "read_listing"]


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str
    group: str = ""  # images of one video or burst share a group
    camera: str = ""
    box: tuple[float, ...] | None = None  # left, top, right and bottom, in pixels


def read_listing(path: Path, known: Sequence[str] = ()) -> list[Entry]:
    """List the labelled images of `path/<class>/…`, or of the CSV file `path`.

    Labels are matched with the `known` classes, which also show when `path` lies a level too high.
    """
    find_images(path)  # refuses a path that is missing or holds none
    classes = Classes(known)
    if path.is_dir():
        entries = []
        for folder, files in read_folders(path, known):
            label = classes.match(folder.name, str(path))
            entries += [Entry(file, label) for file in files]
        return entries
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"{path} is neither a folder of class folders nor a .csv file; save a spreadsheet as "
            '"CSV UTF-8"'
        )
    rows = read_table(path, known)
    if are_places((row.label for row in rows), known):
        raise InputError(
            f"{rows[0].where}: the labels are all numbers, but the model's classes have names, "
            f"such as {known[0]!r}; put each class's name in place of its number"
        )
    return [
        Entry(row.file, classes.match(row.label, row.where), row.group, row.camera, row.box)
        for row in rows
    ]
