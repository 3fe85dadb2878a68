"""What `device configure` sets: `settings.json`."""

from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.images import WHOLE, Region
from edgecdl_runtime.system.files import OWNER_ONLY, write_atomically
from edgecdl_runtime.system.records import Stored

MIB = 2**20
MAX_BUFFER_MIB = 512  # a pack is made and opened in memory
_FILE = "settings.json"
_SMALLEST_REGION = 0.01


class Settings(Stored):
    REMEDY = "set them again with `edgecdl device configure`"

    source: str | None = Field(default=None, repr=False)  # it may hold a password
    exchange: str | None = Field(default=None, repr=False)  # in place of the enrolment's
    region: Region = WHOLE
    max_samples: int = Field(default=2000, ge=0, le=20_000)
    max_mib: float = Field(default=128, ge=0, le=MAX_BUFFER_MIB)
    daily_mib: float = Field(default=512, ge=1, le=2**20)

    @field_validator("region")
    @classmethod
    def _lies_in_the_frame(cls, region: Region) -> Region:
        spans = (region[0::2], region[1::2])
        if not all(start >= 0 and start + _SMALLEST_REGION <= end <= 1 for start, end in spans):
            raise ValueError(
                "give left, top, right and bottom as shares of the frame, such as 0.25,0,0.75,1"
            )
        return region

    @classmethod
    def of(cls, state: Path) -> "Settings":
        """Damaged ones are not passed over: without its region, a device would answer wrongly."""
        return cls.read(state / _FILE) if (state / _FILE).exists() else cls()

    def change(self, state: Path, **changes: Any) -> "Settings":
        try:
            changed = Settings.model_validate(self.model_dump(by_alias=True) | changes)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ").lower()
            raise InputError(f"{problem['loc'][0]} cannot be set so: {cause}") from None
        write_atomically(state / _FILE, changed.to_json(), OWNER_ONLY)
        return changed
