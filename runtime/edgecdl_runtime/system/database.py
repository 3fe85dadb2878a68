"""SQLite files whose commits outlast a power cut."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.system.files import OWNER_ONLY


@contextmanager
def transaction(
    path: Path, schemas: Sequence[str], *, erase: bool = False
) -> Iterator[sqlite3.Connection]:
    """Commit all that the block does, or none of it. With `erase`, what it deletes is overwritten.

    Each of the `schemas` is the SQL that takes the file from the one before, starting with an empty
    file. It uses a rollback journal: the SQLite in JetPack has a race in its write-ahead log.
    """
    if not path.exists():
        path.touch(OWNER_ONLY)
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = EXTRA")
        database.execute(f"PRAGMA secure_delete = {'ON' if erase else 'FAST'}")
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if found not in range(256):
            raise sqlite3.DatabaseError("its header is damaged")
        if found > len(schemas):
            raise FormatError(f"{path} has the newer schema {found}; upgrade edgecdl")
        if steps := ";".join(schemas[found:]):
            database.executescript(f"BEGIN; {steps}; PRAGMA user_version = {len(schemas)}; COMMIT")
        database.execute("BEGIN")
        yield database
        database.execute("COMMIT")
