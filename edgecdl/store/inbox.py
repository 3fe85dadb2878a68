"""What the devices have sent: `inbox.sqlite`. Hold the fleet's lock around what writes.

A pack is stored in one transaction with its name, so it counts once however often it comes.
A sample that a round has used is the library's from then on. Only its hash stays here.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from edgecdl.rounds.history import now
from edgecdl.store.database import Database
from edgecdl_runtime.formats.pack import MAIN_CAMERA, Condition, Installed, Pack, Sample, pack_name
from edgecdl_runtime.statistics.summary import Statistics
from edgecdl_runtime.system.files import sha256

Judge = Callable[[Statistics, int | None], float]  # the drift, on a device that runs this release
_RECEIPTS = 64  # names in each, which is more than can wait on a device
_SCHEMAS = (
    """
CREATE TABLE packs (
    number INTEGER PRIMARY KEY, device TEXT, installation TEXT, counter INTEGER, name TEXT,
    digest TEXT, empty INTEGER, UNIQUE (device, installation, counter, digest));
CREATE TABLE samples (
    number INTEGER PRIMARY KEY AUTOINCREMENT, device TEXT, key BLOB, batch TEXT,
    used INTEGER DEFAULT 0, model TEXT, drift REAL, UNIQUE (device, key));
CREATE INDEX newest ON samples (device, number);
CREATE INDEX received ON packs (device, number);
CREATE TABLE images (number INTEGER PRIMARY KEY, image BLOB);
CREATE TRIGGER together AFTER DELETE ON samples
    BEGIN DELETE FROM images WHERE number = old.number; END;
CREATE TABLE devices (
    name TEXT PRIMARY KEY, contact TEXT, condition BLOB, drift REAL, flag TEXT, statistics BLOB);
CREATE TABLE set_aside (number INTEGER PRIMARY KEY AUTOINCREMENT, time TEXT, reason TEXT)
""",
    f"""
