"""The buffer's file: samples, statistics, and the packs that wait for the host's receipt.

Samples are numbered as they are written, and a pack is a range of those numbers. So making a pack
copies nothing, and it can be made again until the host has it. Each method is one transaction, so
threads and processes may share a buffer. A damaged file is set aside, and a new one is begun.
"""

import hashlib
import os
import re
import secrets
import shutil
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import Field

from edgecdl_runtime.device.allowance import Allowance, burst
from edgecdl_runtime.device.selection import OVERHEAD, Candidate, Claim, Selection
from edgecdl_runtime.device.settings import MIB, Settings
from edgecdl_runtime.errors import FormatError, StorageError
from edgecdl_runtime.formats.enrolment import DEVICE_NAME
from edgecdl_runtime.formats.pack import (
    MAIN_CAMERA,
    VISIT,
    Cameras,
    Condition,
    Pack,
    PackManifest,
    Sample,
    pack_name,
)
from edgecdl_runtime.frames.thumbnails import CELLS, COLOURS
from edgecdl_runtime.statistics.summary import Statistics, joined
from edgecdl_runtime.system.database import transaction
from edgecdl_runtime.system.records import Record

MAX_WAITING_PACKS = 16
LEFT_FREE = 64 * MIB  # of the disk, which samples never take
_COMMIT_BYTES = 96 * 1024  # the pages that any commit may touch, with their journal
# How far each may draw on the allowance, so that the later ones are never starved.
ON_REQUEST, _FOR_SAMPLES, ROUTINE, AT_EXIT = 0.5, 0.8, 0.9, 1.0
_STATISTICS_SHARE = 0.5  # of the allowance, at most: they grow with the classes, and can wait
_SCHEMAS = (
    """
CREATE TABLE samples (
    number INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB, label TEXT, role TEXT, score REAL,
    model TEXT, cells BLOB, image BLOB);
CREATE TABLE packs (name TEXT PRIMARY KEY, first INTEGER, last INTEGER, manifest BLOB);
CREATE TABLE totals (one INTEGER PRIMARY KEY, record BLOB)
""",
    "ALTER TABLE samples ADD COLUMN visit TEXT",
    f"""
CREATE TABLE statistics (one INTEGER PRIMARY KEY, record BLOB);
INSERT INTO statistics SELECT 1, json_extract(CAST(record AS TEXT), '$.statistics') FROM totals;
UPDATE totals SET record = json_remove(CAST(record AS TEXT), '$.statistics');
UPDATE samples SET cells = CAST(cells || zeroblob({2 * (CELLS - COLOURS)}) AS BLOB)
""",
    f"""
ALTER TABLE samples ADD COLUMN camera TEXT DEFAULT '{MAIN_CAMERA}';
ALTER TABLE packs ADD COLUMN cameras BLOB;
CREATE TABLE cameras (name TEXT PRIMARY KEY, statistics BLOB);
INSERT INTO cameras SELECT '{MAIN_CAMERA}', record FROM statistics WHERE record IS NOT NULL;
DROP TABLE statistics;
UPDATE totals SET record = json_set(CAST(record AS TEXT), '$.cameras',
    json_object('{MAIN_CAMERA}', json_extract(CAST(record AS TEXT), '$.frames')))
    WHERE json_extract(CAST(record AS TEXT), '$.frames')
""",
)
_OPEN = threading.Lock()  # a child that was forked during a transaction would find SQLite locked
os.register_at_fork(
    before=_OPEN.acquire, after_in_parent=_OPEN.release, after_in_child=_OPEN.release
)


class Totals(Record):
    installation: str = Field(default_factory=lambda: secrets.token_hex(8))
    counter: int = 0  # of the last pack
    packed: int = 0  # the number of the last sample in a pack
    frames: int = 0
    cameras: dict[str, int] = Field(default_factory=dict)  # the frames of each
    backend: str | None = None  # that classified the last of them
    allowance: Allowance = Allowance()
    for_statistics: Allowance = Allowance()  # scaled, so that their share fills it


@dataclass(frozen=True)
class Contents:
    totals: Totals
    samples: list[Candidate]  # without their images
    waiting: list[str]  # the packs' names
    statistics: dict[str, Statistics]  # by camera, since the last pack


@dataclass(frozen=True)
class Committed:
    contents: Contents
    with_statistics: bool


def commit_bytes(statistics: Mapping[str, Statistics]) -> int:
    """Return the most that a commit writes, beside its samples."""
    return _COMMIT_BYTES + 3 * sum(len(own.rounded().to_json()) for own in statistics.values())


