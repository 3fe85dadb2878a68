"""The host's SQLite files. They hold users' pictures, so what is deleted is overwritten."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgecdl_runtime.errors import StorageError
from edgecdl_runtime.system.database import transaction


@dataclass(frozen=True)
class Database:
    path: Path
    schemas: Sequence[str]
    remedy: str  # for a damaged file

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with transaction(self.path, self.schemas, erase=True) as database:
                yield database
        except sqlite3.Error as error:
            raise StorageError(
                f"{self.path} cannot be used ({error}); free some space or, if it is damaged, "
                f"{self.remedy}"
            ) from None

    def rows(self, query: str, *values: object) -> list[Any]:
        with self.transaction() as database:
            return database.execute(query, values).fetchall()

    def compact(self) -> None:
        """Write the file afresh: deleted bytes can linger in the gaps of its pages."""
        with self.transaction() as database:
            database.executescript("VACUUM; BEGIN")
