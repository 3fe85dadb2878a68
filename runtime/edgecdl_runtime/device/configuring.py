"""Change a device's settings, from the text that a user types."""

import logging
from pathlib import Path
from typing import Any

from edgecdl_runtime.device.identity import read_identity
from edgecdl_runtime.device.settings import Settings
from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.exchange import absolute
from edgecdl_runtime.frames.sources import check_source
from edgecdl_runtime.frames.video import is_live
from edgecdl_runtime.system.urls import shown

_log = logging.getLogger(__name__)


def configure(state: Path, **options: Any) -> dict[str, Any]:
    """Apply the options that are not None. Return all the settings, with no password."""
    changes = {name: _parse(name, value) for name, value in options.items() if value is not None}
    read_identity(state)
    try:
        settings = Settings.of(state)
    except FormatError:
        if not changes:
            raise
        settings = Settings()
        _log.warning("the settings were damaged, so the others are at their defaults again")
    if changes:
        settings = settings.change(state, **changes)
    values = settings.model_dump(exclude={"schema_number"})
    return values | {name: shown(values[name]) for name in ("source", "exchange") if values[name]}


def _parse(name: str, value: Any) -> Any:
    """Paths are made absolute, since a service starts elsewhere. Empty text unsets one."""
    if name == "region":
        return value.split(",")
    if name not in ("source", "exchange"):
        return value
    if not value:
        return None
    if name == "source":
        check_source(value)
    return value if is_live(value) else absolute(value, Path.cwd())