ALTER TABLE samples ADD COLUMN camera TEXT DEFAULT '{MAIN_CAMERA}';
ALTER TABLE samples ADD COLUMN visit TEXT
""",
    "ALTER TABLE devices ADD COLUMN installed BLOB",
)


@dataclass(frozen=True)
class Contact:
    time: str  # when the host took its latest pack
    condition: Condition
    drift: float | None  # as the device's own status gave it then
    flag: str | None  # why its camera seems broken
    installed: Installed | None  # 0.1.0 does not tell


@dataclass(frozen=True)
class Held:
    number: int
    device: str
    used: bool
    sample: Sample


@dataclass(frozen=True)
class SetAside:
    number: int
    time: str
    reason: str


class Inbox:
    def __init__(self, store: Path) -> None:
        remedy = "move it away, which loses only the devices' samples and last contacts"
        self.database = Database(store / "inbox.sqlite", _SCHEMAS, remedy)

    def add(self, pack: Pack, flag: str | None, room: int, judge: Judge) -> int | None:
        """Return the number of new samples, or None for a pack that has come before.

        The samples of a pack with a `flag` are left out. A device keeps `room` samples.
        """
        manifest = pack.manifest
        mine = "packs WHERE device = ? AND installation = ?"
        identity = (manifest.device, manifest.installation)
        # A device that was restored from a disk image may use a counter twice, for other contents.
        row = (*identity, manifest.counter, sha256(manifest.to_json()))
        with self.database.transaction() as database:
            query = f"SELECT count(*), total(NOT empty) FROM {mine} AND counter > ?"
            later, later_with_frames = database.execute(query, row[:3]).fetchone()
            query = f"SELECT 1 FROM {mine} AND counter = ? AND digest = ?"
            known = database.execute(query, row).fetchone()
            if not later:  # an empty pack is remembered only while it is the newest
                database.execute(f"DELETE FROM {mine} AND empty", identity)
            if not later or not pack.is_empty:
                database.execute(
                    "REPLACE INTO packs (device, installation, counter, digest, name, empty) "
                    "VALUES (?, ?, ?, ?, ?, ?)",
                    (*row, pack_name(manifest), pack.is_empty),
                )
            if known:
                return None
            added = 0 if flag else _store(database, pack, room)
            _note_condition(database, pack, latest=not later)
            _note_frames(
                database, pack, flag, 1 - added / room, judge, latest=not later_with_frames
            )
            return added

    def receipts(self, device: str) -> list[str]:
        query = "SELECT name FROM packs WHERE device = ? ORDER BY number DESC LIMIT ?"
        return [name for (name,) in self.database.rows(query, device, _RECEIPTS)]

    def contacts(self) -> dict[str, Contact]:
        query = "SELECT name, contact, condition, drift, flag, installed FROM devices"
        return {
            name: Contact(
                time,
                Condition.from_json(condition, self.database.path),
                drift,
                flag,
                installed and Installed.from_json(installed, self.database.path),
            )
            for name, time, condition, drift, flag, installed in self.database.rows(query)
        }

    def releases(self) -> dict[str, int]:
        """Return the release that each device last said it runs."""
        found = {name: contact.condition.release for name, contact in self.contacts().items()}
        return {name: release for name, release in found.items() if release is not None}

    def running(self) -> set[int]:
        return set(self.releases().values())

    def statistics(self, device: str) -> Statistics | None:
        with self.database.transaction() as database:
            return _statistics(database, device)

    def waiting(self) -> dict[str, dict[str | None, int]]:
        """Count each device's unused samples, by the batch that last tried them."""
        counts: dict[str, dict[str | None, int]] = {}
        query = "SELECT device, batch, count(*) FROM samples WHERE NOT used GROUP BY device, batch"
        for device, batch, count in self.database.rows(query):
            counts.setdefault(device, {})[batch] = count
        return counts

    def count(self, device: str) -> int:
        query = "SELECT count(*) FROM samples WHERE device = ? AND NOT used"
        return int(self.database.rows(query, device)[0][0])

    def peak(self, device: str, model: str, refused: Collection[str | None]) -> float:
        """Return the highest drift in the packs whose samples wait, and have not been `refused`."""
        query = (
            "SELECT batch, max(drift) FROM samples WHERE device = ? AND model = ? AND NOT used "
            "GROUP BY batch"
        )
        rows = self.database.rows(query, device, model)
        return float(max((peak for batch, peak in rows if batch not in refused), default=0))

    def samples(self, device: str, limit: int) -> list[Sample]:
        """Return those that wait, the newest first."""
        query = (
            "SELECT image, camera, visit FROM samples JOIN images USING (number) "
            "WHERE device = ? AND NOT used ORDER BY number DESC LIMIT ?"
        )
        return [Sample(*row) for row in self.database.rows(query, device, limit)]

    def each(self) -> Iterator[Held]:
        """Yield every sample whose image is here."""
        query = (
            "SELECT number, device, used, image, camera, visit FROM samples "
            "JOIN images USING (number)"
        )
        with self.database.transaction() as database:
            for number, device, used, *sample in database.execute(query):
                yield Held(number, device, bool(used), Sample(*sample))

    def tag(self, devices: Collection[str], batch: str) -> None:
        """Name their waiting samples. A round's record carries the name, and so settles them."""
        with self.database.transaction() as database:
            query = "UPDATE samples SET batch = ? WHERE device = ? AND NOT used"
            database.executemany(query, [(batch, device) for device in devices])

    def mark_used(self, batches: Collection[str]) -> None:
        for (batch,) in self.database.rows("SELECT DISTINCT batch FROM samples WHERE NOT used"):
            if batch in batches:
                self.database.rows("UPDATE samples SET used = 1 WHERE batch = ?", batch)
        self.drop_used()

    def drop_used(self) -> None:
        self.database.rows(
            "DELETE FROM images WHERE number IN (SELECT number FROM samples WHERE used)"
        )

    def delete(self, numbers: Iterable[int]) -> None:
        with self.database.transaction() as database:
            database.executemany("DELETE FROM samples WHERE number = ?", zip(numbers))

    def withdraw(self, device: str) -> int:
        """Delete all that a device has sent; return how many of its samples were waiting."""
        waiting = self.count(device)
        with self.database.transaction() as database:
            database.execute("DELETE FROM samples WHERE device = ?", (device,))
            database.execute("DELETE FROM devices WHERE name = ?", (device,))
        return waiting

    def set_aside(self, reason: str, keep: int) -> int:
        """Record why a file was not taken, and return its number."""
        with self.database.transaction() as database:
            query = "INSERT INTO set_aside VALUES (NULL, ?, ?)"
            number = database.execute(query, (now(), reason)).lastrowid or 0
            database.execute("DELETE FROM set_aside WHERE number <= ?", (number - keep,))
            return number

    def set_aside_files(self) -> list[SetAside]:
        return [
            SetAside(*row) for row in self.database.rows("SELECT * FROM set_aside ORDER BY number")
        ]


