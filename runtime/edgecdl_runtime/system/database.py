"""SQLite files whose commits outlast a power cut."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.system.files import OWNER_ONLY
from edgecdl_runtime.system.records import SCHEMA


@contextmanager
def transaction(path: Path, tables: str) -> Iterator[sqlite3.Connection]:
    """Commit all that the block does, or none of it. A new file is given the `tables`.

    It uses a rollback journal: the SQLite in JetPack has a race in its write-ahead log.
    """
    if not path.exists():
        path.touch(OWNER_ONLY)
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database:
        database.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = FAST")
        (schema,) = database.execute("PRAGMA user_version").fetchone()
        if schema not in range(256):
            raise sqlite3.DatabaseError("its header is damaged")
        if schema > SCHEMA:
            raise FormatError(f"{path} has the newer schema {schema}; upgrade edgecdl")
        if schema == 0:
            database.executescript(f"BEGIN; {tables}; PRAGMA user_version = {SCHEMA}; COMMIT")
        database.execute("BEGIN")
        yield database
        database.execute("COMMIT")
