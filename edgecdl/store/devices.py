"""Whom a project trusts: its own key, and its devices."""

import re
from pathlib import Path

from nacl.signing import SigningKey
from pydantic import Field

from edgecdl.rounds.history import as_time
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.enrolment import DEVICE_NAME, Enrolment
from edgecdl_runtime.formats.pack import Pack
from edgecdl_runtime.system.files import OWNER_ONLY, check_output, write_atomically
from edgecdl_runtime.system.records import Key, Stored, schema

_KEY_FILE = "key.json"


class _ProjectKey(Stored):
    schema_number: int = schema(2)
    secret_key: Key
    retired: list[Key] = Field(default_factory=list)  # oldest first


class Member(Stored):
    schema_number: int = schema(2)
    public_key: Key
    domain: str
    revoked: bool = False
    cameras: dict[str, str] = Field(default_factory=dict)  # the domain of each that has its own

    def domain_of(self, camera: str) -> str:
        return self.cameras.get(camera, self.domain)


class Devices:
    """Hold the fleet's lock around the methods that write."""

    def __init__(self, store: Path) -> None:
        self._store = store

    def create_key(self, *retired: str) -> None:
        record = _ProjectKey(secret_key=bytes(SigningKey.generate()).hex(), retired=list(retired))
        write_atomically(self._store / _KEY_FILE, record.to_json(), OWNER_ONLY)

    def replace_key(self) -> None:
        """The old one is kept, to vouch for the new one and to open packs that are on their way."""
        known = self._keys()
        self.create_key(*known.retired, known.secret_key)

    def signing_key(self) -> SigningKey:
        return SigningKey(bytes.fromhex(self._keys().secret_key))

    def retired_keys(self) -> list[SigningKey]:
        return [SigningKey(bytes.fromhex(key)) for key in self._keys().retired]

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

    def domains(self) -> list[str]:
        members = self.admitted().values()
        return sorted({name for own in members for name in (own.domain, *own.cameras.values())})

    def assign(self, name: str, camera: str | None, domain: str) -> None:
        member = Member.read(self._member(name))
        change: dict[str, object] = (
            {"cameras": {**member.cameras, camera: domain}} if camera else {"domain": domain}
        )
        self._change(name, **change)

    def enrolled_at(self, name: str) -> str:
        return as_time(self._member(name).stat().st_mtime)

    def check(self, name: str) -> None:
        if name not in self.members():
            raise InputError(f"there is no device {name!r}; `edgecdl fleet` lists them")

    def revoke(self, name: str) -> None:
        self._change(name, revoked=True)

    def open_pack(self, data: bytes, origin: str, *, revoked_too: bool = False) -> Pack:
        def device_key(name: str) -> str | None:
            member = Member.read(path) if (path := self._member(name)).exists() else None
            return member.public_key if member and (revoked_too or not member.revoked) else None

        keys = [self.signing_key(), *reversed(self.retired_keys())]
        return Pack.from_bytes(data, origin, keys, device_key)

    def _change(self, name: str, **changes: object) -> None:
        values = Member.read(self._member(name)).model_dump(exclude={"schema_number"}) | changes
        write_atomically(self._member(name), Member.model_validate(values).to_json())

    def _keys(self) -> _ProjectKey:
        return _ProjectKey.read(self._store / _KEY_FILE)

    def _paths(self) -> list[Path]:
        return sorted((self._store / "devices").glob("[!.]*.json"))

    def _member(self, name: str) -> Path:
        return self._store / "devices" / f"{name}.json"
