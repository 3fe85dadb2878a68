"""Whom a project trusts: its own key, and its devices."""

import re
from pathlib import Path

from nacl.signing import SigningKey

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.enrolment import DEVICE_NAME, Enrolment
from edgecdl_runtime.formats.pack import Pack
from edgecdl_runtime.system.files import OWNER_ONLY, check_output, write_atomically
from edgecdl_runtime.system.records import Key, Stored

_KEY_FILE = "key.json"


class _ProjectKey(Stored):
    secret_key: Key


class Member(Stored):
    public_key: Key
    domain: str
    revoked: bool = False


class Devices:
    """Hold the project's lock around the methods that write."""

    def __init__(self, store: Path) -> None:
        self._store = store

    def create_key(self) -> None:
        record = _ProjectKey(secret_key=bytes(SigningKey.generate()).hex())
        write_atomically(self._store / _KEY_FILE, record.to_json(), OWNER_ONLY)

    def signing_key(self) -> SigningKey:
        return SigningKey(bytes.fromhex(_ProjectKey.read(self._store / _KEY_FILE).secret_key))

    def enroll(self, name: str, domain: str, exchange: str, output: Path) -> None:
        """Write a new device's enrolment file. The project keeps only the public key."""
        if not re.fullmatch(DEVICE_NAME, name):
            raise InputError(
                f"the device name {name!r} is not allowed; use up to 64 ASCII letters, digits, "
                "'.', '_' and '-', starting with a letter or digit"
            )
        for path in self._paths():  # a USB stick takes Cam and cam for one folder
            if path.stem.lower() == name.lower() and not Member.read(path).revoked:
                raise InputError(
                    f"{path.stem} is already enrolled; use its enrolment file or another name, or "
                    "`edgecdl revoke` it first"
                )
        check_output(output)
        if output.exists():
            raise InputError(f"{output} exists, and may hold a device's key; name a new file")
        key = SigningKey.generate()
        enrolment = Enrolment(
            device=name,
            secret_key=bytes(key).hex(),
            project_key=public_key(self.signing_key()),
            exchange=exchange,
        )
        write_atomically(output, enrolment.to_json(), OWNER_ONLY)
        member = Member(public_key=public_key(key), domain=domain)
        write_atomically(self._member(name), member.to_json())

    def members(self) -> dict[str, Member]:
        return {path.stem: Member.read(path) for path in self._paths()}

    def admitted(self) -> dict[str, Member]:
        return {name: member for name, member in self.members().items() if not member.revoked}

    def check(self, name: str) -> None:
        if name not in self.members():
            raise InputError(f"there is no device {name!r}; `edgecdl fleet` lists them")

    def revoke(self, name: str) -> None:
        member = Member.read(self._member(name))
        write_atomically(self._member(name), member.model_copy(update={"revoked": True}).to_json())

    def open_pack(self, data: bytes, origin: str, *, revoked_too: bool = False) -> Pack:
        def device_key(name: str) -> str | None:
            member = Member.read(path) if (path := self._member(name)).exists() else None
            return member.public_key if member and (revoked_too or not member.revoked) else None

        return Pack.from_bytes(data, origin, self.signing_key(), device_key)

    def _paths(self) -> list[Path]:
        return sorted((self._store / "devices").glob("[!.]*.json"))

    def _member(self, name: str) -> Path:
        return self._store / "devices" / f"{name}.json"
