"""The buffer: a bounded SQLite store of samples and running GMM statistics.

When it is full, the first sample to go is one that a pack already holds, then one of the
largest predicted class. Within a class the lowest content hashes stay, which is a uniform draw
from the distinct frames, whatever their order and however often each came.
"""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.files import OWNER_ONLY
from edgecdl_runtime.gmm import Gmm

_SCHEMA = 1
_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS samples (
    hash BLOB PRIMARY KEY, label TEXT NOT NULL, packed INTEGER NOT NULL, image BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS eviction ON samples (packed, label, hash);
CREATE TABLE IF NOT EXISTS totals (frames INTEGER NOT NULL, packs INTEGER NOT NULL, gmm BLOB);
INSERT INTO totals SELECT 0, 0, NULL WHERE NOT EXISTS (SELECT 1 FROM totals);
PRAGMA user_version = {_SCHEMA};
COMMIT;
"""


@dataclass(frozen=True)
class Limits:
    samples: int = 2000
    bytes: int = 128 * 2**20


@dataclass(frozen=True)
class Sample:
    label: str  # as predicted
    image: bytes


@dataclass(frozen=True)
class Contents:
    frames: int  # classified since `device init`
    samples: int
    bytes: int
    statistics: Gmm | None


class Buffer:
    """Each call is one transaction on its own connection, so threads and processes may share it."""

    def __init__(self, path: Path, limits: Limits | None = None) -> None:
        self._path = path
        self._limits = limits or Limits()
        if not path.exists():
            path.touch(OWNER_ONLY)

    def add(self, samples: Sequence[Sample], statistics: Gmm) -> None:
        """Offer samples, and count their frames. Statistics of another model are replaced."""
        with self._transaction() as database:
            frames = int(statistics.counts.sum())
            before = self._contents(database).statistics
            if before and before.model == statistics.model:
                statistics = before.merge(statistics)
            database.execute(
                "UPDATE totals SET frames = frames + ?, gmm = ?", (frames, statistics.to_json())
            )
            database.executemany(
                "INSERT OR IGNORE INTO samples VALUES (?, ?, 0, ?)",
                [(_hash(sample.image), sample.label, sample.image) for sample in samples],
            )
            self._evict(database)

    def contents(self) -> Contents:
        with self._transaction() as database:
            return self._contents(database)

    def take(self) -> tuple[int, list[bytes], Gmm | None]:
        """Return the next pack's counter, the samples and the statistics. Nothing is removed."""
        with self._transaction() as database:
            database.execute("UPDATE totals SET packs = packs + 1")
            (counter,) = database.execute("SELECT packs FROM totals").fetchone()
            images = [row[0] for row in database.execute("SELECT image FROM samples ORDER BY hash")]
            return counter, images, self._contents(database).statistics

    def mark_packed(self, images: Sequence[bytes]) -> None:
        """Let samples that are safely in a pack give way to new ones."""
        with self._transaction() as database:
            database.executemany(
                "UPDATE samples SET packed = 1 WHERE hash = ? AND NOT packed",
                [(_hash(image),) for image in images],
            )

    def _evict(self, database: sqlite3.Connection) -> None:
        count, size = _size(database)
        while count > self._limits.samples or size > self._limits.bytes:
            (key,) = database.execute(
                "SELECT max(hash) FROM samples GROUP BY packed, label "
                "ORDER BY packed DESC, count(*) DESC, max(hash) DESC LIMIT 1"
            ).fetchone()
            query = "DELETE FROM samples WHERE hash = ? RETURNING length(image)"
            count, size = count - 1, size - database.execute(query, (key,)).fetchall()[0][0]

    def _contents(self, database: sqlite3.Connection) -> Contents:
        frames, gmm = database.execute("SELECT frames, gmm FROM totals").fetchone()
        return Contents(frames, *_size(database), Gmm.from_json(gmm, self._path) if gmm else None)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = EXTRA")  # commits outlast a power cut
                (schema,) = database.execute("PRAGMA user_version").fetchone()
                if schema > _SCHEMA:
                    raise FormatError(
                        f"{self._path} has the newer schema {schema}; upgrade edgecdl"
                    )
                if schema == 0:
                    database.executescript(_TABLES)
                database.execute("BEGIN IMMEDIATE")
                yield database
                database.execute("COMMIT")
        except sqlite3.Error as error:
            raise FormatError(
                f"the buffer {self._path} cannot be used ({error}); free some disk space or, "
                "if it is damaged, delete it"
            ) from None


def _size(database: sqlite3.Connection) -> tuple[int, int]:
    count, size = database.execute("SELECT count(*), total(length(image)) FROM samples").fetchone()
    return count, int(size)


def _hash(image: bytes) -> bytes:
    return hashlib.sha256(image).digest()
