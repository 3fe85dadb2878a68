"""A project's devices: collect their packs, publish to them, and do both unattended."""

from importlib import import_module
from typing import TYPE_CHECKING

from edgecdl.fleet.collecting import collect
from edgecdl.fleet.rekeying import rekey
from edgecdl.fleet.roster import roster

if TYPE_CHECKING:
    from edgecdl.fleet.cycle import run_cycle
    from edgecdl.fleet.publishing import publish

__all__ = ["collect", "publish", "rekey", "roster", "run_cycle"]

_WITH_TORCH = {"publish": "publishing", "run_cycle": "cycle"}


def __getattr__(name: str) -> object:
    """Load what needs torch on first use, so that `edgecdl fleet` answers at once."""
    if name not in _WITH_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_WITH_TORCH[name]}"), name)
