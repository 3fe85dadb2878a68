"""Keep the exchange in step with the project. Hold the fleet's lock.

The project is written first. The exchange is then made to match it, bundles before the index that
names them, so a killed or tampered-with publication mends itself.
"""

import logging
import re
from contextlib import suppress

from edgecdl.fleet.facts import index_in, lifecycle_of
from edgecdl.project import Project
from edgecdl_runtime.errors import FormatError, InputError
from edgecdl_runtime.exchange import BUNDLES, INDEX, Exchange, bundle_path
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.bundle import SUFFIX, Bundle
from edgecdl_runtime.formats.notices import Index, Offer, SignedIndex, Terms
from edgecdl_runtime.system.files import MAX_FILE_BYTES, sha256, write_atomically

_log = logging.getLogger(__name__)


def mirror(project: Project, exchange: Exchange) -> None:
    """Make the exchange hold the project's offers, and prune old bundles from both."""
    releases, devices, there = project.releases, project.devices, own_index(project, exchange)
    highest = releases.records.next_number() - 1
    if there and there.index.highest > highest:
        return  # it is ahead, as after a restore, until a person publishes
    lifecycle = lifecycle_of(project)
    offered = lifecycle.offers(releases.bundles())
    offers = [
        Offer(
            release=made.release,
            sha256=place(project, exchange, made.release),
            devices=made.devices,
        )
        for made in offered
    ]
    terms = Terms(rests_on={made.release: lifecycle.rests_on(made) for made in offered})
    signed = SignedIndex(Index(offers=offers), terms, public_key(devices.signing_key()))
    if signed != there and (releases.publications() or devices.retired_keys()):
        exchange.write(INDEX, signed.to_bytes(devices.signing_key(), devices.retired_keys()))
    needed = {*project.inbox.running(), *(made.release for made in offered)}
    kept = releases.prune_bundles(project.config.publish.bundles, needed)
    for release in _releases_in(exchange):
        if release < highest and release not in kept:
            exchange.remove(bundle_path(release))


def place(project: Project, exchange: Exchange, release: int) -> str:
    """Make the exchange hold a bundle, signed by the present key. Return its hash."""
    path, devices = project.releases.bundle(release), project.devices
    bundle = Bundle.from_bytes(data := path.read_bytes(), str(path))
    if bundle.signer != public_key(devices.signing_key()):
        data = bundle.to_bytes(devices.signing_key(), devices.retired_keys())
        write_atomically(path, data)
    if _bundle_in(exchange, release) != data:
        exchange.write(bundle_path(release), data)
    return sha256(data)


def own_index(project: Project, exchange: Exchange) -> SignedIndex | None:
    """Return the exchange's index, unless it is not this project's."""
    there = index_in(project, exchange)
    if there and there.signer != public_key(project.devices.signing_key()):
        raise InputError(
            "the exchange shows that this project's key has been replaced; restore store/key.json "
            f"from a later backup. If you did not replace it, someone else has it: delete {INDEX}, "
            "run `edgecdl rekey`, and check each device"
        )
    return there


def highest_bundle(project: Project, exchange: Exchange, known: int) -> int:
    """Return the highest release that this project has signed, or else the `known` one."""
    own = public_key(project.devices.signing_key())
    for release in reversed(_releases_in(exchange)):
        try:
            if release > known:
                bundle = Bundle.from_bytes(_bundle_in(exchange, release), "it", own)
                known = max(known, bundle.manifest.release)
        except FormatError:
            _log.warning("the exchange's %s is not this project's", bundle_path(release))
    return known


def _bundle_in(exchange: Exchange, release: int) -> bytes:
    with suppress(FormatError):
        return exchange.read(bundle_path(release), MAX_FILE_BYTES) or b""
    return b""


def _releases_in(exchange: Exchange) -> list[int]:
    names = (
        re.fullmatch(rf"{BUNDLES}/([1-9]\d*)\{SUFFIX}", path) for path in exchange.list(BUNDLES)
    )
    return sorted(int(name[1]) for name in names if name)
