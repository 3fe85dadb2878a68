"""What a round is asked to do, checked before any work is done."""

import time
from dataclasses import dataclass, field
from typing import Literal

import torch

from edgecdl import methods
from edgecdl.config import Config
from edgecdl.model.inference import choose_device
from edgecdl.rounds.history import Check, Edit, Kind
from edgecdl.rounds.naming import domain_name
from edgecdl_runtime.errors import InputError


@dataclass(frozen=True)
class Request:
    kind: Kind
    domain: str
    method: str
    config: Config
    seed: int
    device: torch.device
    epochs: int | None = None  # if they were given as an option
    edit: Edit = field(default_factory=dict)
    batch: str | None = None  # names the inbox's samples that a cycle gives it
    parent: int | None = None  # the version that a cycle's round starts from; else the current one
    answers: bool = False  # whether its labels answer a label export
    check: Check | None = None  # what those have shown
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def of(
        cls,
        config: Config,
        kind: Literal["learn", "adapt"],
        domain: str,
        method: str | None = None,
        epochs: int | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> "Request":
        """Options that are given override the `config`."""
        config = config.override(**{kind: {"method": method, "epochs": epochs}})
        method = str(getattr(config, kind).method)
        if method not in (known := methods.LEARN if kind == "learn" else methods.ADAPT):
            raise InputError(f"there is no method {method!r} here; choose from {', '.join(known)}")
        return cls(kind, domain_name(domain), method, config, seed, choose_device(device), epochs)

    @classmethod
    def to_edit(cls, config: Config, edit: Edit) -> "Request":
        return cls("edit", "", "none", config, 0, choose_device(None), edit=edit)
