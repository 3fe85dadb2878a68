"""Small signed files that the host leaves in the exchange for its devices."""

from typing import TypeVar

from nacl.signing import SigningKey

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.formats.archive import MANIFEST, read_archive, write_archive
from edgecdl_runtime.formats.enrolment import DeviceName
from edgecdl_runtime.system.records import Key, Record, Stored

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

    @property
    def highest(self) -> int:
        return max((offer.release for offer in self.offers), default=0)

    def newest(self, device: str | None = None) -> Offer | None:
        """Return the newest offer to that device, or to any."""
        offers = [o for o in self.offers if not device or o.devices is None or device in o.devices]
        return max(offers, key=lambda offer: offer.release, default=None)

    def with_offer(self, new: Offer) -> "Index":
        """Add the newest offer, and drop those that it leaves with no taker."""
        if new.devices is None:
            return Index(offers=[new])
        taken = set(new.devices)
        older = [o for o in self.offers if o.devices is None or not taken.issuperset(o.devices)]
        return Index(offers=[*older, new])


class Receipt(Notice):
    """A device's latest packs that the host has stored."""

    device: DeviceName
    packs: list[str]
