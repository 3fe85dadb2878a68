"""A signed zip, the container of bundles and packs.

`SHA256SUMS` lists every member's hash, and `SIGNATURE` holds the signer's Ed25519 public key and
its signature of that list. Members are stored uncompressed and read into memory by name, so an
archive can neither expand nor write to a path.

A project that has replaced its key adds `SUCCESSION`, in which each earlier key signs the next.
Whoever trusts one of them can so come to trust the newest.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, starmap

from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.system.files import sha256

MAGIC = b"PK\x03\x04"
MANIFEST = "manifest.json"
_SUMS = "SHA256SUMS"
_SIGNATURE = "SIGNATURE"
_SUCCESSION = "SUCCESSION"
_HANDOVER = b"edgecdl successor\n"  # so that no other signature can pass for one
_KEY_BYTES = 32
_LINK_BYTES = _KEY_BYTES + 64  # a key, and its predecessor's signature


@dataclass(frozen=True)
class Archive:
    """Members that are intact. Whether to trust `signer` is for the caller to decide."""

    signer: str
    members: dict[str, bytes]
    origin: str

    def member(self, name: str) -> bytes:
        if name not in self.members:
            raise FormatError(f"{self.origin} has no {name}; it is another kind of file")
        return self.members[name]

    def is_from(self, project: str) -> bool:
        """Whether the key `project` signed it, or a key that has replaced that one."""
        chain = self.members.get(_SUCCESSION, b"")
        for start in range(0, len(chain), _LINK_BYTES):
            link = chain[start : start + _LINK_BYTES]
            successor, signature = link[:_KEY_BYTES], link[_KEY_BYTES:]
            with suppress(CryptoError):  # the link is from before that key
                VerifyKey(bytes.fromhex(project)).verify(_HANDOVER + successor, signature)
                project = successor.hex()
        return self.signer == project


def public_key(key: SigningKey) -> str:
    return bytes(key.verify_key).hex()


def write_archive(
    members: Mapping[str, bytes], key: SigningKey, retired: Sequence[SigningKey] = ()
) -> bytes:
    """`retired` are the keys that came before `key`, oldest first."""
    if retired:
        members = {**members, _SUCCESSION: b"".join(starmap(_link, pairwise([*retired, key])))}
    sums = _sums(members)
    signature = bytes(key.verify_key) + key.sign(sums).signature
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {**members, _SUMS: sums, _SIGNATURE: signature}.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return file.getvalue()


def read_archive(data: bytes, origin: str) -> Archive:
    try:
        members = _unzip(data)
        signature, sums = members.pop(_SIGNATURE), members.pop(_SUMS)
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError, OverflowError):
        raise FormatError(
            f"{origin} is truncated, damaged or not a signed edgecdl file; copy it again"
        ) from None
    signer = signature[:_KEY_BYTES]
    try:
        intact = VerifyKey(signer).verify(sums, signature[_KEY_BYTES:]) == _sums(members)
    except CryptoError:
        intact = False
    if not intact:
        raise FormatError(f"{origin} was altered after it was signed; copy it again")
    return Archive(signer.hex(), members, origin)


def _link(old: SigningKey, new: SigningKey) -> bytes:
    successor = bytes(new.verify_key)
    return successor + old.sign(_HANDOVER + successor).signature


def _unzip(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
        if compressed or sum(entry.compress_size for entry in entries) > len(data):
            raise ValueError("the archive would expand")
        return {entry.filename: archive.read(entry) for entry in entries}


def _sums(members: Mapping[str, bytes]) -> bytes:
    return "".join(f"{sha256(members[name])}  {name}\n" for name in sorted(members)).encode()
