"""Gather what the lifecycle is decided from: the store, the devices' word and the exchange."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from edgecdl.lifecycle import Lifecycle, Made, Publication
from edgecdl.project import Project
from edgecdl.store.inbox import Contact
from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.exchange import INDEX, Exchange
from edgecdl_runtime.formats import notices
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.notices import SignedIndex

_TRIAL_FRAMES = 20  # that a device must have classified, not counting blank ones
_MOST_FORGOTTEN = 10_000  # releases since a backup; a device that claims more is broken


def lifecycle_of(project: Project, exchange: Exchange | None = None) -> Lifecycle:
    """Without the `exchange`, only the devices can show that the project has been restored."""
    contacts, publications = project.inbox.contacts(), project.releases.publications()
    current = project.versions.current()  # before the versions, which a round may add to meanwhile
    there = index_in(project, exchange) if exchange else None
    unknown = there and not project.releases.version_of(there.index.highest)
    lost = max(_lost(project, contacts), there.index.highest if there and unknown else 0)
    exported = exported_release(project, contacts, max([lost, *(p.release for p in publications)]))
    return Lifecycle(
        versions={
            version.number: Made(
                version.parent,
                version.round.domain,
                by_cycle=version.round.batch is not None,
                adapted=version.round.kind == "adapt",
            )
            for version in project.log()
        },
        current=current,
        publications=publications,
        rejected={
            name: contact.condition.rejected
            for name, contact in contacts.items()
            if contact.condition.rejected
        },
        lost=lost,
        lost_version=_version_run_as(project, contacts, lost) if lost else None,
        by_hand=project.releases.version_of(exported),
        triers=_triers(project, contacts, publications[-1]) if publications else {},
    )


def index_in(project: Project, exchange: Exchange) -> SignedIndex | None:
    with suppress(FormatError):
        data = exchange.read(INDEX, notices.MAX_BYTES) or b""
        return SignedIndex.from_bytes(data, INDEX, public_key(project.devices.signing_key()))
    return None


def exported_release(project: Project, contacts: Mapping[str, Contact], above: int) -> int | None:
    """Return the release that every device in contact runs, if it is the project's and `above`."""
    running = {contact.condition.release or 0 for contact in contacts.values()}
    release = running.pop() if len(running) == 1 else 0
    return release if release > above and project.releases.version_of(release) else None


def _version_run_as(project: Project, contacts: Mapping[str, Contact], release: int) -> int | None:
    by_model = project.releases.versions_by_model()
    told = (found.installed for found in contacts.values() if found.condition.release == release)
    return next((by_model[own.model] for own in told if own and own.model in by_model), None)


def _lost(project: Project, contacts: Mapping[str, Contact]) -> int:
    """Return the highest release on a device that the project lacks, or has another model for."""
    record_of, lost = cache(project.releases.records.get), {0}
    for contact in contacts.values():
        told, model = contact.condition, contact.installed.model if contact.installed else None
        lost |= {
            number for number in (told.release, told.rejected) if number and not record_of(number)
        }
        if told.release and model and (own := record_of(told.release)) and own.model != model:
            lost.add(told.release)
    credible = project.releases.records.next_number() + _MOST_FORGOTTEN
    return max(number for number in lost if number < credible)


def _triers(
    project: Project, contacts: Mapping[str, Contact], newest: Publication
) -> dict[str, bool]:
    if newest.devices is None:
        return {}
    release = project.releases.records.get(newest.release)

    cameras = project.inbox.cameras()

    def has_run(device: str) -> bool:
        sent = (project.inbox.statistics(device, camera) for camera in cameras.get(device, ()))
        own = (found for found in sent if found and release and found.model == release.model)
        runs_it = device in contacts and contacts[device].condition.release == newest.release
        return runs_it and sum(found.count - found.blank for found in own) >= _TRIAL_FRAMES

    return {name: has_run(name) for name in project.devices.admitted() if name in newest.devices}
