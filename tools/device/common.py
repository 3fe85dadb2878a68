"""Real devices, and frames to show them."""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgecdl import Project
from edgecdl_runtime import Device
from edgecdl_runtime.frames.images import Pixels

_GRAIN = 3  # levels, either way


def new_device(project: Project, bundle: Path, state: Path, **settings: Any) -> Device:
    shutil.rmtree(state, ignore_errors=True)
    state.mkdir(parents=True)
    project.enroll(secrets.token_hex(4), state / "enrolment.json")
    Device.init(state, state / "enrolment.json").settings.change(state, **settings)
    device = Device(state, "cpu")
    device.install(bundle)
    return device


def copy_of(project: Path, out: Path) -> Project:
    shutil.rmtree(out / "project", ignore_errors=True)
    return Project(shutil.copytree(project, out / "project"))


def lingering(
    scenes: Sequence[Pixels], frames: int, random: np.random.Generator
) -> Iterator[Pixels]:
    """Show each scene in turn, for an equal share of `frames`, with fresh sensor noise in each."""
    for index in np.arange(frames) * len(scenes) // frames:
        noise = random.integers(-_GRAIN, _GRAIN + 1, scenes[index].shape, np.int16)
        yield (scenes[index] + noise).clip(0, 255).astype(np.uint8)
