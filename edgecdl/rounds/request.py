"""What a round is asked to do, checked before any work is done."""

import time
import unicodedata
from dataclasses import dataclass, field

import torch

from edgecdl import methods
from edgecdl.config import Config
from edgecdl.model.inference import choose_device
from edgecdl.rounds.history import Kind
from edgecdl_runtime.errors import InputError


@dataclass(frozen=True)
class Request:
    kind: Kind
    domain: str
    method: str
    config: Config
    seed: int
    device: torch.device
    batch: str | None = None  # names the inbox's samples that a cycle gives it
    started: float = field(default_factory=time.monotonic)

    @classmethod
    def of(
        cls,
        config: Config,
        kind: Kind,
        domain: str,
        method: str | None = None,
        epochs: int | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> "Request":
        """Options that are given override the `config`."""
        if kind != "verify":
            config = config.override(**{kind: {"method": method, "epochs": epochs}})
            method = getattr(config, kind).method
            if method not in (known := methods.LEARN if kind == "learn" else methods.ADAPT):
                raise InputError(
                    f"there is no method {method!r} here; choose from {', '.join(known)}"
                )
        return cls(kind, domain_name(domain), method or "none", config, seed, choose_device(device))


def domain_name(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise InputError(f"the domain name {name!r} is empty or has control characters; change it")
    return unicodedata.normalize("NFC", name.strip())
