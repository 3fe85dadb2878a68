"""The enrolment file, which admits one device to a project. It holds that device's secret key."""

from typing import Annotated

from nacl.signing import SigningKey
from pydantic import Field

from edgecdl_runtime.system.records import Key, Stored

DEVICE_NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
DeviceName = Annotated[str, Field(pattern=f"^{DEVICE_NAME}$")]


class Enrolment(Stored):
    device: DeviceName
    secret_key: Key = Field(repr=False)
    project_key: Key
    exchange: str

    def signing_key(self) -> SigningKey:
        return SigningKey(bytes.fromhex(self.secret_key))
