"""A project's devices: collect their packs, publish to them, and do both unattended."""

from edgecdl.fleet.collecting import collect
from edgecdl.fleet.cycle import run_cycle
from edgecdl.fleet.publishing import publish
from edgecdl.fleet.roster import roster

__all__ = ["collect", "publish", "roster", "run_cycle"]
