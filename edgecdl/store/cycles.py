"""The record of each cycle, and what the owner has been told. Hold the fleet's lock to write."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import Field

from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.system.files import remove_partial_files, write_atomically
from edgecdl_runtime.system.records import Series, Stored

Outcome = Literal["too few images", "no drift", "accepted", "refused", "needs labels", "failed"]
_KEPT = 1000  # records


@dataclass(frozen=True)
class Decision:
    domain: str
    outcome: Outcome
    images: int
    drift: float | None = None
    version: int | None = None
    reasons: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        drift = "" if self.drift is None else f", drift {self.drift:.2f}"
        version = f" as version {self.version}" if self.version else ""
        return f"{self.domain}: {self.outcome}{version} ({self.images} images{drift})"


@dataclass(frozen=True)
class Published:
    version: int
    release: int
    devices: list[str] | None  # None: all of them

    def __str__(self) -> str:
        audience = ", ".join(self.devices) if self.devices else "all devices"
        return f"version {self.version} as release {self.release}, to {audience}"


class CycleRecord(Stored):
    started: str  # UTC, ISO 8601
    finished: str | None = None  # None while it runs, and for good if it was killed
    packs: int = 0
    samples: int = 0
    decisions: list[Decision] = Field(default_factory=list)
    published: list[Published] = Field(default_factory=list)
    advice: list[str] = Field(default_factory=list)
    error: str | None = None

    def failures(self) -> list[str]:
        failed = (found for found in self.decisions if found.outcome == "failed")
        causes = [f"{found.domain}: {' '.join(found.reasons)}" for found in failed]
        return [*causes, *filter(None, [self.error])]

    def summary(self) -> str:
        if not (self.finished or self.error):
            return "running, or killed"
        parts = [str(found) for found in self.decisions if found.outcome != "failed"]
        parts += [f"published {made}" for made in self.published]
        parts += [f"FAILED: {cause}" for cause in self.failures()]
        return "; ".join(parts or self.advice) or "nothing to do"


class _Told(Stored):
    times: dict[str, str]


class Cycles:
    def __init__(self, store: Path) -> None:
        self._records, self._told = Series(store / "cycles", CycleRecord), store / "told.json"

    def newest(self, count: int) -> dict[int, CycleRecord]:
        """Return them oldest first. One that is damaged must not stop the cycles after it."""
        found = {}
        for number in self._records.numbers()[-count:]:
            with suppress(FormatError):
                if record := self._records.get(number):
                    found[number] = record
        return found

    def save(self, record: CycleRecord, number: int | None = None) -> int:
        """Replace a record, or add one. Return its number."""
        number = number or self._records.next_number()
        self._records.put(number, record)
        for old in self._records.numbers()[:-_KEPT]:
            (self._records.folder / f"{old}.json").unlink()
        remove_partial_files(self._records.folder)
        return number

    def told(self) -> dict[str, str]:
        """Return when each standing alert was last sent. If that is lost, all are sent again."""
        try:
            return _Told.read(self._told).times
        except (FormatError, FileNotFoundError):
            return {}

    def set_told(self, times: dict[str, str]) -> None:
        write_atomically(self._told, _Told(times=times).to_json())
