"""Put the current version on offer, and keep the exchange in step with the project.

The project's own copy of the offers is written first. The exchange is then made to match it,
bundles before the index that names them, so a killed or tampered-with publication mends itself.
"""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass

from edgecdl.project import Project
from edgecdl.store import exports
from edgecdl_runtime.errors import FormatError, InputError
from edgecdl_runtime.exchange import BUNDLES, INDEX, Exchange, bundle_path
from edgecdl_runtime.formats import notices
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.bundle import SUFFIX, Bundle
from edgecdl_runtime.formats.card import Precision, Target
from edgecdl_runtime.formats.notices import Index, Offer
from edgecdl_runtime.system.files import MAX_FILE_BYTES, sha256, write_atomically

_log = logging.getLogger(__name__)
_MOST_FORGOTTEN = 10_000  # releases since a backup; a device that claims more is broken


@dataclass(frozen=True)
class Published:
    version: int
    release: int
    devices: list[str] | None  # None: all of them


def publish(project: Project, to: Collection[str] = ()) -> Published:
    """Offer the current version to the devices `to`, or to all.

    If it is the newest release already, that is only offered more widely: a device that has rolled
    it back does not get it again.
    """
    config = project.config.publish
    target = exports.target_for(
        config.precision, None if config.target == "auto" else config.target
    )
    with project.writing():
        version, exchange, releases = project.existing(), project.exchange(), project.releases
        if unknown := set(to) - set(project.devices.admitted()):
            raise InputError(f"{min(unknown)!r} is no enrolled device; `edgecdl fleet` lists them")
        highest = _highest(project, exchange)
        offer = _reusable(project, (version, config.precision, target), highest)
        if offer is None:
            built = exports.build_version(project, version, config.precision, target, None)
            release, data = releases.sign(built, project.devices.signing_key(), highest)
            write_atomically(releases.bundle(release), data)
            offer = Offer(release=release, sha256=sha256(data), devices=[])
        devices = sorted({*to, *offer.devices}) if to and offer.devices is not None else None
        releases.set_index(
            releases.index().with_offer(offer.model_copy(update={"devices": devices}))
        )
        mirror(project, exchange)
    return Published(version, offer.release, devices)


def mirror(project: Project, exchange: Exchange) -> None:
    """Make the exchange hold the project's offers, and prune old bundles from both."""
    index, there = project.releases.index(), _index_in(project, exchange)
    if there and there.highest > index.highest:
        _log.warning("the exchange is ahead of this project, as after a restore; it is left so")
        return
    for offer in index.offers:
        if _hash_in(exchange, offer.release) != offer.sha256:
            data = project.releases.bundle(offer.release).read_bytes()
            exchange.write(bundle_path(offer.release), data)
    if index.offers and index != there:
        exchange.write(INDEX, index.to_bytes(project.devices.signing_key()))
    kept = project.releases.prune_bundles(project.config.publish.bundles, project.inbox.running())
    for release in _releases_in(exchange):
        if release < index.highest and release not in kept:
            exchange.remove(bundle_path(release))


def _reusable(
    project: Project, wanted: tuple[int, Precision, Target], highest: int
) -> Offer | None:
    offer = project.releases.index().newest()
    if offer is None or offer.release < max(highest, project.releases.records.next_number() - 1):
        return None
    made = project.releases.records.get(offer.release)
    return offer if made and (made.version, made.precision, made.target) == wanted else None


def _highest(project: Project, exchange: Exchange) -> int:
    """Return the highest release that this project has signed, in the exchange or on a device."""
    own, index = public_key(project.devices.signing_key()), _index_in(project, exchange)
    told = [contact.condition for contact in project.inbox.contacts().values()]
    claims = [number or 0 for found in told for number in (found.release, found.rejected)]
    credible = project.releases.records.next_number() + _MOST_FORGOTTEN
    highest = max([index.highest if index else 0, *(n for n in claims if n < credible)])
    for release in reversed(_releases_in(exchange)):
        try:
            if release > highest:
                data = exchange.read(bundle_path(release), MAX_FILE_BYTES) or b""
                highest = max(highest, Bundle.from_bytes(data, "it", own).manifest.release)
        except FormatError:
            _log.warning("the exchange's %s is not this project's", bundle_path(release))
    return highest


def _index_in(project: Project, exchange: Exchange) -> Index | None:
    try:
        data = exchange.read(INDEX, notices.MAX_BYTES) or b""
        return Index.from_bytes(data, INDEX, public_key(project.devices.signing_key()))
    except FormatError:
        return None


def _hash_in(exchange: Exchange, release: int) -> str | None:
    try:
        return sha256(exchange.read(bundle_path(release), MAX_FILE_BYTES) or b"")
    except FormatError:
        return None


def _releases_in(exchange: Exchange) -> list[int]:
    names = (
        re.fullmatch(rf"{BUNDLES}/([1-9]\d*)\{SUFFIX}", path) for path in exchange.list(BUNDLES)
    )
    return sorted(int(name[1]) for name in names if name)
