"""Each device, as it last described itself."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from edgecdl.project import Project
from edgecdl.store.inbox import Camera, Contact
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.pack import MAIN_CAMERA, Change


@dataclass(frozen=True)
class CameraRow:
    domain: str
    drift: float
    drifted: bool
    waiting_samples: int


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
    cameras: dict[str, CameraRow] = field(default_factory=dict)


def roster(project: Project) -> list[Row]:
    contacts, version_of = project.inbox.contacts(), cache(project.releases.version_of)
    cameras, waiting, samples = project.inbox.cameras(), project.inbox.waiting(), Counter[str]()
    for (device, _), counts in waiting.items():
        samples[device] += sum(counts.values())
    key = public_key(project.devices.signing_key()) if project.devices.retired_keys() else None
    rows = []
    for name, member in project.devices.members().items():
        if (contact := contacts.get(name)) is None:
            rows.append(Row(name, member.domain, member.revoked))
            continue
        told, own = contact.condition, cameras.get(name, {})
        drift = max(
            (found.drift for found in own.values() if found.drift is not None), default=None
        )
        rows.append(
            Row(
                name,
                member.domain,
                member.revoked,
                last_contact=contact.time,
                release=told.release,
                version=version_of(told.release),
                backend=_printable(told.backend) if told.backend else None,
                drift=drift and round(drift, 3),
                drifted=(drift or 0) > 1,
                waiting_samples=samples[name],
                problems=list(map(_printable, _problems(contact, own, key))),
                changes=contact.installed.changes if contact.installed else {},
                cameras={
                    camera: CameraRow(
                        member.domain_of(camera),
                        round(found.drift or 0.0, 3),
                        (found.drift or 0) > 1,
                        sum(waiting.get((name, camera), {}).values()),
                    )
                    for camera, found in own.items()
                },
            )
        )
    return rows


def _problems(contact: Contact, cameras: dict[str, Camera], new_key: str | None) -> Iterator[str]:
    for name, camera in cameras.items():
        if camera.flag:
            yield camera.flag if name == MAIN_CAMERA else f"camera {name}: {camera.flag}"
    if rejected := contact.condition.rejected:
        yield f"it rolled release {rejected} back"
    if new_key and (not contact.installed or contact.installed.project_key != new_key):
        yield "it still trusts a key that has been replaced"
    yield from contact.condition.problems


def _printable(text: str) -> str:
    """A device's words must not steer the terminal that shows them."""
    return "".join(character if character.isprintable() else "?" for character in text)
