"""What the devices have sent: `inbox.sqlite`. Hold the project's lock around what writes.

A pack is stored in one transaction with its name, so it counts once however often it comes.
A sample that a round has used is the library's from then on. Only its hash stays here.
"""

import hashlib
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from edgecdl.rounds.history import now
from edgecdl.store.database import Database
from edgecdl_runtime.formats.pack import MAIN_CAMERA, Condition, Pack, Sample, pack_name
from edgecdl_runtime.statistics.summary import Statistics
from edgecdl_runtime.system.files import sha256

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
)


@dataclass(frozen=True)
class Contact:
    time: str  # when the host took its latest pack
    condition: Condition
    drift: float | None  # the highest in its last pack that had frames
    flag: str | None  # why its camera seems broken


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

    def add(self, pack: Pack, flag: str | None, room: int) -> int | None:
        """Return the number of new samples, or None for a pack that has come before.

        Of a pack with a `flag`, only the device's condition is kept. A device keeps `room` samples.
        """
        manifest = pack.manifest
        mine = "packs WHERE device = ? AND installation = ?"
        identity = (manifest.device, manifest.installation)
        # A device that was restored from a disk image may use a counter twice, for other contents.
        row = (*identity, manifest.counter, sha256(manifest.to_json()))
        with self.database.transaction() as database:
            (highest,) = database.execute(f"SELECT max(counter) FROM {mine}", identity).fetchone()
            query = f"SELECT 1 FROM {mine} AND counter = ? AND digest = ?"
            known = database.execute(query, row).fetchone()
            latest = highest is None or manifest.counter >= highest
            if latest:  # an empty pack is remembered only while it is the newest
                database.execute(f"DELETE FROM {mine} AND empty", identity)
            if latest or not pack.is_empty:
                database.execute(
                    "REPLACE INTO packs (device, installation, counter, digest, name, empty) "
                    "VALUES (?, ?, ?, ?, ?, ?)",
                    (*row, pack_name(manifest), pack.is_empty),
                )
            if known:
                return None
            added = 0 if flag else _store(database, pack, room)
            _note(database, pack, flag, 1 - added / room, latest=latest)
            return added

    def receipts(self, device: str) -> list[str]:
        query = "SELECT name FROM packs WHERE device = ? ORDER BY number DESC LIMIT ?"
        return [name for (name,) in self.database.rows(query, device, _RECEIPTS)]

    def contacts(self) -> dict[str, Contact]:
        rows = self.database.rows("SELECT name, contact, condition, drift, flag FROM devices")
        return {
            name: Contact(time, Condition.from_json(condition, self.database.path), drift, flag)
            for name, time, condition, drift, flag in rows
        }

    def running(self) -> set[int]:
        """Return the releases that devices last said they run."""
        found = (contact.condition.release for contact in self.contacts().values())
        return {release for release in found if release is not None}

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


def _note(
    database: sqlite3.Connection, pack: Pack, flag: str | None, kept: float, *, latest: bool
) -> None:
    """Only the latest pack tells how a device is now. A late one's statistics still count.

    The earlier class mix fades as its samples do, to the share `kept`.
    """
    device, sent = pack.manifest.device, pack.manifest.statistics
    database.execute("INSERT OR IGNORE INTO devices (name) VALUES (?)", (device,))

    def update(**values: object) -> None:
        columns = ", ".join(f"{name} = ?" for name in values)
        database.execute(f"UPDATE devices SET {columns} WHERE name = ?", (*values.values(), device))

    query = "SELECT contact FROM devices WHERE name = ?"
    if latest or database.execute(query, (device,)).fetchone() == (None,):
        update(contact=now(), condition=pack.manifest.condition.to_json())
        if flag or (sent and sent.count):
            update(drift=sent.peak if sent else None, flag=flag)
    if sent and sent.count and not flag:
        held = _statistics(database, device)
        if held:
            held = held.model_copy(update={"distinct": kept * held.distinct})
        merged = sent.after(held) if latest or held is None else held.after(sent)
        update(statistics=merged.to_json())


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
