"""What the tools share: how they run, keep their results and print them."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from edgecdl_runtime import EdgecdlError
from edgecdl_runtime.system.files import write_atomically

log = logging.getLogger("tools")


class Tool(click.Command):
    """Logs its progress, and turns a failure that a user can mend into one line."""

    def invoke(self, ctx: click.Context) -> object:
        log.handlers = [logging.StreamHandler()]
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except EdgecdlError as error:
            raise click.ClickException(str(error)) from None


def remembered(path: Path, key: object, measure: Callable[..., Any], *arguments: object) -> Any:
    """Return the result that the JSON file has for `key`, or measure and save it."""
    results = json.loads(path.read_bytes()) if path.exists() else {}
    if str(key) not in results:
        results[str(key)] = measure(*arguments)
        log.info("%s: %s", key, results[str(key)])
        write_atomically(path, json.dumps(results, indent=1).encode())
    return results[str(key)]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
