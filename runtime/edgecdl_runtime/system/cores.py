"""How much of the machine this process may use. `os.cpu_count` knows nothing of its limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Count the physical cores that its affinity allows, up to its container's or unit's quota."""
    cores = {_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}
    return min([len(cores), *map(math.ceil, _quotas(root))])


def _core_of(cpu: int, root: Path) -> str:
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return siblings.read_text().strip() if siblings.exists() else str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPUs that its control group allows, and each one above that has a limit."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                place = root / "sys/fs/cgroup" / controllers / folder
                quota, period = " ".join((place / file).read_text() for file in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
