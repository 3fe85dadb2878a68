"""The buffer's file: samples, statistics, and the packs that wait for the host's receipt.

Samples are numbered as they are written, and a pack is a range of those numbers. So making a pack
copies nothing, and it can be made again until the host has it. Each method is one transaction, so
threads and processes may share a buffer. A damaged file is set aside, and a new one is begun.
"""

import os
import shutil
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from edgecdl_runtime.device import tables
from edgecdl_runtime.device.allowance import burst
from edgecdl_runtime.device.selection import OVERHEAD, Candidate, Selection
from edgecdl_runtime.device.settings import MIB, Settings
from edgecdl_runtime.device.tables import Contents, Totals
from edgecdl_runtime.errors import StorageError
from edgecdl_runtime.formats.pack import (
    MAIN_CAMERA,
    Cameras,
    Condition,
    Pack,
    PackManifest,
    Sample,
    pack_name,
)
from edgecdl_runtime.statistics.summary import Statistics, joined
from edgecdl_runtime.system.database import transaction

MAX_WAITING_PACKS = 16
LEFT_FREE = 64 * MIB  # of the disk, which samples never take
_COMMIT_BYTES = 96 * 1024  # the pages that any commit may touch, with their journal
# How far each may draw on the allowance, so that the later ones are never starved.
ON_REQUEST, _FOR_SAMPLES, ROUTINE, AT_EXIT = 0.5, 0.8, 0.9, 1.0
_STATISTICS_SHARE = 0.5  # of the allowance, at most: they grow with the classes, and can wait
_OPEN = threading.Lock()  # a child that was forked during a transaction would find SQLite locked
os.register_at_fork(
    before=_OPEN.acquire, after_in_parent=_OPEN.release, after_in_child=_OPEN.release
)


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
            return tables.read_contents(database)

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
            before, limit = tables.read_contents(database), share * burst(self.settings)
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
            tables.replace_samples(database, before.samples, selection)
            if with_statistics:
                whole = joined(statistics, before.statistics)
                tables.save_statistics(database, {camera: whole[camera] for camera in statistics})
            tables.save_totals(
                database,
                totals,
                frames=totals.frames + frames.total(),
                cameras=dict(Counter(totals.cameras) + frames),
                backend=backend,
                allowance=totals.allowance.plus(sum(map(_written, selection.unwritten()))),
            )
            return Committed(tables.read_contents(database), with_statistics)

    def is_spent(self, totals: Totals) -> bool:
        """Whether the allowance is too low even to count frames."""
        return self._charged(totals, _COMMIT_BYTES).allowance.spent > ROUTINE * burst(self.settings)

    def newest(self, count: int) -> list[Sample]:
        with self._transaction() as database:
            query = "SELECT number FROM samples ORDER BY number DESC LIMIT ?"
            numbers = [number for (number,) in database.execute(query, (count,))]
            return tables.read_samples(database, numbers[-1], numbers[0]) if numbers else []

    def seal(self, device: str, condition: Condition, *, by_hand: bool) -> Pack:
        """Make the next pack, of what has come since the last.

        One made by hand has every sample. It waits like any other, in case it is lost, but only
        until the next such. While too many wait, a pack tells only the device's condition, and the
        buffer goes on choosing.
        """
        with self._transaction() as database:
            totals = tables.read_totals(database)
            count, size = database.execute(
                "SELECT count(*), total(length(manifest) + coalesce(length(cameras), 0)) FROM packs"
            ).fetchone()
            held = not by_hand and (
                count >= MAX_WAITING_PACKS or size > self.settings.max_mib * MIB
            )
            statistics = {} if held else tables.read_statistics(database)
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
            pack = Pack(manifest, tables.read_samples(database, first, last), cameras=others)
            if by_hand:
                database.execute("DELETE FROM packs WHERE first = 0")
            if not pack.is_empty:
                row = (pack_name(manifest), first, last, manifest.to_json(), others.to_json())
                database.execute("INSERT INTO packs VALUES (?, ?, ?, ?, ?)", row)
            tables.save_statistics(
                database, {name: own.restarted() for name, own in statistics.items()}
            )
            size = 2 * commit_bytes(statistics) if statistics else _COMMIT_BYTES
            totals = self._charged(totals, size)
            tables.save_totals(
                database, totals, counter=manifest.counter, packed=max(last, totals.packed)
            )
            return pack

    def waiting_pack(self, name: str) -> Pack:
        """Make a pack again, less any samples that have had to give way to newer ones."""
        with self._transaction() as database:
            query = "SELECT first, last, manifest, cameras FROM packs WHERE name = ?"
            first, last, manifest, cameras = database.execute(query, (name,)).fetchone()
            others = tables.parsed(Cameras, cameras) if cameras else Cameras()
            samples = tables.read_samples(database, first, last)
            return Pack(tables.parsed(PackManifest, manifest), samples, cameras=others)

    def forget_camera(self, name: str) -> None:
        with self._transaction() as database:
            totals = tables.read_totals(database)
            database.execute("DELETE FROM cameras WHERE name = ?", (name,))
            tables.save_totals(
                database, totals, cameras={c: n for c, n in totals.cameras.items() if c != name}
            )

    def acknowledge(self, names: Collection[str]) -> None:
        """Forget the packs that the host has, and their samples."""
        with self._transaction() as database:
            for name, *span in database.execute("SELECT name, first, last FROM packs").fetchall():
                if name in names:
                    database.execute("DELETE FROM samples WHERE number BETWEEN ? AND ?", span)
                    database.execute("DELETE FROM packs WHERE name = ?", (name,))

    def renew_installation(self) -> None:
        with self._transaction() as database:
            tables.save_totals(
                database,
                tables.read_totals(database),
                installation=Totals().installation,
                counter=0,
            )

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
                with transaction(self._path, tables.SCHEMAS) as database:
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
