"""The pack: one file, device to host, with what the buffer gathered.

It is an archive signed by the device, then sealed to the project's public key. So only the host
can read it; a stolen device cannot open even its own packs. Samples carry no predicted label.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

from nacl.exceptions import CryptoError
from nacl.public import SealedBox
from nacl.signing import SigningKey, VerifyKey
from pydantic import Field

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.formats.archive import MANIFEST, read_archive, write_archive
from edgecdl_runtime.formats.enrolment import DEVICE_NAME, DeviceName, Enrolment
from edgecdl_runtime.statistics.summary import Statistics
from edgecdl_runtime.system.records import Key, Record, Stored

MAGIC = b"edgecdl pack\n"
SUFFIX = ".pack"
MAX_BYTES = 640 * 2**20  # the largest buffer, and its statistics
MAIN_CAMERA = "main"  # of a device that names none
MAX_CAMERAS = 64
VISIT = "[0-9a-f]{16}"
_INSTALLED, _CAMERAS = "installed.json", "cameras.json"
_SAMPLES = "samples/"
_ORIGIN = re.compile(rf"{_SAMPLES}({DEVICE_NAME})/(?:({VISIT})/)?\d+\.jpg")

_Count = Annotated[int, Field(ge=0, lt=2**63)]


class Condition(Record):
    """How the device was when it made the pack."""

    release: _Count | None  # that it runs
    rejected: _Count | None  # the release that it was rolled back from
    backend: str | None
    problems: list[str]


@dataclass(frozen=True)
class Change:
    """How a release's answers differed from the last one's, on a camera's samples."""

    changed: _Count
    compared: _Count

    def __str__(self) -> str:
        return f"{self.changed} of {self.compared}"


class Installed(Stored):
    """More of the device's condition. It is a member of its own, which older hosts pass over."""

    model: str | None  # the hash of the one that it runs
    project_key: Key  # that it trusts
    changes: dict[DeviceName, Change]  # by camera


class Cameras(Stored):
    """The statistics of all but the main camera, in a member of their own for the same reason."""

    names: list[DeviceName] | None = Field(
        default=None, max_length=4 * MAX_CAMERAS
    )  # all that it has
    statistics: dict[DeviceName, Statistics] = Field(
        default_factory=dict, max_length=4 * MAX_CAMERAS
    )


class PackManifest(Stored):
    """A pack is identified by device, installation and counter, never by time."""

    device: DeviceName
    installation: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    counter: _Count
    condition: Condition
    statistics: Statistics | None  # of the main camera, since the pack before


def pack_name(manifest: PackManifest) -> str:
    """Return the name that tells a pack from its device's others."""
    return f"{manifest.installation}-{manifest.counter:08}"


@dataclass(frozen=True)
class Sample:
    image: bytes  # a JPEG
    camera: str = MAIN_CAMERA
    visit: str | None = None  # shared by the samples of one visit or burst


@dataclass(frozen=True)
class Pack:
    manifest: PackManifest
    samples: list[Sample]
    installed: Installed | None = None
    cameras: Cameras = field(default_factory=Cameras)

    @property
    def statistics(self) -> dict[str, Statistics]:
        """Return those of each camera that had frames."""
        every = {MAIN_CAMERA: self.manifest.statistics, **self.cameras.statistics}
        return {camera: own for camera, own in every.items() if own and own.count}

    @property
    def is_empty(self) -> bool:
        """Whether it tells only the device's condition, and so needs no receipt."""
        return not self.samples and not self.statistics

    def to_bytes(self, enrolment: Enrolment) -> bytes:
        members = {_name(sample, index): sample.image for index, sample in enumerate(self.samples)}
        members[MANIFEST] = self.manifest.to_json()
        members[_CAMERAS] = self.cameras.to_json()
        if self.installed:
            members[_INSTALLED] = self.installed.to_json()
        project = VerifyKey(bytes.fromhex(enrolment.project_key)).to_curve25519_public_key()
        return MAGIC + SealedBox(project).encrypt(write_archive(members, enrolment.signing_key()))

    @classmethod
    def from_bytes(
        cls,
        data: bytes,
        origin: str,
        keys: Sequence[SigningKey],
        device_key: Callable[[str], str | None],
    ) -> "Pack":
        """Open a pack with one of the project's `keys`; `device_key` gives a device's own."""
        if not data.startswith(MAGIC):
            raise FormatError(f"{origin} is not a pack or an image; name packs, images or folders")
        archive = read_archive(_unsealed(data[len(MAGIC) :], origin, keys), origin)
        manifest = PackManifest.from_json(archive.member(MANIFEST), origin)
        if device_key(manifest.device) != archive.signer:
            raise FormatError(
                f"{origin} is not signed by an enrolled device (it names {manifest.device}, which "
                "is unknown or revoked); if it belongs, `edgecdl enroll` it and set it up again"
            )
        names = [name for name in archive.members if name.startswith(_SAMPLES)]
        samples = [_sample(name, archive.members[name]) for name in names]
        installed, cameras = map(archive.members.get, (_INSTALLED, _CAMERAS))
        return cls(
            manifest,
            samples,
            Installed.from_json(installed, origin) if installed else None,
            Cameras.from_json(cameras, origin) if cameras else Cameras(),
        )


def _unsealed(box: bytes, origin: str, keys: Sequence[SigningKey]) -> bytes:
    for key in keys:
        with suppress(CryptoError):
            return SealedBox(key.to_curve25519_private_key()).decrypt(box)
    raise FormatError(
        f"{origin} is damaged or was made for another project; copy it again, "
        "or use the project that enrolled its device"
    )


def _name(sample: Sample, index: int) -> str:
    return _SAMPLES + "/".join(filter(None, [sample.camera, sample.visit, f"{index}.jpg"]))


def _sample(name: str, image: bytes) -> Sample:
    origin = _ORIGIN.fullmatch(name)
    return Sample(image, origin[1], origin[2]) if origin else Sample(image)
