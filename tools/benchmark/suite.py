"""The images of a benchmark: a `<domain>/{train,test}/<class>` tree, and an order."""

import csv
import random
from collections.abc import Sequence
from pathlib import Path

from edgecdl.data.listing import Entry, read_listing
from edgecdl_runtime.system.records import Record


class Suite(Record):
    root: Path
    domains: list[str]
    limit: int | None  # most training images in a domain
    validation: float  # share of the training images that is scored in place of the test set

    def train(self, domain: str) -> list[Entry]:
        return self._split(domain)[0][: self.limit]

    def scored(self, domain: str) -> list[Entry]:
        if self.validation:
            return self._split(domain)[1]
        return read_listing(self.root / domain / "test")

    def _split(self, domain: str) -> tuple[list[Entry], list[Entry]]:
        entries = read_listing(self.root / domain / "train")
        random.Random(0).shuffle(entries)
        held = round(self.validation * len(entries))
        return entries[held:], entries[:held]


def write_listing(entries: Sequence[Entry], path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [(entry.path.absolute(), entry.label) for entry in entries]
        csv.writer(file).writerows([("path", "label"), *rows])
    return path
