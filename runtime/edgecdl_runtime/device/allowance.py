"""The cap on the bytes that the buffer writes in a day. No I/O.

Half a day's bytes may be written at once, and the other half comes back over 24 hours. So no 24
hours exceed the cap. Time is the machine's uptime: the wall clock may jump, or start at 1970.
"""

from edgecdl_runtime.device.settings import MIB, Settings
from edgecdl_runtime.system.records import Record

_DAY = 24 * 3600


def burst(settings: Settings) -> float:
    return settings.daily_mib * MIB / 2


def seconds_to_earn(size: float, settings: Settings) -> float:
    return _DAY * size / burst(settings)


class Allowance(Record):
    spent: float = 0  # bytes that have not come back yet
    uptime: float = 0  # seconds, when that was so

    def at(self, uptime: float, settings: Settings) -> "Allowance":
        """After a restart, only the time that has surely passed counts."""
        passed = uptime - self.uptime if uptime >= self.uptime else uptime
        return Allowance(spent=max(0, self.spent - burst(settings) * passed / _DAY), uptime=uptime)

    def plus(self, size: float) -> "Allowance":
        return Allowance(spent=self.spent + size, uptime=self.uptime)
