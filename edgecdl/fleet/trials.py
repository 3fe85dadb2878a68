"""A trial is a release that only some devices are offered. No cycle builds on one.

Or its model would reach everyone inside the next, and a device that syncs rarely could never finish
trying one.
"""

from edgecdl.fleet.publishing import Published, mirror
from edgecdl.project import Project
from edgecdl_runtime.formats.notices import Offer

_FRAMES = 20  # that a device must have classified, not counting blank ones


def open_trial(project: Project) -> Offer | None:
    """Return the trial that the current version is, or comes from."""
    offer = project.releases.index().newest()
    tried = project.releases.version_of(offer.release) if offer and offer.devices else None
    number = project.versions.current()
    while tried and number and number > tried:
        number = project.versions.record(number).parent
    return offer if tried and number == tried else None


def obstacles(project: Project, trial: Offer) -> list[str]:
    """Return why a cycle may not offer the trial to all."""
    name = f"release {trial.release}"
    triers = sorted(set(trial.devices or []) & set(project.devices.admitted()))
    choice = "Run `edgecdl publish` to give it to all, or `edgecdl revert` first to drop it."
    contacts, release = project.inbox.contacts(), project.releases.records.get(trial.release)
    if undone := [
        d for d in triers if d in contacts and contacts[d].condition.rejected == trial.release
    ]:
        return [f"{', '.join(undone)} rolled {name} back, so no round is run. {choice}"]
    if not triers or not set(triers) <= set(project.config.publish.first):
        return [f"No round is run while {name} is on trial. {choice}"]

    def has_run(device: str) -> bool:
        sent = project.inbox.statistics(device)
        return bool(
            sent and release and sent.model == release.model and sent.count - sent.blank >= _FRAMES
        )

    return [
        f"Rounds go on once {device} has run {name}." for device in triers if not has_run(device)
    ]


def promote(project: Project, trial: Offer) -> Published:
    releases = project.releases
    releases.set_index(releases.index().with_offer(trial.model_copy(update={"devices": None})))
    mirror(project, project.exchange())
    return Published(releases.version_of(trial.release) or 0, trial.release, None)
