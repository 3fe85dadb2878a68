"""Whom a project trusts and what it has signed: its key, its devices and its releases."""

import re
from pathlib import Path

from nacl.signing import SigningKey

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.files import OWNER_ONLY, check_output, numbers_in, write_atomically
from edgecdl_runtime.formats.archive import public_key
from edgecdl_runtime.formats.enrolment import DEVICE_NAME, Enrolment
from edgecdl_runtime.formats.pack import Pack
from edgecdl_runtime.records import Key, Stored

_KEY_FILE = "key.json"


class _ProjectKey(Stored):
    secret_key: Key


class _Member(Stored):
    public_key: Key
    domain: str


class _Release(Stored):
    version: int
    model: str


class Registry:
    """Hold the project's lock around the methods that write."""

    def __init__(self, store: Path) -> None:
        self._store = store

    def create_key(self) -> None:
        record = _ProjectKey(secret_key=bytes(SigningKey.generate()).hex())
        write_atomically(self._store / _KEY_FILE, record.to_json(), OWNER_ONLY)

    def signing_key(self) -> SigningKey:
        path = self._store / _KEY_FILE
        return SigningKey(bytes.fromhex(_ProjectKey.from_json(path.read_bytes(), path).secret_key))

    def enroll(self, name: str, domain: str, exchange: str, output: Path) -> None:
        """Write a new device's enrolment file. The project keeps only the public key."""
        if not re.fullmatch(DEVICE_NAME, name):
            raise InputError(
                f"the device name {name!r} is not allowed; use up to 64 ASCII letters, digits, "
                "'.', '_' and '-', starting with a letter or digit"
            )
        if self._member(name).exists():
            raise InputError(f"{name} is already enrolled; use its enrolment file, or another name")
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
        member = _Member(public_key=public_key(key), domain=domain)
        write_atomically(self._member(name), member.to_json())

    def open_pack(self, data: bytes, origin: str) -> Pack:
        return Pack.from_bytes(data, origin, self.signing_key(), self._device_key)

    def new_release(self, version: int, model: str) -> int:
        """Record the next release before it is signed, so that no number is ever used twice."""
        folder = self._store / "releases"
        number = max(numbers_in(folder, ".json"), default=0) + 1
        write_atomically(
            folder / f"{number}.json", _Release(version=version, model=model).to_json()
        )
        return number

    def released_versions(self, latest: int) -> set[int]:
        """Return the versions in the `latest` releases, which devices may be running."""
        folder = self._store / "releases"
        paths = [folder / f"{number}.json" for number in numbers_in(folder, ".json")[-latest:]]
        return {_Release.from_json(path.read_bytes(), path).version for path in paths}

    def _device_key(self, name: str) -> str | None:
        path = self._member(name)
        return _Member.from_json(path.read_bytes(), path).public_key if path.exists() else None

    def _member(self, name: str) -> Path:
        return self._store / "devices" / f"{name}.json"
