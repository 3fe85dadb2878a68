"""A device's side of the exchange: bundles come down, and packs go up until they are received."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from edgecdl_runtime.device.buffer import Buffer
from edgecdl_runtime.errors import ExchangeError, FormatError
from edgecdl_runtime.exchange import INDEX, PACKS, Exchange, bundle_path, pack_path, receipt_path
from edgecdl_runtime.formats import notices, pack
from edgecdl_runtime.formats.bundle import Bundle
from edgecdl_runtime.formats.enrolment import Enrolment
from edgecdl_runtime.formats.notices import Index, Offer, Receipt, SignedIndex, Terms
from edgecdl_runtime.formats.pack import pack_name
from edgecdl_runtime.system.files import MAX_FILE_BYTES, sha256

LOCK = "sync.lock"
_CONDITION = "condition"  # the name of an empty pack, so that each replaces the last


@dataclass(frozen=True)
class Synced:
    installed: int | None  # the release, if there was a new one
    packs: int  # sent, or sent again
    samples: int
    problems: list[str]


def read_index(exchange: Exchange, enrolment: Enrolment) -> SignedIndex:
    if (data := exchange.read(INDEX, notices.MAX_BYTES)) is None:
        return SignedIndex(Index(offers=[]), Terms(rests_on={}))
    return SignedIndex.from_bytes(data, f"the exchange's {INDEX}", enrolment.project_key)


def download(exchange: Exchange, offer: Offer) -> bytes:
    data = exchange.read(path := bundle_path(offer.release), MAX_FILE_BYTES)
    if data is None or sha256(data) != offer.sha256:
        raise FormatError(
            f"the exchange's {path} is missing, truncated or altered; if it is not still being "
            "copied, run `edgecdl publish` on the host"
        )
    return data


def download_again(exchange: Exchange, release: int) -> bytes:
    """No index vouches for it, so another of the project's bundles might lie in its place."""
    data = exchange.read(path := bundle_path(release), MAX_FILE_BYTES)
    if data is None or Bundle.from_bytes(data, path).manifest.release != release:
        raise FormatError(
            f"release {release} is damaged, and the exchange no longer has it; run "
            "`edgecdl revert` and `edgecdl publish` on the host"
        )
    return data


def upload(
    exchange: Exchange, enrolment: Enrolment, buffer: Buffer, seal: Callable[[], pack.Pack]
) -> list[int]:
    """Send a new pack, and any that went astray. Return the number of samples in each."""
    device = enrolment.device
    paths = exchange.list(f"{PACKS}/{device}")  # before the receipt, which the host writes first
    there = {path.rpartition("/")[2].removesuffix(pack.SUFFIX) for path in paths}
    received = _received(exchange, enrolment)
    buffer.acknowledge(received)
    contents = buffer.contents()
    if _is_rewound(contents.totals.installation, contents.totals.counter, there | received):
        buffer.renew_installation()

    def send(made: pack.Pack, *, resent: bool) -> int:
        name = _CONDITION if made.is_empty and not resent else pack_name(made.manifest)
        exchange.write(pack_path(device, name), made.to_bytes(enrolment))
        return len(made.samples)

    sent = [
        send(buffer.waiting_pack(name), resent=True)
        for name in contents.waiting
        if name not in there
    ]
    new = seal()
    sent.append(send(new, resent=False))
    # A host that is another user may not be allowed to remove what it has taken.
    for name in there & (received if new.is_empty else {*received, _CONDITION}):
        with suppress(ExchangeError):
            exchange.remove(pack_path(device, name))
    return sent


def _received(exchange: Exchange, enrolment: Enrolment) -> set[str]:
    """A receipt that is not whole, and the host's own for this device, acknowledges nothing."""
    try:
        data = exchange.read(receipt_path(enrolment.device), notices.MAX_BYTES) or b""
        receipt = Receipt.from_bytes(data, "the receipt", enrolment.project_key)
    except FormatError:
        return set()
    return set(receipt.packs) if receipt.device == enrolment.device else set()


def _is_rewound(installation: str, counter: int, names: set[str]) -> bool:
    """Whether packs from its future exist, as when a device is re-flashed from a disk image."""
    later = [name.removeprefix(f"{installation}-") for name in names]
    return any(number.isdecimal() and int(number) > counter for number in later)
