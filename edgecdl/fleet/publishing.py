"""Put versions on offer: a person any, and a cycle those that the lifecycle allows."""

import logging
from collections.abc import Collection

from edgecdl.fleet.facts import exported_release, lifecycle_of
from edgecdl.fleet.mirroring import highest_bundle, mirror, own_index
from edgecdl.lifecycle import Lifecycle, Publication
from edgecdl.project import Project
from edgecdl.rounds.history import now
from edgecdl.store import exports
from edgecdl.store.cycles import Published
from edgecdl.store.revocations import share_revocations
from edgecdl_runtime.errors import FormatError, InputError
from edgecdl_runtime.exchange import Exchange
from edgecdl_runtime.formats.bundle import Bundle
from edgecdl_runtime.formats.card import Precision, Target
from edgecdl_runtime.system.files import write_atomically

_log = logging.getLogger(__name__)


def publish(project: Project, to: Collection[str] = (), *, again: bool = False) -> Published:
    """Offer the current version to the devices `to`, or to all.

    If it is the newest release already, that is only offered more widely: a device that has rolled
    it back does not get it, unless `again` makes a new release of it.
    """
    with project.managing():
        version, exchange = project.existing(), project.exchange()
        own_index(project, exchange)
        share_revocations(project, exchange)
        if unknown := set(to) - set(project.devices.admitted()):
            raise InputError(f"{min(unknown)!r} is no enrolled device; `edgecdl fleet` lists them")
        before = lifecycle_of(project, exchange)
        release = _release(project, exchange, before, version, again=again)
        devices, newest = sorted(set(to)) or None, before.newest
        if devices and newest and newest.release == release and not before.rolled_back_by(newest):
            devices = newest.devices and sorted({*devices, *newest.devices})
        overruled = sorted(name for name, own in before.rejected.items() if own == release)
        result = _offer(project, exchange, Published(version, release, devices), overruled)
        _say_what_it_undoes(before, lifecycle_of(project))
    return result


def advance(project: Project) -> list[Published]:
    """Make the moves that are a cycle's to make, and mend the exchange."""
    with project.managing():
        exchange, done = project.exchange(), []
        lifecycle = lifecycle_of(project, exchange)
        if (newest := lifecycle.newest) and lifecycle.needs_new_number():
            release = _release(project, exchange, lifecycle, newest.version)
            again = Published(newest.version, release, newest.devices)
            done.append(_offer(project, exchange, again, overruled=[], after=newest.after))
        elif not newest and lifecycle.by_hand:  # a fleet may begin with bundles that go by hand
            release = exported_release(project, project.inbox.contacts(), 0) or 0
            _log.warning("all devices run version %d, so it counts as published", lifecycle.by_hand)
            _offer(project, exchange, Published(lifecycle.by_hand, release, None), overruled=[])
        elif (trial := lifecycle.trial) and lifecycle.may_promote():
            done.append(_offer(project, exchange, Published(trial.version, trial.release, None)))
        else:
            mirror(project, exchange)
    return done


def publish_pending(project: Project) -> list[Published]:
    with project.managing():
        exchange = project.exchange()
        lifecycle = lifecycle_of(project, exchange)
        if (version := lifecycle.pending) is None or lifecycle.wait():
            return []
        listed = set(project.config.publish.first)
        first = sorted(listed & set(project.devices.admitted()))
        if listed and not first:
            raise InputError("publish.first names no enrolled device; correct it in edgecdl.toml")
        release = _release(project, exchange, lifecycle, version)
        return [_offer(project, exchange, Published(version, release, first or None))]


def _offer(
    project: Project,
    exchange: Exchange,
    offer: Published,
    overruled: list[str] | None = None,
    after: int | None = None,
) -> Published:
    """A person's publication lists the devices that it has `overruled`. A cycle's has no list."""
    made = Publication(
        release=offer.release,
        version=offer.version,
        devices=offer.devices,
        by_person=overruled is not None,
        after=after or project.versions.highest(),
        time=now(),
        overruled=overruled or [],
    )
    project.releases.set_publications([*project.releases.publications(), made])
    mirror(project, exchange)
    return offer


def _release(
    project: Project, exchange: Exchange, lifecycle: Lifecycle, version: int, *, again: bool = False
) -> int:
    """Return the newest release if it is this version's, or else sign one above all others."""
    config, releases = project.config.publish, project.releases
    target = exports.target_for(
        config.precision, None if config.target == "auto" else config.target
    )
    own = releases.records.next_number() - 1
    highest = highest_bundle(project, exchange, max(own, lifecycle.lost))
    is_newest = lifecycle.newest and lifecycle.newest.release == highest > lifecycle.lost
    if is_newest and not again and _holds(project, own, (version, config.precision, target)):
        return own
    built = exports.build_version(project, version, config.precision, target, None)
    release, data = releases.sign(built, project.devices, highest)
    write_atomically(releases.bundle(release), data)
    return release


def _holds(project: Project, release: int, wanted: tuple[int, Precision, Target]) -> bool:
    """Whether the project still has that release's bundle, whole, and it is what is `wanted`."""
    try:
        card = Bundle.from_bytes(project.releases.bundle(release).read_bytes(), "it").manifest.card
    except (FormatError, FileNotFoundError):
        return False
    return (card.version, card.precision, card.target) == wanted


def _say_what_it_undoes(before: Lifecycle, after: Lifecycle) -> None:
    kept = after.lineage(after.base)
    for number in (n for n in before.lineage(before.base) if n not in kept and not after.trial):
        domain = before.versions[number].domain or "the classes"
        _log.warning("this leaves out version %d, the round on %s", number, domain)
    for number in (n for n in kept if n in before.versions and before.state(n) == "withdrawn"):
        _log.warning("this brings back version %d, which was withdrawn", number)
    if before.newest and before.newest.version in kept:
        for device in before.rolled_back_by(before.newest):
            _log.warning("this overrules %s, which rolled a release in its line back", device)
