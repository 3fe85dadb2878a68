"""Classify frames with the installed model, and gather what the next round needs."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path

from edgecdl_runtime.backends.loading import BackendName
from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.device import sync
from edgecdl_runtime.device.background import Repeater
from edgecdl_runtime.device.buffer import AT_EXIT, ON_REQUEST, Buffer
from edgecdl_runtime.device.frame_filter import Classified
from edgecdl_runtime.device.health import Health
from edgecdl_runtime.device.identity import create_identity, read_identity, trust
from edgecdl_runtime.device.probation import COMPARED, Proof, compare
from edgecdl_runtime.device.recorder import Recorder
from edgecdl_runtime.device.running import Running
from edgecdl_runtime.device.settings import Settings, camera_name
from edgecdl_runtime.device.status import Status, describe, inspect
from edgecdl_runtime.device.updates import Loaded, Updates
from edgecdl_runtime.errors import BackendError, EdgecdlError, FormatError, InputError, first_line
from edgecdl_runtime.exchange import Exchange, absolute, bundle_path
from edgecdl_runtime.formats.enrolment import Enrolment
from edgecdl_runtime.formats.notices import bars
from edgecdl_runtime.formats.pack import MAIN_CAMERA, MAX_CAMERAS, Condition, Installed, Pack
from edgecdl_runtime.frames.images import WHOLE, Color, Detached, Picture, Region, detach
from edgecdl_runtime.frames.regions import Box, Corners, cut
from edgecdl_runtime.system.files import (
    PathLike,
    check_output,
    read_file,
    sole_writer,
    write_atomically,
)

_SECONDS_TO_SIFT = 0.1
_SECONDS_TO_NOTICE = 0.5  # a new release


class Device:
    """An enrolled device. Threads may share one, and processes may share its state folder."""

    _stop: Callable[[], object] | None

    def __init__(self, state_dir: PathLike, backend: BackendName = "auto") -> None:
        self.state = Path(state_dir).absolute()
        self._name = read_identity(Path(state_dir)).device
        self.settings = Settings.of(self.state)
        self._updates = Updates(self.state, backend)
        self._buffer = Buffer(self.state, self.settings)
        self._cameras = {MAIN_CAMERA, *self.settings.all_cameras()}
        self._begin()
        _DEVICES.add(self)

    @classmethod
    def init(cls, state_dir: PathLike, enrolment_file: PathLike) -> "Device":
        create_identity(Path(state_dir), Path(enrolment_file))
        return cls(state_dir)

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def enrolment(self) -> Enrolment:
        """It is read afresh, since another process may have followed the project to a new key."""
        return read_identity(self.state)

    @property
    def classifier(self) -> Classifier:
        """The model that is running now."""
        return self._running.get().classifier

    def predict(
        self,
        frame: Picture,
        color: Color = "rgb",
        *,
        camera: str | None = None,
        skip_unchanged: bool = False,
    ) -> Prediction:
        """Classify a frame as `Classifier.predict` does, and offer it to the buffer.

        With `skip_unchanged`, one that differs only by noise gets the camera's last prediction.
        """
        camera = self._camera(camera)
        region = self.settings.region if camera == MAIN_CAMERA else WHOLE
        picture = detach(frame, self.classifier.card.image_size, color, region)
        return self._classify([picture], region, camera, [None], skip_unchanged)[0]

    def predict_regions(
        self,
        frame: Picture,
        boxes: Iterable[Box],
        color: Color = "rgb",
        *,
        camera: str | None = None,
        skip_unchanged: bool = False,
    ) -> list[Prediction]:
        """Classify boxes as `Classifier.predict_regions` does, and offer each to the buffer."""
        camera, parts = self._camera(camera), cut(frame, boxes, color)
        size = self.classifier.card.image_size
        pictures = [detach(part, size) for _, part in parts]
        places = [box for box, _ in parts]
        return self._classify(pictures, WHOLE, camera, places, skip_unchanged) if parts else []

    def failure(self) -> str | None:
        """Return why the model fails in this process, if it keeps failing."""
        return self._running.failure()

    def sift(self) -> None:
        """Do now, in this thread, what the frames so far leave to do in the background."""
        self._recorder.sift()

    def flush(self) -> None:
        """Commit the frames classified so far. If that fails, `status` says why."""
        self._recorder.commit()

    def close(self) -> None:
        """Commit, and stop the background threads. The end of the program does the same."""
        with self._starting:
            if self._stop:
                self._stop()
            self._stop = None

    def status(self, *, thorough: bool = True) -> Status:
        """Unless `thorough`, it reports the last commit, and does not search for damage."""
        if thorough:
            self._recorder.commit(ON_REQUEST)  # or polling would leave nothing for samples
        loaded = self._running.refresh() if thorough else self._running.loaded
        contents, problems = inspect(self.state, self._buffer, thorough=thorough)
        problems += filter(
            None, [self._recorder.problem, *self._running.problems, self._updates.failure()]
        )
        changes = self._updates.probation.proof(loaded.release).changes if loaded else {}
        health = Health.of(self.state)
        problems += filter(None, [self.failure(), *health.others])
        troubles = {name: health.cameras.get(name) for name in self.settings.all_cameras()}
        return describe(self._name, loaded, contents, problems, changes, troubles)

    def install(self, bundle_file: PathLike) -> Loaded:
        return self._install(read_file(Path(bundle_file), "an .edgecdl bundle"), str(bundle_file))

    def rollback(self) -> Loaded:
        """Return to the model before. `sync` then waits for a release that the owner chose."""
        return self._running.switch(self._updates.roll_back)

    def pack(self, output: PathLike) -> Pack:
        """Write the buffer to a pack. Its samples stay until new ones need the room."""
        check_output(Path(output))
        if Path(output).exists():
            raise InputError(f"{output} exists, and may hold samples not yet used; name a new file")
        pack = self._seal([], by_hand=True)
        write_atomically(Path(output), pack.to_bytes(self.enrolment))
        return pack

    def exchange(self, location: PathLike | None = None) -> Exchange:
        chosen = location or self.settings.exchange or self.enrolment.exchange
        return Exchange(absolute(str(chosen), Path.cwd()))

    def sync(self, exchange: PathLike | None = None) -> sync.Synced:
        """Install the newest release on offer, and send packs. A refused bundle stops no pack."""
        opened, installed, problems = self.exchange(exchange), None, []
        with sole_writer(self.state, sync.LOCK):
            try:
                installed = self._update(opened)
            except (FormatError, BackendError, OSError) as error:
                problems.append(first_line(error))
            sent = sync.upload(opened, self.enrolment, self._buffer, partial(self._seal, problems))
        return sync.Synced(installed, len(sent), sum(sent), problems)

    def _camera(self, name: str | None) -> str:
        if (name := MAIN_CAMERA if name is None else camera_name(name)) not in self._cameras:
            with suppress(EdgecdlError, OSError):  # those of earlier runs count too
                self._cameras |= set(self._buffer.contents().totals.cameras)
            if len(self._cameras - {name}) >= MAX_CAMERAS:
                raise InputError(
                    f"a device has up to {MAX_CAMERAS} cameras, and {name} is one more; use "
                    "`edgecdl device camera remove` for those that are gone"
                )
            self._cameras.add(name)
        return name

    def _classify(
        self,
        pictures: Sequence[Detached],
        region: Region,
        camera: str,
        boxes: Sequence[Corners | None],
        skip_unchanged: bool,
    ) -> list[Prediction]:
        places = [(camera, box) for box in boxes] if skip_unchanged else None
        classifier, prepared, predictions = self._running.classify(pictures, region, places)
        if self._stop is None:
            self._start()
        now = time.monotonic()
        for picture, pixels, found, box in zip(pictures, prepared, predictions, boxes, strict=True):
            self._recorder.offer(
                Classified(picture, region, pixels, found, classifier, now, camera, box)
            )
        return predictions

    def _update(self, exchange: Exchange) -> int | None:
        signed = sync.read_index(exchange, self.enrolment)
        trust(self.state, signed.signer)
        offer = signed.index.newest(self._name)
        rests_on = signed.terms.rests_on.get(offer.release, {}) if offer else {}
        barred = bars(rests_on, self._name, self._updates.rejected())
        if offer and not barred and self._updates.needs(offer):
            data, origin = sync.download(exchange, offer), bundle_path(offer.release)
        elif release := self._updates.damaged(offer):  # as after a rollback
            data, origin = sync.download_again(exchange, release), bundle_path(release)
        else:
            return None
        return self._install(data, origin).release

    def _install(self, data: bytes, origin: str) -> Loaded:
        self.flush()
        old = self._running.refresh()

        def examine(new: Classifier) -> Proof:
            with suppress(EdgecdlError, OSError):  # a damaged buffer stops no update
                if old:
                    return compare(old.classifier, new, self._buffer.newest(COMPARED))
            return Proof()

        return self._running.switch(lambda: self._updates.install(data, origin, examine))

    def _seal(self, problems: list[str], *, by_hand: bool = False) -> Pack:
        self.flush()
        status, loaded = self.status(), self._running.loaded
        condition = Condition(
            release=status.release,
            rejected=self._updates.rejected(),
            backend=self._buffer.contents().totals.backend or status.backend,
            problems=list(dict.fromkeys([*problems, *status.problems])),
        )
        installed = Installed(
            model=loaded.classifier.card.gmm.model if loaded else None,
            project_key=self.enrolment.project_key,
            changes=status.changes,
        )
        pack = self._buffer.seal(self._name, condition, by_hand=by_hand)
        cameras = pack.cameras.model_copy(update={"names": list(status.cameras)})
        return replace(pack, installed=installed, cameras=cameras)

    def _begin(self) -> None:
        """Make what belongs to one process: no thread, lock or GPU context outlasts a fork."""
        self._running = Running(self._updates)
        self._recorder = Recorder(self._buffer)
        self._starting = threading.Lock()
        self._stop = None

    def _start(self) -> None:
        """The threads hold no reference to the device, so they end when it is dropped."""
        with self._starting:
            if self._stop is None:
                self._recorder.resume()
                threads = [
                    Repeater(self._recorder.tick, _SECONDS_TO_SIFT),
                    Repeater(self._running.refresh, _SECONDS_TO_NOTICE),
                ]
                # Unlike `atexit`, this also runs when a child of `multiprocessing` ends.
                self._stop = Finalize(self, _finish, (threads, self._recorder), exitpriority=0)


def _finish(threads: list[Repeater], recorder: Recorder) -> None:
    for thread in threads:
        thread.stop()
    recorder.commit(AT_EXIT)


def _after_fork() -> None:
    """The parent commits its own frames. Its models are never freed here: that joins threads."""
    for device in _DEVICES:
        _INHERITED.append(device._running)
        device._begin()


_DEVICES: weakref.WeakSet[Device] = weakref.WeakSet()
_INHERITED: list[Running] = []
os.register_at_fork(after_in_child=_after_fork)
