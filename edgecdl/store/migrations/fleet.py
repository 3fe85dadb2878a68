"""Up to schema 3, a project kept only its present offers, and thumbnails had no contrasts."""

from pathlib import Path

from edgecdl.data.pictures import Forms
from edgecdl.lifecycle import Publication
from edgecdl.store.library import Library
from edgecdl.store.releases import Releases
from edgecdl.store.versions import Versions
from edgecdl_runtime.formats.notices import Index
from edgecdl_runtime.frames.thumbnails import CELLS

_CHUNK = 2000  # thumbnails in one transaction


def record_offers(store: Path, versions: Versions) -> None:
    """What a cycle had made, and was about to publish, stays pending. No other version does."""
    if not (path := store / "offers.json").exists():
        return
    releases, records = Releases(store), {found.number: found for found in versions.records()}
    released = {made.version for made in releases.records.items().values()}
    pending_from = versions.current() if versions.current() == versions.highest() else None
    while pending_from and records[pending_from].round.batch and pending_from not in released:
        pending_from = records[pending_from].parent
    publications = [
        Publication(
            release=offer.release,
            version=version,
            devices=offer.devices,
            by_person=offer.devices is None or not records[version].round.batch,
            after=version if version == pending_from else versions.highest(),
            time=records[version].round.finished,
            overruled=[],
        )
        for offer in Index.read(path).offers
        if (version := releases.version_of(offer.release))
    ]
    releases.set_publications(publications)
    path.unlink()


def renew_thumbnails(store: Path, size: int) -> None:
    database = Library(store).database
    old = database.rows("SELECT key FROM pixels WHERE length(thumbnail) != ?", 2 * CELLS)
    for start in range(0, len(old), _CHUNK):
        with database.transaction() as opened:
            for (key,) in old[start : start + _CHUNK]:
                (file,) = opened.execute("SELECT file FROM pixels WHERE key = ?", (key,)).fetchone()
                cells = Forms.of(file, size, keep=False).thumbnail
                opened.execute("UPDATE pixels SET thumbnail = ? WHERE key = ?", (cells, key))
