"""Print predictions as text, as JSON Lines or as CSV."""

import csv
import io
import json
from collections.abc import Iterable
from typing import Literal

import click

from edgecdl_runtime import ImageError, Prediction

Result = tuple[str, int | None, Prediction | ImageError]  # path, frame, outcome

_COLUMNS = ("path", "predicted", "confidence", "unknown", "error")
_FORMULAS = ("=", "+", "-", "@", "\t", "\r", "\n")


def print_predictions(results: Iterable[Result], form: Literal["text", "json", "csv"]) -> None:
    """Print a line for each. Unreadable images stop nothing, but fail the command."""
    line, failures = {"text": _text, "json": _json, "csv": _csv}[form], 0
    if form == "csv":  # without the mark, Excel misreads every name that is not ASCII
        click.echo("\ufeff" + ",".join(_COLUMNS))
    for result in results:
        failures += isinstance(result[2], ImageError)
        click.echo(line(*result))
    if failures:
        raise ImageError(f"{failures} of the images could not be read; see the lines with `error`")


def _name(path: str, frame: int | None) -> str:
    return click.format_filename(path) + ("" if frame is None else f"#{frame}")


def _text(path: str, frame: int | None, found: Prediction | ImageError) -> str:
    name = _name(path, frame)
    if isinstance(found, ImageError):
        return f"{name}\terror: {found}"
    return f"{name}\t{found.label}\t{found.confidence:.3f}" + "\tunknown" * found.unknown


def _json(path: str, frame: int | None, found: Prediction | ImageError) -> str:
    where = {"path": path} if frame is None else {"path": path, "frame": frame}
    outcome = {"error": str(found)} if isinstance(found, ImageError) else found.as_dict()
    return json.dumps({**where, **outcome})


def _csv(path: str, frame: int | None, found: Prediction | ImageError) -> str:
    cells = (
        ["", "", "", str(found)]
        if isinstance(found, ImageError)
        else [found.label, f"{found.confidence:.4f}", str(found.unknown).lower(), ""]
    )
    file, cells = io.StringIO(), [_name(path, frame), *cells]
    safe = ["'" * cell.lstrip(" ").startswith(_FORMULAS) + cell for cell in cells]
    csv.writer(file, quoting=csv.QUOTE_ALL).writerow(safe)  # some spreadsheets split at ; too
    return file.getvalue().removesuffix("\r\n")
