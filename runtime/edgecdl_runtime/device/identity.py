"""Who a device is: `device.json`, written once by `device init`."""

import secrets
from pathlib import Path

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.files import OWNER_ONLY, read_file, write_atomically
from edgecdl_runtime.formats.enrolment import Enrolment
from edgecdl_runtime.records import Stored

_FILE = "device.json"
_MAX_ENROLMENT_BYTES = 2**16


class Identity(Stored):
    enrolment: Enrolment
    installation: str  # new with every `device init`, so that a re-flashed device's packs differ

    @classmethod
    def create(cls, state: Path, enrolment_file: Path) -> "Identity":
        data = read_file(enrolment_file, "a file from `edgecdl enroll`", _MAX_ENROLMENT_BYTES)
        enrolment = Enrolment.from_json(data, f"the enrolment file {enrolment_file}")
        if (state / _FILE).exists():
            if (known := cls.read(state)).enrolment == enrolment:
                return known
            raise InputError(
                f"{state} already belongs to the device {known.enrolment.device}; "
                "choose another folder with --state"
            )
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        identity = cls(enrolment=enrolment, installation=secrets.token_hex(8))
        write_atomically(state / _FILE, identity.to_json(), OWNER_ONLY)
        return identity

    @classmethod
    def read(cls, state: Path) -> "Identity":
        if not (state / _FILE).is_file():
            raise InputError(
                f"{state} is not a device's state folder; run `edgecdl device init`, "
                "or name the folder with --state"
            )
        return cls.from_json((state / _FILE).read_bytes(), state / _FILE)
