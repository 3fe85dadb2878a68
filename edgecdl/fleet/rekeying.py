"""Replace the project's key. Devices learn of it from the next index or bundle that they read."""

from dataclasses import dataclass

from edgecdl.fleet.facts import lifecycle_of
from edgecdl.fleet.mirroring import mirror, own_index, place
from edgecdl.project import Project
from edgecdl.store.revocations import share_revocations
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.formats.archive import public_key


@dataclass(frozen=True)
class Rekeyed:
    public_key: str
    outdated: list[str]  # devices whose edgecdl is too old to follow, until it is upgraded


def rekey(project: Project) -> Rekeyed:
    """If it is killed after the key is written, the next cycle signs what is on offer again."""
    with project.managing():
        exchange = project.exchange()
        own_index(project, exchange)
        if (wait := lifecycle_of(project, exchange).wait()) and wait.cause == "restored":
            raise InputError(f"finish the restore first. {wait.text}")
        share_revocations(project, exchange)
        project.devices.replace_key()
        for release in project.releases.bundles():
            place(project, exchange, release)
        mirror(project, exchange)
        share_revocations(project, exchange)
    outdated = [name for name, contact in project.inbox.contacts().items() if not contact.installed]
    return Rekeyed(public_key(project.devices.signing_key()), sorted(outdated))
