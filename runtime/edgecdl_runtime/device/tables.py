"""The buffer's tables, and reading and writing their rows. Damage raises `DatabaseError`."""

import hashlib
import re
import secrets
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from edgecdl_runtime.device.allowance import Allowance
from edgecdl_runtime.device.selection import OVERHEAD, Candidate, Claim, Selection
from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.formats.enrolment import DEVICE_NAME
from edgecdl_runtime.formats.pack import (
    MAIN_CAMERA,
    VISIT,
    Sample,
)
from edgecdl_runtime.frames.thumbnails import CELLS, COLOURS
from edgecdl_runtime.statistics.summary import Statistics
from edgecdl_runtime.system.records import Record

SCHEMAS = (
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


def parsed(kind: Any, data: bytes) -> Any:
    try:
        return kind.from_json(data, "a record")
    except FormatError:
        raise sqlite3.DatabaseError("a record cannot be read") from None


def read_totals(database: sqlite3.Connection) -> Totals:
    row = database.execute("SELECT record FROM totals").fetchone()
    return parsed(Totals, row[0]) if row else Totals()


def save_totals(database: sqlite3.Connection, totals: Totals, **changes: Any) -> None:
    record = totals.model_copy(update=changes).to_json()
    database.execute("REPLACE INTO totals VALUES (1, ?)", (record,))


def read_statistics(database: sqlite3.Connection) -> dict[str, Statistics]:
    rows = database.execute("SELECT name, statistics FROM cameras")
    return {_camera(name): parsed(Statistics, record) for name, record in rows}


def save_statistics(database: sqlite3.Connection, statistics: Mapping[str, Statistics]) -> None:
    rows = ((camera, own.rounded().to_json()) for camera, own in statistics.items())
    database.executemany("REPLACE INTO cameras VALUES (?, ?)", rows)


def _camera(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(DEVICE_NAME, name)):
        raise sqlite3.DatabaseError("a camera's name cannot be read")
    return name


def read_contents(database: sqlite3.Connection) -> Contents:
    totals, samples = read_totals(database), []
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
    return Contents(totals, samples, waiting, read_statistics(database))


def replace_samples(
    database: sqlite3.Connection, before: list[Candidate], selection: Selection
) -> None:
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


def read_samples(database: sqlite3.Connection, first: int, last: int) -> list[Sample]:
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
