"""Each device, as it last described itself."""

from dataclasses import dataclass, field
from functools import cache

from edgecdl.project import Project
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.pack import Change


@dataclass(frozen=True)
class Row:
    device: str
    domain: str
    revoked: bool
    last_contact: str | None = None  # when the host took its latest pack; UTC
    release: int | None = None
    version: int | None = None
    backend: str | None = None
    drift: float | None = None
    drifted: bool = False
    waiting_samples: int = 0
    problems: list[str] = field(default_factory=list)
    changes: dict[str, Change] = field(default_factory=dict)  # by camera, when its release came


def roster(project: Project) -> list[Row]:
    contacts, version_of = project.inbox.contacts(), cache(project.releases.version_of)
    key = public_key(project.devices.signing_key()) if project.devices.retired_keys() else None
    rows = []
    for name, member in project.devices.members().items():
        if (contact := contacts.get(name)) is None:
            rows.append(Row(name, member.domain, member.revoked))
            continue
        told = contact.condition
        rolled_back = f"it rolled release {told.rejected} back" if told.rejected else None
        is_behind = key and (not contact.installed or contact.installed.project_key != key)
        old_key = "it still trusts a key that has been replaced" if is_behind else None
        problems = filter(None, [contact.flag, rolled_back, old_key, *told.problems])
        rows.append(
            Row(
                name,
                member.domain,
                member.revoked,
                last_contact=contact.time,
                release=told.release,
                version=version_of(told.release),
                backend=_printable(told.backend) if told.backend else None,
                drift=None if contact.drift is None else round(contact.drift, 3),
                drifted=(contact.drift or 0) > 1,
                waiting_samples=project.inbox.count(name),
                problems=list(map(_printable, problems)),
                changes=contact.installed.changes if contact.installed else {},
            )
        )
    return rows


def _printable(text: str) -> str:
    """A device's words must not steer the terminal that shows them."""
    return "".join(character if character.isprintable() else "?" for character in text)
