"""`device run`: one loop and one model serve all cameras, which take turns."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass

from edgecdl_runtime.classifier import Prediction
from edgecdl_runtime.device.announcer import Announcer
from edgecdl_runtime.device.run import Device
from edgecdl_runtime.device.settings import Camera
from edgecdl_runtime.errors import BackendError, BusyError, EdgecdlError, ImageError, InputError
from edgecdl_runtime.events.log import FOLDER
from edgecdl_runtime.frames.files import Frame
from edgecdl_runtime.frames.images import Picture, box_of, upright
from edgecdl_runtime.frames.sources import Files, Source, is_live, open_source
from edgecdl_runtime.system.files import sole_writer
from edgecdl_runtime.system.watchdog import Watchdog

_log = logging.getLogger(__name__)
_POLL = 0.1  # seconds between looks at whether to stop
_SECONDS_TO_CLAIM = 2
_BACKLOG = 16  # frames that may wait, where a single one can be an event
_FEW_REGIONS = 8
_MOST_FAILURES = 50  # of the backend in a row; a new process may get a working one


@dataclass(frozen=True)
class Seen:
    camera: str
    region: str | None
    frame: Frame
    outcome: Prediction | EdgecdlError


def watch(
    device: Device,
    cameras: Mapping[str, Camera],
    stopping: threading.Event,
    skip_unchanged: bool | None = None,
) -> Generator[Seen, None, None]:
    """Yield each prediction, until `stopping` is set or every source has ended."""
    wake = threading.Event()
    with ExitStack() as stack:
        sources = {
            name: stack.enter_context(closing(_open(device, name, cameras, wake)))
            for name in cameras
        }
        skipping = {name for name, own in cameras.items() if _skips(device, own, skip_unchanged)}
        watcher = stack.enter_context(
            closing(_Watcher(device, cameras, sources, stopping, skipping))
        )
        watchdog = Watchdog()
        while not stopping.is_set() and not all(source.ended for source in sources.values()):
            wake.clear()
            watcher.claim_events()
            for name, source in sources.items():
                if frame := source.take():
                    wake.set()
                    yield from watcher.see(name, frame)
            if not any(source.is_stuck() for source in sources.values()):
                watchdog.beat()
            if not all(source.ended for source in sources.values()):
                wake.wait(_POLL)
        if failures := list(filter(None, (s.problem() for s in sources.values() if s.ended))):
            raise InputError("; ".join(failures))


def _skips(device: Device, camera: Camera, asked: bool | None) -> bool:
    """With many regions, a live camera would otherwise lose whole frames, changes and all."""
    if asked is not None:
        return asked
    is_crowded = is_live(camera.source) and len(camera.regions) > _FEW_REGIONS
    return is_crowded and not device.settings.events.instant  # whose mark may look like noise


def _open(
    device: Device, name: str, cameras: Mapping[str, Camera], wake: threading.Event
) -> Source:
    """A camera that cannot be opened stops no other."""
    camera, backlog = cameras[name], _BACKLOG if device.settings.events.instant else 1
    try:
        return open_source(
            camera.source, camera.capture, wake, backlog, f"camera {name}: " * (len(cameras) > 1)
        )
    except InputError as error:
        if len(cameras) == 1:
            raise
        _log.warning("camera %s: %s", name, error)
        return Files([], str(error))


class _Watcher:
    def __init__(
        self,
        device: Device,
        cameras: Mapping[str, Camera],
        sources: Mapping[str, Source],
        stopping: threading.Event,
        skipping: set[str],
    ) -> None:
        self._device, self._cameras, self._sources = device, cameras, sources
        self._stopping, self._skipping = stopping, skipping
        self._announcer: Announcer | None = None
        self._stack, self._failures, self._claim_at = ExitStack(), 0, 0.0
        self._clocks: dict[str, float] = defaultdict(float)
        if device.settings.all_cameras() not in ({}, cameras):
            _log.info("this run makes no events, since its source is none of the device's cameras")
            self._claim_at = math.inf

    def claim_events(self) -> None:
        """One run makes a device's events. Another takes over when that has ended."""
        if self._announcer or time.monotonic() < self._claim_at:
            return
        places = [(name, r) for name, own in self._cameras.items() for r in own.regions or [None]]
        try:
            with ExitStack() as stack:
                (folder := self._device.state / FOLDER).mkdir(exist_ok=True)
                stack.enter_context(sole_writer(folder))
                self._announcer = Announcer(self._device, places, self._sources)
                stack.callback(self._announcer.close, self._stopping)
                self._stack = stack.pop_all()
        except (BusyError, OSError) as error:
            if not self._claim_at:
                _log.warning("this run makes no events for now: %s", error)
            self._claim_at = time.monotonic() + _SECONDS_TO_CLAIM

    def see(self, camera: str, frame: Frame) -> list[Seen]:
        self._clocks[camera] += frame.seconds
        try:
            if isinstance(frame.picture, ImageError):
                raise frame.picture
            found = self._classify(camera, frame.picture)
        except (InputError, BackendError) as error:
            self._failures += isinstance(error, BackendError)
            if self._failures >= _MOST_FAILURES:
                raise
            return [Seen(camera, None, frame, error)]
        self._failures = 0
        if announcer := self._announcer:
            for region, prediction in found.items():
                announcer.see((camera, region), self._clocks[camera], prediction)
        return [Seen(camera, region, frame, prediction) for region, prediction in found.items()]

    def close(self) -> None:
        self._stack.close()

    def _classify(self, camera: str, picture: Picture) -> dict[str | None, Prediction]:
        """Return predictions by region; a camera with no regions has one, under None."""
        skip = camera in self._skipping
        if not (regions := self._cameras[camera].regions):
            return {None: self._device.predict(picture, camera=camera, skip_unchanged=skip)}
        pixels = upright(picture)
        boxes = [box_of(region, (pixels.shape[1], len(pixels))) for region in regions.values()]
        found = self._device.predict_regions(pixels, boxes, camera=camera, skip_unchanged=skip)
        return dict(zip(regions, found, strict=True))