class Buffer:
    def __init__(self, state: Path, settings: Settings) -> None:
        self.settings = settings
        self.damaged = state / "buffer.damaged"
        self._path = state / "buffer.sqlite"

    def contents(self) -> Contents:
        with self._transaction() as database:
            return _contents(database)

    def check(self) -> None:
        """Read the whole file's structure, so that damage anywhere is found."""
        with self._transaction() as database:
            if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)

    def add(
        self,
        offered: Sequence[Candidate],
        statistics: Mapping[str, Statistics],
        frames: Counter[str],
        backend: str,
        share: float = ROUTINE,
    ) -> Committed | None:
        """Count frames, and write the statistics and the samples that the caps allow.

        Return None, having written nothing, if even counting would pass `share` of the allowance.
        """
        with self._transaction() as database:
            before, limit = _contents(database), share * burst(self.settings)
            totals = self._charged(before.totals, commit_bytes(statistics))
            with_statistics = max(totals.allowance.spent, totals.for_statistics.spent) <= limit
            if not with_statistics:
                totals = self._charged(before.totals, _COMMIT_BYTES)
                if totals.allowance.spent > limit or not frames:
                    return None
            room = min(
                _FOR_SAMPLES * burst(self.settings) - totals.allowance.spent,
                shutil.disk_usage(self._path).free - LEFT_FREE,
            )
            selection = Selection(self.settings, before.samples)
            for sample in offered:
                if (room := room - _written(sample)) >= 0:
                    selection.offer(sample)
            _replace(database, before.samples, selection)
            if with_statistics:
                whole = joined(statistics, before.statistics)
                _save_statistics(database, {camera: whole[camera] for camera in statistics})
            _save(
                database,
                totals,
                frames=totals.frames + frames.total(),
                cameras=dict(Counter(totals.cameras) + frames),
                backend=backend,
                allowance=totals.allowance.plus(sum(map(_written, selection.unwritten()))),
            )
            return Committed(_contents(database), with_statistics)

    def is_spent(self, totals: Totals) -> bool:
        """Whether the allowance is too low even to count frames."""
        return self._charged(totals, _COMMIT_BYTES).allowance.spent > ROUTINE * burst(self.settings)

    def newest(self, count: int) -> list[Sample]:
        with self._transaction() as database:
            query = "SELECT number FROM samples ORDER BY number DESC LIMIT ?"
            numbers = [number for (number,) in database.execute(query, (count,))]
            return _samples(database, numbers[-1], numbers[0]) if numbers else []

    def seal(self, device: str, condition: Condition, *, by_hand: bool) -> Pack:
        """Make the next pack, of what has come since the last.

        One made by hand has every sample. It waits like any other, in case it is lost, but only
        until the next such. While too many wait, a pack tells only the device's condition, and the
        buffer goes on choosing.
        """
        with self._transaction() as database:
            totals = _totals(database)
            count, size = database.execute(
                "SELECT count(*), total(length(manifest) + coalesce(length(cameras), 0)) FROM packs"
            ).fetchone()
            held = not by_hand and (
                count >= MAX_WAITING_PACKS or size > self.settings.max_mib * MIB
            )
            statistics = {} if held else _statistics(database)
            statistics = {camera: own for camera, own in statistics.items() if own.count}
            manifest = PackManifest(
                device=device,
                installation=totals.installation,
                counter=totals.counter + 1,
                condition=condition,
                statistics=statistics.get(MAIN_CAMERA),
            )
            others = Cameras(
                statistics={c: own for c, own in statistics.items() if c != MAIN_CAMERA}
            )
            query = "SELECT coalesce(max(number), 0) FROM samples"
            last = totals.packed if held else database.execute(query).fetchone()[0]
            first = 0 if by_hand else totals.packed + 1
            pack = Pack(manifest, _samples(database, first, last), cameras=others)
            if by_hand:
                database.execute("DELETE FROM packs WHERE first = 0")
            if not pack.is_empty:
                row = (pack_name(manifest), first, last, manifest.to_json(), others.to_json())
                database.execute("INSERT INTO packs VALUES (?, ?, ?, ?, ?)", row)
            _save_statistics(database, {name: own.restarted() for name, own in statistics.items()})
            size = 2 * commit_bytes(statistics) if statistics else _COMMIT_BYTES
            totals = self._charged(totals, size)
            _save(database, totals, counter=manifest.counter, packed=max(last, totals.packed))
            return pack

    def waiting_pack(self, name: str) -> Pack:
        """Make a pack again, less any samples that have had to give way to newer ones."""
        with self._transaction() as database:
            query = "SELECT first, last, manifest, cameras FROM packs WHERE name = ?"
            first, last, manifest, cameras = database.execute(query, (name,)).fetchone()
            others = _parsed(Cameras, cameras) if cameras else Cameras()
            samples = _samples(database, first, last)
            return Pack(_parsed(PackManifest, manifest), samples, cameras=others)

    def forget_camera(self, name: str) -> None:
        with self._transaction() as database:
            totals = _totals(database)
            database.execute("DELETE FROM cameras WHERE name = ?", (name,))
            _save(database, totals, cameras={c: n for c, n in totals.cameras.items() if c != name})

    def acknowledge(self, names: Collection[str]) -> None:
        """Forget the packs that the host has, and their samples."""
        with self._transaction() as database:
            for name, *span in database.execute("SELECT name, first, last FROM packs").fetchall():
                if name in names:
                    database.execute("DELETE FROM samples WHERE number BETWEEN ? AND ?", span)
                    database.execute("DELETE FROM packs WHERE name = ?", (name,))

    def renew_installation(self) -> None:
        with self._transaction() as database:
            _save(database, _totals(database), installation=Totals().installation, counter=0)

    def _charged(self, totals: Totals, size: int) -> Totals:
        """Count a commit's bytes. All beyond those of any commit are statistics."""
        now, scaled = time.monotonic(), (size - _COMMIT_BYTES) / _STATISTICS_SHARE
        allowances = {
            "allowance": totals.allowance.at(now, self.settings).plus(size),
            "for_statistics": totals.for_statistics.at(now, self.settings).plus(scaled),
        }
        return totals.model_copy(update=allowances)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with _OPEN, FileLock(self._path.with_suffix(".lock"), timeout=60):
            try:
                with transaction(self._path, _SCHEMAS) as database:
                    yield database
            except sqlite3.Error as error:
                if _is_the_disks(error, self._path):
                    raise StorageError(
                        f"the buffer cannot be written ({error}); free some space in "
                        f"{self._path.parent}, or check its disk"
                    ) from None
                self._path.with_name(f"{self._path.name}-journal").unlink(missing_ok=True)
                self._path.replace(self.damaged)
                raise StorageError(
                    f"the buffer was damaged ({error}), so a new one is begun"
                ) from None


