"""What `device configure` and `device camera` set: `settings.json`."""

import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.events.rule import Rule
from edgecdl_runtime.formats.enrolment import DEVICE_NAME, DeviceName
from edgecdl_runtime.formats.pack import MAIN_CAMERA, MAX_CAMERAS
from edgecdl_runtime.frames.capture import Capture
from edgecdl_runtime.frames.images import WHOLE, Region
from edgecdl_runtime.system import web
from edgecdl_runtime.system.files import OWNER_ONLY, write_atomically
from edgecdl_runtime.system.records import Record, Stored, schema
from edgecdl_runtime.system.urls import url_fault

MIB = 2**20
MAX_BUFFER_MIB = 512  # a pack is made and opened in memory
_FILE = "settings.json"
_SMALLEST_REGION = 0.01
_MOST_REGIONS = 1000  # of a camera
_LONGEST_NAME = 64


def camera_name(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(DEVICE_NAME, name)):
        raise InputError(
            f"the camera name {name!r:.80} is not allowed; use up to 64 ASCII letters, digits, "
            "'.', '_' and '-', starting with a letter or digit"
        )
    return name


def _in_the_frame(region: Region) -> Region:
    spans = (region[0::2], region[1::2])
    if not all(
        start >= 0 and start + _SMALLEST_REGION <= end + 1e-9 and end <= 1 for start, end in spans
    ):
        raise ValueError(
            "give left, top, right and bottom as shares of the frame, such as 0.25,0,0.75,1"
        )
    return region


def _printable(name: str) -> str:
    if not name.isprintable() or len(name) not in range(1, _LONGEST_NAME + 1):
        raise ValueError(f"a name has up to {_LONGEST_NAME} characters, and no control character")
    return name


_Region = Annotated[Region, AfterValidator(_in_the_frame)]
_Regions = dict[Annotated[str, AfterValidator(_printable)], _Region]


class Camera(Record):
    source: str = Field(repr=False)  # it may hold a password
    regions: _Regions = Field(default_factory=dict, max_length=_MOST_REGIONS)
    capture: Capture = Capture()


class Settings(Stored):
    REMEDY = "set them again with `edgecdl device configure`"

    schema_number: int = schema(2)
    source: str | None = Field(default=None, repr=False)  # of the main camera
    exchange: str | None = Field(default=None, repr=False)  # in place of the enrolment's
    region: _Region = WHOLE  # of the main camera
    max_samples: int = Field(default=2000, ge=0, le=20_000)
    max_mib: float = Field(default=128, ge=0, le=MAX_BUFFER_MIB)
    daily_mib: float = Field(default=512, ge=1, le=2**20)
    cameras: dict[DeviceName, Camera] = Field(default_factory=dict, max_length=MAX_CAMERAS - 1)
    events: Rule = Rule()
    mqtt: str | None = Field(default=None, repr=False)
    webhook: str | None = Field(default=None, repr=False)

    @field_validator("mqtt")
    @classmethod
    def _is_a_broker(cls, url: str | None) -> str | None:
        if url and (fault := url_fault(url, ("mqtt", "mqtts"))):
            raise ValueError(fault)
        if url and not re.fullmatch(r"[\w./-]*", unquote(urlsplit(url).path)):
            raise ValueError("its path, the topics' prefix, may have only letters, digits and ._-/")
        return url

    @field_validator("webhook")
    @classmethod
    def _is_a_webhook(cls, url: str | None) -> str | None:
        if url and (fault := url_fault(url, web.SCHEMES)):
            raise ValueError(fault)
        return url

    @model_validator(mode="after")
    def _has_one_main_camera(self) -> "Settings":
        if self.source and MAIN_CAMERA in self.cameras:
            raise ValueError(f"--source describes the camera {MAIN_CAMERA}; remove that first")
        return self

    @classmethod
    def of(cls, state: Path) -> "Settings":
        """Damaged ones are not passed over: without its region, a device would answer wrongly."""
        return cls.read(state / _FILE) if (state / _FILE).exists() else cls()

    def all_cameras(self) -> dict[str, Camera]:
        return ({MAIN_CAMERA: Camera(source=self.source)} if self.source else {}) | self.cameras

    def change(self, state: Path, **changes: Any) -> "Settings":
        try:
            changed = Settings.model_validate(self.model_dump(exclude={"schema_number"}) | changes)
        except ValidationError as error:
            problem = error.errors()[0]
            where = (
                " ".join(
                    part for part in problem["loc"] if isinstance(part, str) and part != "[key]"
                )
                or "source"
            )
            cause = problem["msg"].removeprefix("Value error, ")
            if problem["type"] in ("missing", "too_long") and "region" in where:
                cause = "a region has four numbers, and a camera up to 1,000 regions"
            raise InputError(f"{where!r} cannot be set so: {cause}") from None
        write_atomically(state / _FILE, changed.to_json(), OWNER_ONLY)
        return changed
