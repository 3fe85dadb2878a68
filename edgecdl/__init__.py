"""The host side of edgecdl: learn, adapt, evaluate and export."""

from typing import TYPE_CHECKING

from edgecdl.rounds.history import RefusedError
from edgecdl_runtime.errors import EdgecdlError

if TYPE_CHECKING:
    from edgecdl.project import Project

__all__ = ["EdgecdlError", "Project", "RefusedError"]


def __getattr__(name: str) -> object:
    """Load `Project` on first use: a device has the `edgecdl` command but no host extra."""
    if name != "Project":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from edgecdl.project import Project

    return Project