def _statistics(database: sqlite3.Connection, device: str) -> Statistics | None:
    row = database.execute("SELECT statistics FROM devices WHERE name = ?", (device,)).fetchone()
    return Statistics.from_json(row[0], device) if row and row[0] else None


def _update(database: sqlite3.Connection, device: str, **values: object) -> None:
    columns = ", ".join(f"{name} = ?" for name in values)
    database.execute(f"UPDATE devices SET {columns} WHERE name = ?", (*values.values(), device))


def _note_condition(database: sqlite3.Connection, pack: Pack, *, latest: bool) -> None:
    """Only the latest pack tells how a device is now."""
    device, told = pack.manifest.device, pack.manifest.condition
    database.execute("INSERT OR IGNORE INTO devices (name) VALUES (?)", (device,))
    before = _condition(database, device)
    if before and not told.rejected and (before.rejected or 0) > (told.release or 0):
        told = told.model_copy(update={"rejected": before.rejected})  # it outlasts a re-flash
    if latest or not before:
        installed = pack.installed.to_json() if pack.installed else None
        _update(database, device, contact=now(), condition=told.to_json(), installed=installed)


def _condition(database: sqlite3.Connection, device: str) -> Condition | None:
    (told,) = database.execute("SELECT condition FROM devices WHERE name = ?", (device,)).fetchone()
    return Condition.from_json(told, device) if told else None


def _note_frames(
    database: sqlite3.Connection,
    pack: Pack,
    flag: str | None,
    kept: float,
    judge: Judge,
    *,
    latest: bool,
) -> None:
    """A late pack's frames count too. The earlier class mix fades as its samples do, to `kept`."""
    device, sent = pack.manifest.device, pack.manifest.statistics
    held = _statistics(database, device)
    if sent and sent.count:
        if held:
            held = held.model_copy(update={"distinct": kept * held.distinct})
        held = sent.after_pack(held) if latest or held is None else held.after_pack(sent)
        _update(database, device, statistics=held.to_json())
    if latest and not pack.is_empty:
        _update(database, device, flag=flag)
    told = _condition(database, device)
    _update(database, device, drift=judge(held, told.release) if held and told else 0.0)


def _store(database: sqlite3.Connection, pack: Pack, room: int) -> int:
    device, sent, added = pack.manifest.device, pack.manifest.statistics, 0
    drift = (sent.model, sent.peak) if sent else (None, None)
    query = (
        "INSERT OR IGNORE INTO samples (device, key, model, drift, camera, visit) "
        "VALUES (?, ?, ?, ?, ?, ?)"
    )
    for sample in pack.samples:
        row = (device, hashlib.sha256(sample.image).digest(), *drift, sample.camera, sample.visit)
        if (cursor := database.execute(query, row)).rowcount:
            database.execute("INSERT INTO images VALUES (?, ?)", (cursor.lastrowid, sample.image))
            added += 1
    database.execute(
        "DELETE FROM samples WHERE number IN "
        "(SELECT number FROM samples WHERE device = ? ORDER BY number DESC LIMIT -1 OFFSET ?)",
        (device, room),
    )
    return added
