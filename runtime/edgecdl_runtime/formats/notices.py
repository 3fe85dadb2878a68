"""Small signed files that the host leaves in the exchange for its devices."""

from typing import TypeVar

from nacl.signing import SigningKey

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.formats.archive import MANIFEST, read_archive, write_archive
from edgecdl_runtime.formats.enrolment import DeviceName
from edgecdl_runtime.records import Key, Record, Stored

MAX_BYTES = 2**20
_N = TypeVar("_N", bound="Notice")


class Notice(Stored):
    def to_bytes(self, key: SigningKey) -> bytes:
        return write_archive({MANIFEST: self.to_json()}, key)

    @classmethod
    def from_bytes(cls: type[_N], data: bytes, origin: str, project: str) -> _N:
        archive = read_archive(data, origin)
        if archive.signer != project:
            raise FormatError(f"{origin} is signed by another project; give each its own exchange")
        return cls.from_json(archive.member(MANIFEST), origin)


class Offer(Record):
    release: int
    sha256: Key  # of its bundle
    devices: list[DeviceName] | None  # None: all of them


class Index(Notice):
    """The releases that are on offer."""

    offers: list[Offer]

    def newest_for(self, device: str) -> Offer | None:
        offers = [o for o in self.offers if o.devices is None or device in o.devices]
        return max(offers, key=lambda offer: offer.release, default=None)


class Receipt(Notice):
    """A device's latest packs that the host has stored."""

    device: DeviceName
    packs: list[str]
