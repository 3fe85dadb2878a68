"""Print predictions as text, as JSON Lines or as CSV."""

import csv
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import click

from edgecdl_runtime import EdgecdlError, ImageError, Prediction

top_option = click.option(
    "--top", type=click.IntRange(1, 1000), default=None, help="Also give so many likeliest classes."
)
_COLUMNS = ("path", "predicted", "confidence", "unknown", "error")
_FORMULAS = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class Result:
    path: str
    frame: int | None
    outcome: Prediction | EdgecdlError
    camera: str | None = None  # on a device that names its cameras
    region: str | None = None

    @property
    def name(self) -> str:
        name = click.format_filename(self.path) + ("" if self.frame is None else f"#{self.frame}")
        return "\t".join(filter(None, [name, self.camera, self.region]))

    def top(self, count: int) -> dict[str, float]:
        return self.outcome.top(count) if isinstance(self.outcome, Prediction) else {}


def print_predictions(
    results: Iterable[Result], form: Literal["text", "json", "csv"], top: int | None
) -> None:
    """Print a line for each. Unreadable images stop nothing, but fail the command."""
    line, failures, count = {"text": _text, "json": _json, "csv": _csv}[form], 0, top or 0
    if form == "csv":  # without the mark, Excel misreads every name that is not ASCII
        more = (f"{name}_{n}" for n in range(2, count + 1) for name in ("predicted", "confidence"))
        click.echo("\ufeff" + ",".join([*_COLUMNS, *more]))
    for result in results:
        failures += isinstance(result.outcome, EdgecdlError)
        click.echo(line(result, count))
    if failures:
        raise ImageError(f"{failures} of the images could not be read; see the lines with `error`")


def _text(result: Result, top: int) -> str:
    if isinstance(found := result.outcome, EdgecdlError):
        return f"{result.name}\terror: {found}"
    pairs = (f"{label}\t{share:.3f}" for label, share in found.top(max(top, 1)).items())
    return "\t".join([result.name, *pairs]) + "\tunknown" * found.unknown


def _json(result: Result, top: int) -> str:
    where = {name: getattr(result, name) for name in ("path", "frame", "camera", "region")}
    found = result.outcome
    outcome = {"error": str(found)} if isinstance(found, EdgecdlError) else found.as_dict()
    values = {name: value for name, value in where.items() if value is not None} | outcome
    return json.dumps(values | ({"probabilities": best} if (best := result.top(top)) else {}))


def _csv(result: Result, top: int) -> str:
    cells = (
        ["", "", "", str(found)]
        if isinstance(found := result.outcome, EdgecdlError)
        else [found.label, f"{found.confidence:.4f}", str(found.unknown).lower(), ""]
    )
    others = list(result.top(top).items())[1:]
    cells += [cell for label, share in others for cell in (label, f"{share:.4f}")]
    cells += [""] * 2 * (top - 1 - len(others))
    file, cells = io.StringIO(), [result.name, *cells]
    safe = ["'" * cell.lstrip(" ").startswith(_FORMULAS) + cell for cell in cells]
    csv.writer(file, quoting=csv.QUOTE_ALL).writerow(safe)  # some spreadsheets split at ; too
    return file.getvalue().removesuffix("\r\n")
