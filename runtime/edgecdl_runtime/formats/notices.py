"""Small signed files that the host leaves in the exchange for its devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from nacl.signing import SigningKey

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.formats.archive import MANIFEST, read_archive, write_archive
from edgecdl_runtime.formats.enrolment import DeviceName
from edgecdl_runtime.system.records import Key, Record, Stored

MAX_BYTES = 2**20
_TERMS = "terms.json"
_N = TypeVar("_N", bound="Notice")


class Notice(Stored):
    def to_bytes(self, key: SigningKey) -> bytes:
        return write_archive({MANIFEST: self.to_json()}, key)

    @classmethod
    def from_bytes(cls: type[_N], data: bytes, origin: str, project: str) -> _N:
        archive = read_archive(data, origin)
        if archive.signer != project:
            raise _foreign(origin)
        return cls.from_json(archive.member(MANIFEST), origin)


class Offer(Record):
    release: int
    sha256: Key  # of its bundle
    devices: list[DeviceName] | None  # None: all of them


class Index(Stored):
    """The releases that are on offer."""

    offers: list[Offer]

    @property
    def highest(self) -> int:
        return max((offer.release for offer in self.offers), default=0)

    def newest(self, device: str) -> Offer | None:
        offers = [o for o in self.offers if o.devices is None or device in o.devices]
        return max(offers, key=lambda offer: offer.release, default=None)


class Terms(Stored):
    """For each offer, the releases that it rests on, and whose rollbacks of each are overruled."""

    rests_on: dict[int, dict[int, list[DeviceName]]]


def bars(rests_on: Mapping[int, Sequence[str]], device: str, rejected: int | None) -> bool:
    """Whether a device's rollback stands against a release that `rests_on` these."""
    return rejected is not None and rejected in rests_on and device not in rests_on[rejected]


@dataclass(frozen=True)
class SignedIndex:
    index: Index
    terms: Terms
    signer: str | None = None  # of the file that it was read from

    def to_bytes(self, key: SigningKey, retired: Sequence[SigningKey] = ()) -> bytes:
        members = {MANIFEST: self.index.to_json(), _TERMS: self.terms.to_json()}
        return write_archive(members, key, retired)

    @classmethod
    def from_bytes(cls, data: bytes, origin: str, project: str) -> "SignedIndex":
        archive = read_archive(data, origin)
        if not archive.is_from(project):
            raise _foreign(origin)
        terms = archive.members.get(_TERMS)
        return cls(
            Index.from_json(archive.member(MANIFEST), origin),
            Terms.from_json(terms, origin) if terms else Terms(rests_on={}),
            archive.signer,
        )


class Revocations(Notice):
    """The keys of revoked devices, from which a host that is restored learns of them again."""

    keys: list[Key]


class Receipt(Notice):
    """A device's latest packs that the host has stored."""

    device: DeviceName
    packs: list[str]


def _foreign(origin: str) -> FormatError:
    return FormatError(
        f"{origin} is signed by another project, or by a key that has been replaced; give each "
        "project its own exchange"
    )
