"""The record of each round: how it ran, and the version or the refusal that it ended in."""

from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import Field

from edgecdl_runtime.errors import EdgecdlError
from edgecdl_runtime.system.records import Key, Record, Stored, schema

Kind = Literal["learn", "adapt", "verify", "edit"]  # the last two change guard images or classes
Edit = dict[str, str | None]  # each changed class's new name; None if it is removed
Accuracy = dict[str, float | None]  # by domain; None where it has no guard images


class Round(Record):
    kind: Kind
    domain: str
    method: str
    images: int  # trained on
    held_out: int  # guard and held-back images, with their like, and any that the method left out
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


class Contents(Record):
    classes: list[str]
    blocks: list[str]
    unknown_above: float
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
    schema_number: int = schema(2)
    number: int
    parent: int | None
    round: Round
    guard_accuracy: Accuracy
    contents: Contents


class Refusal(Stored):
    schema_number: int = schema(2)
    parent: int | None  # the version that stayed current
    after: int  # the highest version at the time
    round: Round
    guard_accuracy: Accuracy  # the candidate's; empty if none was trained
    reasons: list[str]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class RefusedError(EdgecdlError):
    """The gate refused a round's candidate, so the current version stays."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal

    def __str__(self) -> str:
        return f"the gate refused the candidate: {' '.join(self.refusal.reasons)}"
