"""Classify frames with the installed model, and gather what the next round needs."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.device.buffer import Buffer, Sample
from edgecdl_runtime.device.identity import Identity
from edgecdl_runtime.device.updates import Updates
from edgecdl_runtime.drift import has_drifted
from edgecdl_runtime.errors import FormatError, InputError
from edgecdl_runtime.files import check_output, write_atomically
from edgecdl_runtime.formats.bundle import BundleManifest
from edgecdl_runtime.formats.pack import Pack, PackManifest
from edgecdl_runtime.gmm import Gmm
from edgecdl_runtime.images import Color, Picture, encode, prepare
from edgecdl_runtime.loading import BackendName

_FRAMES_PER_COMMIT = 64
_SECONDS_TO_COMMIT = 2.0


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
    drifted: bool


class Device:
    """An enrolled device. Threads may share one. Leaving a `with` block commits the last frames."""

    def __init__(self, state_dir: str | os.PathLike[str], backend: BackendName = "auto") -> None:
        self.state = Path(state_dir)
        self.identity = Identity.read(self.state)
        self._updates = Updates(self.state, self.identity.enrolment.project_key, backend)
        self._buffer = Buffer(self.state / "buffer.sqlite")
        self._lock = threading.RLock()
        self._classifier: Classifier | None = None
        self._release: int | None = None
        self._pending: list[tuple[Prediction, bytes]] = []
        self._timer: threading.Timer | None = None

    @classmethod
    def init(
        cls, state_dir: str | os.PathLike[str], enrolment_file: str | os.PathLike[str]
    ) -> "Device":
        Identity.create(Path(state_dir), Path(enrolment_file))
        return cls(state_dir)

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def install(self, bundle_file: str | os.PathLike[str]) -> BundleManifest:
        bundle, classifier = self._updates.install(Path(bundle_file))
        with self._lock:
            self._switch(classifier, bundle.manifest.release)
        return bundle.manifest

    def predict(self, frame: Picture, color: Color = "rgb") -> Prediction:
        """Classify a frame as `Classifier.predict` does, and offer it to the buffer."""
        with self._lock:
            classifier = self._current()
            if classifier is None:
                raise InputError(
                    f"no model is installed in {self.state}; run `edgecdl device install BUNDLE`"
                )
            pixels = prepare(frame, classifier.card.image_size, color)
            prediction = classifier.interpret(*classifier.backend.run(pixels[None]))
            self._pending = [*self._pending[1 - _FRAMES_PER_COMMIT :], (prediction, encode(pixels))]
            if len(self._pending) >= _FRAMES_PER_COMMIT:
                self.flush()
            elif self._timer is None:
                self._timer = threading.Timer(_SECONDS_TO_COMMIT, self._flush_if_possible)
                self._timer.daemon = False  # so Python does not exit before it has run
                self._timer.start()
            return prediction

    def flush(self) -> None:
        """Commit the frames classified so far to the buffer."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
                self._timer = None
            pending = self._pending
            if not pending or self._classifier is None:
                return
            card = self._classifier.card
            embeddings = np.stack([prediction.embedding for prediction, _ in pending])
            labels = np.array([card.classes.index(prediction.label) for prediction, _ in pending])
            self._buffer.add(
                [Sample(prediction.label, image) for prediction, image in pending],
                Gmm.fit(card.gmm.model, embeddings, labels, len(card.classes)),
            )
            self._pending = []

    def status(self) -> Status:
        with self._lock:
            self.flush()
            classifier = self._current()
        contents = self._buffer.contents()
        seen, card = contents.statistics, classifier.card if classifier else None
        return Status(
            device=self.identity.enrolment.device,
            version=card.version if card else None,
            release=self._release,
            backend=classifier.backend.name if classifier else None,
            backend_reason=classifier.backend_reason if classifier else None,
            frames=contents.frames,
            buffer_samples=contents.samples,
            buffer_bytes=contents.bytes,
            drifted=bool(
                card and seen and seen.model == card.gmm.model and has_drifted(seen, card)
            ),
        )

    def pack(self, output: str | os.PathLike[str]) -> Pack:
        """Write the buffer to a pack. Its samples stay until new ones need the room."""
        check_output(Path(output))
        if Path(output).exists():
            raise InputError(f"{output} exists, and may hold samples not yet used; name a new file")
        self.flush()
        counter, samples, statistics = self._buffer.take()
        manifest = PackManifest(
            device=self.identity.enrolment.device,
            installation=self.identity.installation,
            counter=counter,
            statistics=statistics,
        )
        pack = Pack(manifest, samples)
        write_atomically(Path(output), pack.to_bytes(self.identity.enrolment))
        self._buffer.mark_packed(samples)
        return pack

    def _flush_if_possible(self) -> None:
        """A timer has no caller to tell. Its frames stay pending, so the next `flush` raises."""
        with suppress(FormatError):
            self.flush()

    def _current(self) -> Classifier | None:
        """Return the installed model, taking up a new release if there is one."""
        if self._updates.release() != self._release and (bundle := self._updates.installed()):
            self._switch(self._updates.open(bundle), bundle.manifest.release)
        return self._classifier

    def _switch(self, classifier: Classifier, release: int) -> None:
        self.flush()  # pending embeddings belong to the old model
        self._classifier, self._release = classifier, release
