"""The bundle: one signed file, host to device. It holds no user images."""

from collections.abc import Sequence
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
    signer: str | None = None  # of the file that it was read from

    def to_bytes(self, key: SigningKey, retired: Sequence[SigningKey] = ()) -> bytes:
        return write_archive({MANIFEST: self.manifest.to_json(), _GRAPH: self.graph}, key, retired)

    @classmethod
    def from_bytes(cls, data: bytes, origin: str, project: str | None = None) -> "Bundle":
        """Check that the bundle is intact and, given a project's public key, that it signed it."""
        if not data.startswith(MAGIC):
            raise FormatError(f"{origin} is not a bundle; run `edgecdl export -o FILE{SUFFIX}`")
        archive = read_archive(data, origin)
        if project and not archive.is_from(project):
            raise FormatError(
                f"{origin} is signed by another project, or by a key that has been replaced; "
                "export it from the project that enrolled this device"
            )
        manifest = BundleManifest.from_json(archive.member(MANIFEST), origin)
        return cls(manifest, archive.member(_GRAPH), archive.signer)
