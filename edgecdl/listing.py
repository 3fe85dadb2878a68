"""Read which image has which label, from class folders or a CSV file."""

import csv
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.images import SUFFIXES
from edgecdl_runtime.sources import find_images, visible, walk

_log = logging.getLogger(__name__)
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?)[ _-]?(\d*|set|data)", re.IGNORECASE)
_PATH_COLUMNS = ("file_name", "path")


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str
    group: str = ""  # images of one video or burst share a group


def read_listing(path: Path, known: Sequence[str] = ()) -> list[Entry]:
    """List the labelled images of `path/<class>/…`, or of the CSV file `path`.

    The `known` classes show when `path` lies a level too high.
    """
    find_images(path)
    if path.is_dir():
        return _read_folders(path, known)
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise InputError(f"{path} is neither a folder of class folders nor a .csv file")
    return _read_csv(path)


def new_classes(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    """Return the labels that are not yet classes, refusing a second spelling of any class."""
    spellings = {_spelling(name): name for name in known}
    new = sorted(set(labels) - set(known))
    for name in new:
        if (other := spellings.setdefault(_spelling(name), name)) != name:
            raise InputError(
                f"the classes {name!r} and {other!r} differ only in case, or in how a "
                "number is written; rename one"
            )
    return new


def _spelling(name: str) -> str:
    """Spreadsheets turn 01 into 1, and pandas turns 1 into 1.0."""
    number = re.fullmatch(r"0*(\d+)(\.0+)?", name)
    return number[1] if number else name.casefold()


def class_name(text: str, where: str) -> str:
    name = unicodedata.normalize("NFC", text.strip())  # macOS stores accents decomposed
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError(
            f"{where}: the class {name[:40]!r} has control characters or is not UTF-8; rename it"
        )
    return name


def _read_folders(root: Path, known: Sequence[str]) -> list[Entry]:
    children = visible(root)
    if loose := [child for child in children if child.suffix.lower() in SUFFIXES]:
        raise InputError(
            f"{loose[0]} is in no class folder; arrange labelled images as {root}/<class>/<image>, "
            "or list them in a CSV file"
        )
    folders = [child for child in children if child.is_dir()]
    splits = [folder for folder in folders if _SPLIT.fullmatch(folder.name)]
    # A lone "train" folder of images, beside other classes, is the vehicle.
    if len(splits) > 1 or any(entry.is_dir() for split in splits for entry in visible(split)):
        raise InputError(
            f"{root} holds splits ({', '.join(split.name for split in splits)}), not classes; "
            f"name one of them, such as {splits[0]}"
        )
    return [
        Entry(file, class_name(folder.name, str(root)))
        for folder in folders
        for file in _class_images(folder, known)
    ]


def _class_images(folder: Path, known: Sequence[str]) -> list[Path]:
    children = visible(folder)
    inner = [child for child in children if child.name in known and child.is_dir()]
    if inner and folder.name not in known:
        raise InputError(
            f"{folder} holds the class folder {inner[0].name}, so it is no class itself; "
            "name the folder that holds the class folders"
        )
    splits = [child for child in children if _SPLIT.fullmatch(child.name) and child.is_dir()]
    if any(entry.is_dir() for split in splits for entry in visible(split)):
        raise InputError(f"{folder} holds splits, so it is no class; name one, such as {splits[0]}")
    files = list(walk(folder))
    others = [child for child in children if child.is_file() and child.suffix != ".db"]
    if others and not files:
        _log.warning("skipped %s: it holds no images, only files like %s", folder, others[0].name)
    return files


def _read_csv(path: Path) -> list[Entry]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f'{path}, line {line}: not UTF-8 text; save it as "CSV UTF-8"') from None
    start, delimiter, columns = _find_header(path, lines)
    for column in (*_PATH_COLUMNS, "label", "group"):
        if columns.count(column) > 1:
            raise InputError(f"{path}, line {start}: two columns are called {column}; rename one")
    path_column = next(column for column in _PATH_COLUMNS if column in columns)
    entries = []
    for where, cells in _rows(path, lines, start, delimiter):
        if any(cells[len(columns) :]):
            raise InputError(f"{where}: more cells than columns; quote text with {delimiter!r}")
        values = dict(zip(columns, cells, strict=False))
        for column in (path_column, "label"):
            if not values.get(column):
                raise InputError(f"{where}: {column} is empty; fill it in or remove the row")
        file = path.parent / values[path_column].replace("\\", "/")
        if not os.path.isfile(file):  # noqa: PTH113 - it takes a name of any length
            raise InputError(f"{where}: {file} does not exist; paths start at the CSV's folder")
        entries.append(Entry(file, class_name(values["label"], where), values.get("group", "")))
    if not entries:
        raise InputError(f"{path} lists no images; add a row for each under the header")
    return entries


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each row after line `start` that is not empty."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {start + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(f"{where}: {error}; check the row's quotation marks") from None
        if any(cells):
            yield where, cells


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its column names."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            cells = next(
                csv.reader(
                    [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
                )
            )
            columns = ["_".join(cell.lower().split()) for cell in cells]
            if "label" in columns and set(_PATH_COLUMNS) & set(columns):
                return number, delimiter, columns
    raise InputError(f"{path} has no header row with the columns file_name (or path) and label")
