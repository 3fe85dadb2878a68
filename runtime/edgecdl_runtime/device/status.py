"""How a device is doing."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgecdl_runtime.classifier import Classifier
from edgecdl_runtime.device.buffer import LEFT_FREE, MAX_WAITING_PACKS, Buffer
from edgecdl_runtime.device.settings import MIB
from edgecdl_runtime.device.tables import Contents, Totals
from edgecdl_runtime.device.updates import Loaded
from edgecdl_runtime.errors import EdgecdlError, first_line
from edgecdl_runtime.formats.pack import Change
from edgecdl_runtime.statistics.drift import drift


@dataclass(frozen=True)
class CameraStatus:
    frames: int  # each region of a frame counts
    buffer_samples: int
    drift: float  # of the latest distinct frames; above 1 is an alarm
    drifted: bool  # now, or at any time since the last pack
    problems: list[str]


@dataclass(frozen=True)
class Status:
    device: str
    version: int | None
    release: int | None
    backend: str | None
    backend_reason: str | None
    frames: int
    buffer_samples: int
    buffer_bytes: int
    waiting_packs: int
    drift: float  # the highest of any camera
    drifted: bool
    problems: list[str]  # its cameras' too
    changes: dict[str, Change]  # by camera: the answers that this release changed when it came
    cameras: dict[str, CameraStatus]


def describe(
    device: str,
    loaded: Loaded | None,
    contents: Contents,
    problems: list[str],
    changes: dict[str, Change],
    troubles: Mapping[str, str | None],
) -> Status:
    """`troubles` has each camera that is configured, and its problem if it has one."""
    classifier = loaded.classifier if loaded else None
    cameras = {
        name: _camera(name, classifier, contents, troubles.get(name))
        for name in {**troubles, **contents.totals.cameras}
    }
    problems = [*problems, *(f"camera {name}: {text}" for name, text in troubles.items() if text)]
    return Status(
        device=device,
        version=classifier.card.version if classifier else None,
        release=loaded.release if loaded else None,
        backend=classifier.backend.name if classifier else None,
        backend_reason=classifier.backend_reason if classifier else None,
        frames=contents.totals.frames,
        buffer_samples=len(contents.samples),
        buffer_bytes=sum(sample.size for sample in contents.samples),
        waiting_packs=len(contents.waiting),
        drift=max((camera.drift for camera in cameras.values()), default=0.0),
        drifted=any(camera.drifted for camera in cameras.values()),
        problems=list(dict.fromkeys(problems)),
        changes=changes,
        cameras=cameras,
    )


def _camera(
    name: str, classifier: Classifier | None, contents: Contents, problem: str | None
) -> CameraStatus:
    statistics, now, peak = contents.statistics.get(name), 0.0, 0.0
    if classifier and statistics and statistics.model == classifier.card.gmm.model:
        now = drift(statistics.recent, classifier.card.gmm, classifier.card.covariance)
        peak = statistics.peak
    return CameraStatus(
        frames=contents.totals.cameras.get(name, 0),
        buffer_samples=sum(sample.claim.camera == name for sample in contents.samples),
        drift=round(now, 3),
        drifted=max(now, peak) > 1,
        problems=[problem] if problem else [],
    )


def inspect(state: Path, buffer: Buffer, *, thorough: bool) -> tuple[Contents, list[str]]:
    """Return what the buffer holds, and what is wrong with it or with its disk."""
    contents, problems = Contents(Totals(), [], [], {}), []
    try:
        if thorough:
            buffer.check()
        contents = buffer.contents()
    except (EdgecdlError, OSError) as error:
        problems.append(first_line(error))
    if (free := shutil.disk_usage(state).free) < LEFT_FREE:
        problems.append(
            f"the disk is full ({free // MIB} MiB are free), so no samples are stored; free some "
            f"space in {state}"
        )
    if buffer.is_spent(contents.totals):
        problems.append(
            "the day's writes are used up, so frames go unrecorded; flush less often, or raise "
            "`edgecdl device configure --daily-mib`"
        )
    if buffer.damaged.exists():
        problems.append(
            f"a damaged buffer was set aside; check the disk, and delete {buffer.damaged}"
        )
    if len(contents.waiting) >= MAX_WAITING_PACKS:
        problems.append("the host acknowledges no packs; check that it runs `edgecdl cycle`")
    return contents, problems
