"""Every image that the project keeps: `library.sqlite`. Hold the project's lock to write.

All that a round or a label export changes is one transaction. What is deleted is overwritten, and
the file shrinks.
"""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from operator import attrgetter
from pathlib import Path

from PIL import Image

from edgecdl.data.pictures import Pictures
from edgecdl.rounds.catalogue import Catalogue, Item, Role
from edgecdl.rounds.naming import Label, Naming
from edgecdl.store.database import Database
from edgecdl_runtime.errors import InputError, StorageError
from edgecdl_runtime.system.records import Record

FILE = "library.sqlite"
_SCHEMAS = (
    """
PRAGMA auto_vacuum = FULL;
CREATE TABLE images (
    number INTEGER PRIMARY KEY, key INTEGER UNIQUE, domain TEXT, device TEXT, camera TEXT,
    "group" INTEGER, labels TEXT, role TEXT, trained INTEGER, rank INTEGER, asked TEXT,
    export INTEGER, has_pixels INTEGER);
CREATE TABLE pixels (key INTEGER PRIMARY KEY, area INTEGER, thumbnail BLOB, file BLOB);
CREATE TABLE exports (
    number INTEGER PRIMARY KEY, name TEXT UNIQUE, domain TEXT, version INTEGER,
    keys TEXT)
""",
    """
CREATE TABLE embeddings (key INTEGER PRIMARY KEY, teacher TEXT, embedding BLOB);
ALTER TABLE exports ADD COLUMN comparison TEXT
""",
    "ALTER TABLE images ADD COLUMN taught INTEGER DEFAULT 0",
)
_FIELDS = [field.name for field in fields(Item)]
_LABELS = _FIELDS.index("labels")
_COLUMNS = ", ".join(f'"{name}"' for name in _FIELDS)
_MARKS = ", ".join("?" * len(_FIELDS))
_PUT_IMAGE = (
    f"REPLACE INTO images (number, {_COLUMNS}) "
    f"VALUES ((SELECT number FROM images WHERE key = ?), {_MARKS})"
)
_PUT_EXPORT = "INSERT OR IGNORE INTO exports VALUES (NULL, ?, ?, ?, ?, ?)"
_PUT_PIXELS = (
    "INSERT INTO pixels VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET area = excluded.area, "
    "thumbnail = excluded.thumbnail, file = excluded.file WHERE excluded.area > area"
)


class Comparison(Record):
    """How an export's version differs from an `earlier` one, on the domain's images."""

    earlier: int
    changed: float  # the share of the predictions
    predictions: dict[int, tuple[str, str]]  # then and now, for a fair sample of those, by key


@dataclass(frozen=True)
class Questions:
    """The record of one label export."""

    name: str
    domain: str
    version: int  # whose predictions and classes it showed
    keys: list[int]  # of its images, by their numbers
    comparison: Comparison | None = None


@dataclass(frozen=True)
class Count:
    domain: str
    labels: tuple[Label, ...]
    role: Role
    images: int