def _is_the_disks(error: sqlite3.Error, path: Path) -> bool:
    """Python 3.10 gives no error codes. A damaged header can also make a file read-only."""
    if "readonly" in str(error):
        return not os.access(path, os.W_OK)
    named = any(word in str(error) for word in ("disk", "unable to open", "locked"))
    return named and isinstance(error, sqlite3.OperationalError)


def _written(sample: Candidate) -> int:
    """The image, and the pages that it and the sample that it replaces lie in, twice over."""
    return sample.size + 3 * OVERHEAD


def _parsed(kind: Any, data: bytes) -> Any:
    try:
        return kind.from_json(data, "a record")
    except FormatError:
        raise sqlite3.DatabaseError("a record cannot be read") from None


def _totals(database: sqlite3.Connection) -> Totals:
    row = database.execute("SELECT record FROM totals").fetchone()
    return _parsed(Totals, row[0]) if row else Totals()


def _save(database: sqlite3.Connection, totals: Totals, **changes: Any) -> None:
    record = totals.model_copy(update=changes).to_json()
    database.execute("REPLACE INTO totals VALUES (1, ?)", (record,))


def _statistics(database: sqlite3.Connection) -> dict[str, Statistics]:
    rows = database.execute("SELECT name, statistics FROM cameras")
    return {_camera(name): _parsed(Statistics, record) for name, record in rows}


def _save_statistics(database: sqlite3.Connection, statistics: Mapping[str, Statistics]) -> None:
    rows = ((camera, own.rounded().to_json()) for camera, own in statistics.items())
    database.executemany("REPLACE INTO cameras VALUES (?, ?)", rows)


def _camera(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(DEVICE_NAME, name)):
        raise sqlite3.DatabaseError("a camera's name cannot be read")
    return name


def _contents(database: sqlite3.Connection) -> Contents:
    totals, samples = _totals(database), []
    query = (
        "SELECT number, key, label, role, score, model, cells, length(image), camera FROM samples"
    )
    for number, key, label, role, score, model, blob, size, camera in database.execute(query):
        try:
            claim = Claim(label, role, float(score), _camera(camera))
            cells = np.frombuffer(blob, "<i2", CELLS)
            samples.append(
                Candidate(key, claim, model, cells, size + OVERHEAD, packed=number <= totals.packed)
            )
        except (TypeError, ValueError):
            raise sqlite3.DatabaseError("a sample cannot be read") from None
    waiting = [name for (name,) in database.execute("SELECT name FROM packs ORDER BY rowid")]
    return Contents(totals, samples, waiting, _statistics(database))


def _replace(database: sqlite3.Connection, before: list[Candidate], selection: Selection) -> None:
    """Delete first, so that the file does not grow past its cap."""
    rows = database.execute("SELECT number, key, camera, label FROM samples")
    numbers = {(key, (camera, label)): number for number, key, camera, label in rows}
    gone = [(numbers[old.key, old.claim.pool],) for old in set(before) - set(selection.samples)]
    database.executemany("DELETE FROM samples WHERE number = ?", gone)
    for sample in selection.unwritten():
        claim, cells = sample.claim, sample.cells.astype("<i2").tobytes()
        row = (sample.key, claim.label, claim.role, claim.score, sample.model, cells, sample.image)
        database.execute(
            "INSERT INTO samples VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*row, sample.visit, claim.camera),
        )


def _samples(database: sqlite3.Connection, first: int, last: int) -> list[Sample]:
    """Leave out any image, and any visit's name, that the disk has changed."""
    query = (
        "SELECT key, CAST(image AS BLOB), CAST(coalesce(visit, '') AS BLOB), camera FROM samples "
        "WHERE number BETWEEN ? AND ?"
    )
    return [
        Sample(
            image, _camera(camera), visit.decode() if re.fullmatch(VISIT.encode(), visit) else None
        )
        for key, image, visit, camera in database.execute(query, (first, last))
        if hashlib.sha256(image).digest() == key
    ]
