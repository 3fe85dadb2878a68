"""The bundle: one signed file, host to device. It holds no user images."""

from dataclasses import dataclass

from nacl.signing import SigningKey

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.formats.archive import MAGIC, MANIFEST, read_archive, write_archive
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.system.records import Stored

SUFFIX = ".edgecdl"
_GRAPH = "model.onnx"


class BundleManifest(Stored):
    release: int
    card: Card


@dataclass(frozen=True)
class Bundle:
    manifest: BundleManifest
    graph: bytes

    def to_bytes(self, key: SigningKey) -> bytes:
        return write_archive({MANIFEST: self.manifest.to_json(), _GRAPH: self.graph}, key)

    @classmethod
    def from_bytes(cls, data: bytes, origin: str, project: str | None = None) -> "Bundle":
        """Check that the bundle is intact and, given a project's public key, that it signed it."""
        if not data.startswith(MAGIC):
            raise FormatError(f"{origin} is not a bundle; run `edgecdl export -o FILE{SUFFIX}`")
        archive = read_archive(data, origin)
        if project not in (None, archive.signer):
            raise FormatError(
                f"{origin} is signed by another project; export it from the one that enrolled "
                "this device"
            )
        return cls(
            BundleManifest.from_json(archive.member(MANIFEST), origin), archive.member(_GRAPH)
        )