class Library:
    def __init__(self, store: Path) -> None:
        self.database = Database(store / FILE, _SCHEMAS, "restore it from a backup")

    def create(self) -> None:
        with self.database.transaction():
            pass

    def catalogue(self, naming: Naming) -> Catalogue:
        query, parse, items = f"SELECT {_COLUMNS} FROM images ORDER BY number", cache(_labels), []
        with self.database.transaction() as database:
            for row in map(list, database.execute(query)):
                row[_LABELS] = parse(row[_LABELS])
                items.append(Item(*row))
            (exports,) = database.execute("SELECT count(*) FROM exports").fetchone()
        return Catalogue(items, naming, exports)

    def counts(self) -> list[Count]:
        """Count the images that are alike in all these ways. It is quicker than a catalogue."""
        query = (
            "SELECT domain, labels, role, count(*) FROM images WHERE has_pixels GROUP BY 1, 2, 3"
        )
        rows = self.database.rows(query)
        return [Count(domain, _labels(labels), *rest) for domain, labels, *rest in rows]

    def count(self, device: str) -> int:
        query = "SELECT count(*) FROM images WHERE has_pixels AND device = ?"
        return int(self.database.rows(query, device)[0][0])

    def save(self, catalogue: Catalogue, pictures: Pictures, *asked: Questions) -> None:
        """Write what has changed in the catalogue, with the new files among the `pictures`."""
        changed = [item for item in catalogue if catalogue.stored.get(item.key) is not item]
        gone = [(key,) for key in catalogue.stored if key not in catalogue.items]
        bare = [(item.key,) for item in changed if not item.has_pixels]
        embeddings = [  # a negative key is no image's
            (key, *made)
            for key, made in pictures.new_embeddings.items()
            if key < 0 or (key in catalogue.items and catalogue.items[key].has_pixels)
        ]
        with self.database.transaction() as database:
            database.executemany("DELETE FROM images WHERE key = ?", gone)
            database.executemany("DELETE FROM pixels WHERE key = ?", gone + bare)
            database.executemany("DELETE FROM embeddings WHERE key = ?", gone + bare)
            database.executemany(_PUT_IMAGE, map(_row, changed))
            database.executemany(_PUT_PIXELS, _new_pixels(changed, pictures))
            database.executemany("REPLACE INTO embeddings VALUES (?, ?, ?)", embeddings)
            database.executemany(_PUT_EXPORT, map(_export_row, asked))
        catalogue.stored = dict(catalogue.items)

    def questions(self, name: str) -> Questions:
        with self.database.transaction() as database:
            query = "SELECT domain, version, keys, comparison FROM exports WHERE name = ?"
            if not (row := database.execute(query, (name,)).fetchone()):
                raise InputError(
                    f"these images ({name}) are not from a `label export` of this project; give "
                    "their folders to `edgecdl learn`"
                )
        comparison = row[3] and Comparison.from_json(row[3], FILE)
        return Questions(name, row[0], row[1], json.loads(row[2]), comparison)

    def files(self, keys: Sequence[int]) -> list[bytes]:
        return self._pixels("file", keys)

    def thumbnails(self, keys: Sequence[int]) -> list[bytes]:
        return self._pixels("thumbnail", keys)

    def embeddings(self, keys: Sequence[int], teacher: str) -> dict[int, bytes]:
        query = "SELECT key, embedding FROM embeddings WHERE key = ? AND teacher = ?"
        with self.database.transaction() as database:
            return dict(row for key in keys for row in database.execute(query, (key, teacher)))

    def _pixels(self, column: str, keys: Sequence[int]) -> list[bytes]:
        if not keys:
            return []
        query = f"SELECT {column} FROM pixels WHERE key = ?"
        with self.database.transaction() as database:
            rows = [database.execute(query, (key,)).fetchone() for key in keys]
        if not all(rows):
            raise StorageError("an image left the library while it was being read; try again")
        return [data for (data,) in rows]


def _labels(text: str) -> tuple[Label, ...]:
    return tuple(Label(*label) for label in json.loads(text))


def _row(item: Item) -> list[object]:
    values = list(attrgetter(*_FIELDS)(item))
    values[_LABELS] = json.dumps(item.labels)
    return [item.key, *values]


def _export_row(made: Questions) -> tuple[object, ...]:
    comparison = made.comparison and made.comparison.to_json().decode()
    return made.name, made.domain, made.version, json.dumps(made.keys), comparison


def _new_pixels(items: Sequence[Item], pictures: Pictures) -> Iterator[tuple[object, ...]]:
    """An image that comes again replaces its stored file only if it is larger."""
    for item in items:
        if item.has_pixels and (new := pictures.new_file(item.key)):
            file, thumbnail = new
            with Image.open(io.BytesIO(file)) as image:
                yield item.key, image.width * image.height, thumbnail, file
