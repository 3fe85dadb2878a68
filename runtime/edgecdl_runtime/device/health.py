"""What the last `device run` found wrong, for `status` and `sync`: `health.json`."""

from pathlib import Path

from pydantic import Field

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.system.files import write_atomically
from edgecdl_runtime.system.records import Stored

_FILE = "health.json"


class Health(Stored):
    cameras: dict[str, str] = Field(default_factory=dict)  # the problem of each that has one
    others: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, state: Path) -> "Health":
        try:
            return cls.read(state / _FILE)
        except (FormatError, OSError):
            return cls()

    def save(self, state: Path) -> None:
        """It is written only when it has changed."""
        if self != Health.of(state):
            write_atomically(state / _FILE, self.to_json())
