"""What the devices have sent: `inbox.sqlite`. Hold the fleet's lock around what writes.

A pack is stored in one transaction with its name, so it counts once however often it comes.
A sample that a round has used is the library's from then on. Only its hash stays here.
"""

import hashlib
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from edgecdl.data.arrivals import Feed
from edgecdl.rounds.history import now
from edgecdl.store import contacts
from edgecdl.store.contacts import Judge
from edgecdl.store.database import Database
from edgecdl_runtime.formats.pack import MAIN_CAMERA, Condition, Installed, Pack, Sample, pack_name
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
    "ALTER TABLE devices ADD COLUMN installed BLOB",
    f"""
CREATE TABLE cameras (
    device TEXT, name TEXT, drift REAL, flag TEXT, statistics BLOB, PRIMARY KEY (device, name));
INSERT INTO cameras SELECT name, '{MAIN_CAMERA}', drift, flag, statistics FROM devices;
CREATE TABLE contacts (name TEXT PRIMARY KEY, contact TEXT, condition BLOB, installed BLOB);
INSERT INTO contacts SELECT name, contact, condition, installed FROM devices;
DROP TABLE devices
""",
)


@dataclass(frozen=True)
class Contact:
    time: str  # when the host took its latest pack
    condition: Condition
    installed: Installed | None  # 0.1.0 does not tell


@dataclass(frozen=True)
class Camera:
    drift: float | None  # as the device's own status gave it at its last contact
    flag: str | None  # why it seems broken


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

    def add(self, pack: Pack, flags: Mapping[str, str], room: int, judge: Judge) -> int | None:
        """Return the number of new samples, or None for a pack that has come before.

        The samples of cameras with `flags` are left out. Each camera keeps `room` samples.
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
            contacts.note_condition(database, pack, latest=not later)
            added = 0
            for camera in {*pack.statistics, *(sample.camera for sample in pack.samples)}:
                new = 0 if camera in flags else _store(database, pack, camera, room)
                contacts.note_frames(
                    database, pack, camera, 1 - new / room, latest=not later_with_frames
                )
                if not later_with_frames:
                    contacts.update(database, (manifest.device, camera), flag=flags.get(camera))
                added += new
            contacts.judge_cameras(
                database, manifest.device, judge, None if later else pack.cameras.names
            )
            return added

    def receipts(self, device: str) -> list[str]:
        query = "SELECT name FROM packs WHERE device = ? ORDER BY number DESC LIMIT ?"
        return [name for (name,) in self.database.rows(query, device, _RECEIPTS)]

    def contacts(self) -> dict[str, Contact]:
        query = "SELECT name, contact, condition, installed FROM contacts"
        return {
            name: Contact(
                time,
                Condition.from_json(condition, self.database.path),
                installed and Installed.from_json(installed, self.database.path),
            )
            for name, time, condition, installed in self.database.rows(query)
        }

    def cameras(self) -> dict[str, dict[str, Camera]]:
        """Return each device's."""
        found: dict[str, dict[str, Camera]] = {}
        query = "SELECT device, name, drift, flag FROM cameras ORDER BY device, name"
        for device, name, *told in self.database.rows(query):
            found.setdefault(device, {})[name] = Camera(*told)
        return found

    def releases(self) -> dict[str, int]:
        """Return the release that each device last said it runs."""
        found = {name: contact.condition.release for name, contact in self.contacts().items()}
        return {name: release for name, release in found.items() if release is not None}

    def running(self) -> set[int]:
        return set(self.releases().values())

    def statistics(self, device: str, camera: str = MAIN_CAMERA) -> Statistics | None:
        with self.database.transaction() as database:
            return contacts.statistics(database, (device, camera))

    def waiting(self) -> dict[Feed, dict[str | None, int]]:
        """Count each camera's unused samples, by the batch that last tried them."""
        counts: dict[Feed, dict[str | None, int]] = {}
        query = (
            "SELECT device, camera, batch, count(*) FROM samples WHERE NOT used GROUP BY 1, 2, 3"
        )
        for device, camera, batch, count in self.database.rows(query):
            counts.setdefault((device, camera), {})[batch] = count
        return counts

    def count(self, device: str) -> int:
        query = "SELECT count(*) FROM samples WHERE device = ? AND NOT used"
        return int(self.database.rows(query, device)[0][0])

    def peak(self, feed: Feed, model: str, refused: Collection[str | None]) -> float:
        """Return the highest drift in the packs whose samples wait, and have not been `refused`."""
        query = (
            "SELECT batch, max(drift) FROM samples WHERE device = ? AND camera = ? AND model = ? "
            "AND NOT used GROUP BY batch"
        )
        rows = self.database.rows(query, *feed, model)
        return float(max((peak for batch, peak in rows if batch not in refused), default=0))

    def samples(self, device: str, limit: int, camera: str = MAIN_CAMERA) -> list[Sample]:
        """Return those that wait, the newest first."""
        query = (
            "SELECT image, camera, visit FROM samples JOIN images USING (number) "
            "WHERE device = ? AND camera = ? AND NOT used ORDER BY number DESC LIMIT ?"
        )
        return [Sample(*row) for row in self.database.rows(query, device, camera, limit)]

    def each(self) -> Iterator[Held]:
        """Yield every sample whose image is here."""
        query = (
            "SELECT number, device, used, image, camera, visit FROM samples "
            "JOIN images USING (number)"
        )
        with self.database.transaction() as database:
            for number, device, used, *sample in database.execute(query):
                yield Held(number, device, bool(used), Sample(*sample))

    def tag(self, feeds: Collection[Feed], batch: str) -> None:
        """Name their waiting samples. A round's record carries the name, and so settles them."""
        with self.database.transaction() as database:
            query = "UPDATE samples SET batch = ? WHERE device = ? AND camera = ? AND NOT used"
            database.executemany(query, [(batch, *feed) for feed in feeds])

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
            database.execute("DELETE FROM cameras WHERE device = ?", (device,))
            database.execute("DELETE FROM contacts WHERE name = ?", (device,))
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


def _store(database: sqlite3.Connection, pack: Pack, camera: str, room: int) -> int:
    device, sent, added = pack.manifest.device, pack.statistics.get(camera), 0
    drift = (sent.model, sent.peak) if sent else (None, None)
    query = (
        "INSERT OR IGNORE INTO samples (device, key, model, drift, camera, visit) "
        "VALUES (?, ?, ?, ?, ?, ?)"
    )
    for sample in (sample for sample in pack.samples if sample.camera == camera):
        row = (device, hashlib.sha256(sample.image).digest(), *drift, camera, sample.visit)
        if (cursor := database.execute(query, row)).rowcount:
            database.execute("INSERT INTO images VALUES (?, ?)", (cursor.lastrowid, sample.image))
            added += 1
    database.execute(
        "DELETE FROM samples WHERE number IN (SELECT number FROM samples "
        "WHERE device = ? AND camera = ? ORDER BY number DESC LIMIT -1 OFFSET ?)",
        (device, camera, room),
    )
    return added
