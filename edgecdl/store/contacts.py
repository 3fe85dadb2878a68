"""What each pack tells of its device and its cameras. These run in the inbox's transactions."""

import sqlite3
from collections.abc import Callable, Collection

from edgecdl.data.arrivals import Feed
from edgecdl.rounds.history import now
from edgecdl_runtime.formats.pack import Condition, Pack
from edgecdl_runtime.statistics.summary import Statistics

Judge = Callable[[Statistics, int | None], float]  # the drift, on a device that runs this release
_ONE = "device = ? AND name = ?"


def statistics(database: sqlite3.Connection, feed: Feed) -> Statistics | None:
    row = database.execute(f"SELECT statistics FROM cameras WHERE {_ONE}", feed).fetchone()
    return Statistics.from_json(row[0], feed[0]) if row and row[0] else None


def update(database: sqlite3.Connection, feed: Feed, **values: object) -> None:
    database.execute("INSERT OR IGNORE INTO cameras (device, name) VALUES (?, ?)", feed)
    for name, value in values.items():
        database.execute(f"UPDATE cameras SET {name} = ? WHERE {_ONE}", (value, *feed))


def note_condition(database: sqlite3.Connection, pack: Pack, *, latest: bool) -> None:
    """Only the latest pack tells how a device is now."""
    device, told = pack.manifest.device, pack.manifest.condition
    before = _condition(database, device)
    if before and not told.rejected and (before.rejected or 0) > (told.release or 0):
        told = told.model_copy(update={"rejected": before.rejected})  # it outlasts a re-flash
    if latest or not before:
        row = (device, now(), told.to_json(), pack.installed.to_json() if pack.installed else None)
        database.execute("REPLACE INTO contacts VALUES (?, ?, ?, ?)", row)


def note_frames(
    database: sqlite3.Connection, pack: Pack, camera: str, kept: float, *, latest: bool
) -> None:
    """A late pack's frames count too. The earlier class mix fades as its samples do, to `kept`."""
    if sent := pack.statistics.get(camera):
        if held := statistics(database, feed := (pack.manifest.device, camera)):
            held = held.model_copy(update={"distinct": kept * held.distinct})
        joined = sent.after_pack(held) if latest or held is None else held.after_pack(sent)
        update(database, feed, statistics=joined.to_json())


def judge_cameras(
    database: sqlite3.Connection, device: str, judge: Judge, names: Collection[str] | None
) -> None:
    """If the device has told its cameras' `names`, forget any other."""
    told = _condition(database, device)
    rows = database.execute("SELECT name FROM cameras WHERE device = ?", (device,)).fetchall()
    for name in {*(name for (name,) in rows), *(names or ())}:
        if names is not None and name not in names:
            database.execute(f"DELETE FROM cameras WHERE {_ONE}", (device, name))
            continue
        held = statistics(database, (device, name))
        update(database, (device, name), drift=judge(held, told.release) if held and told else 0.0)


def _condition(database: sqlite3.Connection, device: str) -> Condition | None:
    row = database.execute("SELECT condition FROM contacts WHERE name = ?", (device,)).fetchone()
    return Condition.from_json(row[0], device) if row else None
