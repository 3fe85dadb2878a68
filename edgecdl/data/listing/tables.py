"""Read a CSV list of labelled images, as spreadsheets and people save one."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from edgecdl.data.listing.classes import WHOLE, spelling
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.images import MAX_PIXELS
from edgecdl_runtime.frames.regions import corners
from edgecdl_runtime.system.files import read_file

_MAX_BYTES = 2**28
_PATH_COLUMNS = ("path", "filename")
_BOX_COLUMNS = (
    ("left", "top", "right", "bottom"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x1", "y1", "x2", "y2"),
)
_SIZED_BOXES = ({"x", "y", "width", "height"}, {"x", "y", "w", "h"})
_MISSING = {"", "NA", "N/A", "<NA>", "nan", "NaN", "NULL", "\\N"}  # as R, pandas and SQL write it
_ERROR = re.compile(r"#(N/A|NAME\?|[A-Z/0]+!)")  # of a spreadsheet's formula
_PIXELS = re.compile(
    r"-?\d+(\.\d*|,\d{1,2}|,\d{4,})?(e[+-]?\d+)?", re.IGNORECASE
)  # 1,200 is unclear
_EXPONENT = re.compile(r"\d([.,]\d+)?E\+\d\d", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    where: str
    file: Path
    label: str
    group: str
    camera: str
    box: tuple[float, ...] | None


def read_table(path: Path, known: Collection[str]) -> list[Row]:
    try:
        text = read_file(path, "a CSV file", _MAX_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f'{path}, line {line}: not UTF-8 text; save it as "CSV UTF-8"') from None
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter, columns = _find_header(path, lines)
    sides = next((names for names in _BOX_COLUMNS if set(names) <= set(columns)), ())
    if not sides and any(names <= set(columns) for names in _SIZED_BOXES):
        raise InputError(
            f"{path}, line {start}: x and y may be a box's corner or its centre; give left, top, "
            "right and bottom in pixels, or rename these columns to use the whole pictures"
        )
    for column in (*_PATH_COLUMNS, "label", "group", *sides):
        if columns.count(column) > 1:
            raise InputError(f"{path}, line {start}: two columns are called {column}; rename one")
    rows = []
    for where, cells in _cells(path, lines, start, delimiter):
        if any(cells[len(columns) :]):
            raise InputError(
                f"{where}: more cells than columns; name every column, and quote text that has "
                f"{delimiter!r}"
            )
        values = dict(zip(columns, cells, strict=False))
        names = [values[column] for column in _PATH_COLUMNS if values.get(column)]
        label, group = values.get("label", ""), values.get("group", "")
        file, group = _find(path.parent, names, where), "" if group in _MISSING else spelling(group)
        label = label if label in known else _label(label, where)
        rows.append(
            Row(where, file, label, group, values.get("camera", ""), _box(values, sides, where))
        )
    if not rows:
        raise InputError(f"{path} lists no images; add a row for each under the header")
    if all(WHOLE.fullmatch(row.label) for row in rows):  # pandas may have made floats of them
        return [replace(row, label=WHOLE.sub(r"\1", row.label)) for row in rows]
    return rows


def _box(values: dict[str, str], columns: Sequence[str], where: str) -> tuple[float, ...] | None:
    """A row with no box stands for its whole picture."""
    cells = [values.get(column, "") for column in columns]
    if set(cells) <= _MISSING:
        return None
    if not all(_PIXELS.fullmatch(cell) for cell in cells):
        raise InputError(f"{where}: the box is {cells}; give all of {', '.join(columns)} in pixels")
    box = tuple(float(cell.replace(",", ".")) for cell in cells)
    if 0 < min(box[2] - box[0], box[3] - box[1]) < 1 < max(box):  # as 1.220 for 1220 would give
        raise InputError(f"{where}: the box {cells} is under a pixel; use no thousands separator")
    try:
        corners(box, (MAX_PIXELS, MAX_PIXELS))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return box


def _label(label: str, where: str) -> str:
    if label in _MISSING or _ERROR.fullmatch(label):
        way_out = ", or use class folders if that is a class" if label else ""
        raise InputError(
            f"{where}: the label is {label or 'empty'}; fill it in or remove the row{way_out}"
        )
    if not _EXPONENT.fullmatch(label):
        return label
    # NumPy writes 7 as 7.00e+00. Excel shortens barcodes that way, until several are one.
    if int((number := Decimal(label.replace(",", "."))).as_tuple().exponent) > 0:
        raise InputError(
            f"{where}: the label {label} is a number that may have lost digits; format the "
            "column as text, and enter it again"
        )
    return f"{number.normalize():f}"


def _find(folder: Path, names: list[str], where: str) -> Path:
    """macOS takes both forms of an accent for one, so a list and its files may differ there."""
    if not names:
        raise InputError(f"{where}: the path is empty; fill it in or remove the row")
    for name in (name.replace("\\", "/") for name in names):
        for form in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
            if os.path.isfile(folder / form):  # noqa: PTH113 - it takes a name of any length
                return folder / form
    raise InputError(f"{where}: there is no file {names[0]}; paths start at {folder.absolute()}")


def _cells(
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
    """Return the header's line number, its delimiter and its column names, in one spelling."""
    for number, line in enumerate(lines, 1):
        start = [line[: csv.field_size_limit()]]
        for delimiter in ",;\t":
            (cells,) = csv.reader(start, delimiter=delimiter, skipinitialspace=True)
            columns = [re.sub(r"[\s_.-]", "", cell.lower()) for cell in cells]
            if "label" in columns and set(_PATH_COLUMNS) & set(columns):
                while not columns[-1]:  # or half of a label with a comma would pass for a cell
                    columns.pop()
                return number, delimiter, columns
    raise InputError(f"{path} has no header row with the columns file_name (or path) and label")
