"""Read which image has which label, from class folders or a CSV file."""

import csv
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.images import SUFFIXES
from edgecdl_runtime.sources import find_images, visible, walk

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_PATH_COLUMNS = ("file_name", "path")


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str
    group: str = ""  # images of one video or burst share a group


def read_listing(path: Path) -> list[Entry]:
    """List the labelled images of `path/<class>/…`, or of the CSV file `path`."""
    find_images(path)
    if path.is_dir():
        return _read_folders(path)
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise InputError(f"{path} is neither a folder of class folders nor a .csv file")
    return _read_csv(path)


def new_classes(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    """Return the labels that are not yet classes, refusing a second spelling of any class."""
    spellings = {name.casefold(): name for name in known}
    new = sorted(set(labels) - set(known))
    for name in new:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(f"the classes {name!r} and {other!r} differ only in case; rename one")
    return new


def _class_name(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())  # macOS stores accents decomposed


def _read_folders(root: Path) -> list[Entry]:
    children = visible(root)
    if loose := [child for child in children if child.suffix.lower() in SUFFIXES]:
        raise InputError(
            f"{loose[0]} is in no class folder; arrange labelled images as {root}/<class>/<image>, "
            "or list them in a CSV file"
        )
    folders = [child for child in children if child.is_dir()]
    splits = [folder for folder in folders if folder.name.lower() in _SPLITS]
    # A lone "train" folder of images, beside other classes, is the vehicle.
    if len(splits) > 1 or any(entry.is_dir() for split in splits for entry in visible(split)):
        raise InputError(
            f"{root} holds splits ({', '.join(split.name for split in splits)}), not classes; "
            f"name one of them, such as {splits[0]}"
        )
    return [Entry(file, _class_name(folder.name)) for folder in folders for file in walk(folder)]


def _read_csv(path: Path) -> list[Entry]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    start, delimiter, columns = _find_header(path, lines)
    path_column = next(column for column in _PATH_COLUMNS if column in columns)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    entries = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        if not any(cells):
            continue
        where = f"{path}, line {start + reader.line_num}"
        if any(cells[len(columns) :]):
            raise InputError(f"{where}: more cells than columns; quote text with {delimiter!r}")
        values = dict(zip(columns, cells, strict=False))
        for column in (path_column, "label"):
            if not values.get(column):
                raise InputError(f"{where}: {column} is empty; fill it in or remove the row")
        file = path.parent / values[path_column].replace("\\", "/")
        if not file.is_file():
            raise InputError(f"{where}: {file} does not exist; paths start at the CSV's folder")
        entries.append(Entry(file, _class_name(values["label"]), values.get("group", "")))
    if not entries:
        raise InputError(f"{path} lists no images; add a row for each under the header")
    return entries


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its column names."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            columns = ["_".join(cell.lower().split()) for cell in cells]
            if "label" in columns and set(_PATH_COLUMNS) & set(columns):
                return number, delimiter, columns
    raise InputError(f"{path} has no header row with the columns file_name (or path) and label")
