"""The systemd units, and the cron line, that run `cycle`."""

import shlex
from datetime import time
from pathlib import Path
from typing import Literal

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.files import sha256
from edgecdl_runtime.system.units import own_command, service, timer

Period = Literal["hour", "day", "week"]

_SERVICE = """Type=oneshot
SuccessExitStatus=3
Restart=on-failure
RestartSec=1h
Nice=10
TimeoutStartSec=23h"""


def cycle_units(project: Path, every: Period, at: time) -> dict[str, str]:
    """Their name comes from the project's path, so one host can have several."""
    name = f"edgecdl-cycle-{sha256(bytes(project))[:8]}"
    calendar = {"hour": f"*:{at:%M}", "day": f"{at:%H:%M}", "week": f"Sun {at:%H:%M}"}[every]
    return {
        f"{name}.service": service("Adapt to what the devices sent", _command(project), _SERVICE),
        f"{name}.timer": timer("Run edgecdl's cycle", f"OnCalendar={calendar}\nPersistent=true"),
    }


def cron_line(project: Path, every: Period, at: time) -> str:
    command = shlex.join(_command(project))
    if not command.isprintable() or "\\%" in command:
        raise InputError(f"cron cannot be given the path {str(project)!r}; rename the folder")
    hour, day = "*" if every == "hour" else at.hour, 0 if every == "week" else "*"
    return f"{at.minute} {hour} * * {day} " + command.replace("%", r"\%")


def _command(project: Path) -> list[str]:
    return own_command("cycle", "--project", project)
