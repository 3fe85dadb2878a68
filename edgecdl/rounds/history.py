"""The record of each round: how it ran, and the version or the refusal that it ended in."""

import re
import shlex
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from edgecdl.model.intervals import Estimate
from edgecdl_runtime.errors import EdgecdlError
from edgecdl_runtime.system.records import Key, Record, Stored, schema

Kind = Literal["learn", "adapt", "verify", "edit"]  # the last two change guard images or classes
Edit = dict[str, str | None]  # each changed class's new name; None if it is removed
Accuracy = dict[str, float | None]  # by domain; None where it has no guard images


class Effect(Record):
    """What a round did to its stream."""

    images: int
    foreign: int  # further ones, which look like no class and were set aside
    changed: float  # the share of the predictions
    gain: Estimate  # in accuracy, as far as the domain's guard images show


class Check(Record):
    """What answers showed of `version`, against the one before their domain's last round."""

    version: int
    earlier: int
    gain: Estimate


class Round(Record):
    kind: Kind
    domain: str
    method: str
    images: int  # trained on
    held_out: int  # guard and held-back images, with their like, and foreign ones
    unreadable: int
    new_classes: list[str]
    seed: int
    device: str
    seconds: float
    finished: str  # UTC, ISO 8601
    config: dict[str, Any]
    batch: str | None  # names the inbox's samples that a cycle gave it
    edit: Edit = Field(default_factory=dict)
    dropped_labels: int = 0  # images that a person labelled, and that the library's caps put out
    teacher: str | None = None  # if one was needed; "none" if the host had none
    needs_labels: bool = False
    guard: dict[str, Estimate] = Field(default_factory=dict)  # accuracy, with its interval
    effect: Effect | None = None
    check: Check | None = None


class Contents(Record):
    classes: list[str]
    blocks: list[str]
    unknown_above: float
    temperature: float = 1.0
    backbone: Key
    head: Key
    gmm: Key
    covariance: Key = Field(alias="scatter")
    domains: dict[str, Key]  # the best predictions on their guard images
    experts: dict[str, Key]

    def objects(self) -> set[str]:
        parts = {self.backbone, self.head, self.gmm, self.covariance}
        return {*parts, *self.domains.values(), *self.experts.values()}


class Version(Stored):
    schema_number: int = schema(3)
    number: int
    parent: int | None
    round: Round
    guard_accuracy: Accuracy
    contents: Contents

    def describe_guard(self, domain: str) -> str:
        """Earlier schemas have the share alone."""
        if (share := self.guard_accuracy.get(domain)) is None:
            return "unverified"
        return str(self.round.guard.get(domain) or f"{share:.1%} (count not recorded)")


class Refusal(Stored):
    schema_number: int = schema(3)
    parent: int | None  # the version that the round started from
    after: int  # the highest version at the time
    round: Round
    guard_accuracy: Accuracy  # the candidate's; empty if none was trained
    reasons: list[str]


def now() -> str:
    return as_time(time.time())


def as_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def hours_since(then: str) -> float:
    return (time.time() - datetime.fromisoformat(then).timestamp()) / 3600


def ask_command(entry: Version | Refusal, project: Path = Path(), *, to_check: bool = False) -> str:
    """Return the command that asks a person about a round's domain, into a folder of its own."""
    domain, current = (
        entry.round.domain,
        entry.number if isinstance(entry, Version) else entry.parent,
    )
    counts = ["-n", "0", "--changed", "20"] if to_check else ["-n", "30"]
    output = re.sub(r"\W+", "-", f"to-label-{domain}-{current}")
    where = [] if project == Path() else ["--project", str(project)]
    return shlex.join(
        ["edgecdl", "label", "export", "--domain", domain, *counts, "-o", output, *where]
    )


class RefusedError(EdgecdlError):
    """The gate refused a round's candidate, so the current version stays."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal

    def __str__(self) -> str:
        made, reasons = self.refusal.round, " ".join(self.refusal.reasons)
        remedy = f" In the project, run: {ask_command(self.refusal)}" if made.needs_labels else ""
        return f"the gate refused the candidate: {reasons}{remedy}"
