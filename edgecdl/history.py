"""The record of each version: how it was made, and which objects hold it."""

from typing import Any, Literal

from edgecdl_runtime.records import Key, Record, Stored


class Round(Record):
    kind: Literal["learn", "adapt"]
    domain: str
    method: str
    images: int  # trained on
    unreadable: int
    seed: int
    device: str
    seconds: float
    finished: str  # UTC, ISO 8601
    config: dict[str, Any]


class Contents(Record):
    classes: list[str]
    blocks: list[str]
    unknown_above: float
    backbone: Key
    head: Key
    gmm: Key
    domains: dict[str, Key]
    experts: dict[str, Key]

    def objects(self) -> set[str]:
        return {self.backbone, self.head, self.gmm, *self.domains.values(), *self.experts.values()}


class Version(Stored):
    number: int
    parent: int | None
    round: Round
    guard_accuracy: dict[str, float | None]  # by domain; None where it has no guard images
    contents: Contents
