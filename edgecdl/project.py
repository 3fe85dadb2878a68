"""A project: `edgecdl.toml` and its store. Each round loads, trains and commits."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from edgecdl.config import Config
from edgecdl.model.backbone import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE
from edgecdl.model.evaluation import Evaluation, score
from edgecdl.model.inference import choose_device, classify
from edgecdl.rounds import round as rounds
from edgecdl.rounds.history import RefusedError, Round, Version, now
from edgecdl.rounds.mix import class_mix
from edgecdl.rounds.request import Request, domain_name
from edgecdl.rounds.state import State
from edgecdl.store import exports
from edgecdl.store.batches import Batches
from edgecdl.store.devices import Devices
from edgecdl.store.inbox import Inbox
from edgecdl.store.inputs import read_entries, read_labelled, read_unlabelled
from edgecdl.store.layout import CONFIG_FILE, STORE, create_project, exchange_location
from edgecdl.store.releases import Releases
from edgecdl.store.versions import Versions
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.exchange import Exchange
from edgecdl_runtime.formats import bundle
from edgecdl_runtime.formats.card import Precision, Target
from edgecdl_runtime.system.files import PathLike, check_output, sole_writer, write_atomically

_FIELD = "field"  # the domain of a device that is enrolled without one


class Project:
    """An existing project folder; `Project.init` makes a new one."""

    def __init__(self, folder: PathLike = ".") -> None:
        self.folder = Path(folder)
        if not (self.folder / CONFIG_FILE).is_file():
            raise InputError(
                f"{self.folder} has no {CONFIG_FILE}; run `edgecdl init`, or name the project's "
                "folder with --project"
            )
        self.config = Config.read(self.folder / CONFIG_FILE)
        self.store = self.folder / STORE
        self.versions = Versions(self.store)
        self.devices = Devices(self.store)
        self.releases = Releases(self.store)
        self.inbox = Inbox(self.store)
        self.batches = Batches(self.store)
        self._writer: int | None = None  # the thread that holds the lock

    @classmethod
    def init(
        cls,
        folder: PathLike,
        backbone: str = DEFAULT_BACKBONE,
        image_size: int = DEFAULT_IMAGE_SIZE,
        weights: PathLike | None = None,
        exchange: str | None = None,
    ) -> "Project":
        """Make a project. It keeps the pretrained weights, so it needs no network afterwards."""
        file = Path(weights) if weights else None
        create_project(Path(folder), backbone, image_size, file, exchange)
        return cls(folder)

    def learn(
        self,
        data: PathLike,
        domain: str,
        *,
        method: str | None = None,
        epochs: int | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> Version:
        """Run a labelled round on class folders or a CSV file.

        Return the new current version, or raise `RefusedError` if the gate refuses it.
        """
        request = Request.of(self.config, "learn", domain, method, epochs, device, seed)
        with self.writing():
            state = self.versions.load(self.versions.current())
            head = state.model.head
            given = read_labelled(Path(data), head.classes, self.image_size, self.store)
            new_classes = given.classes[len(head.classes) :]
            head.add_classes(new_classes)
            state.model.to(request.device)
            pretrained = self.versions.pretrained()
            outcome = rounds.learn(state, request, given.data, given.groups, pretrained)
            return self.conclude(state, request, outcome, given.unreadable, new_classes)

    def adapt(
        self,
        data: PathLike | Sequence[PathLike],
        domain: str,
        *,
        method: str | None = None,
        epochs: int | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> Version:
        """Run an unlabelled round on folders, images, videos or packs. It ends as `learn` does."""
        request = Request.of(self.config, "adapt", domain, method, epochs, device, seed)
        paths = [Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data))
        with self.writing():
            state = self.versions.load(current := self.existing())
            stream = read_unlabelled(paths, self.devices, self.image_size, self.store)
            state.model.to(request.device)
            gmms = self.releases.gmms(current, state.known()[0])
            mix = class_mix(stream.statistics, gmms, len(stream.images))
            images = self.batches.without_random(stream.images)
            outcome = rounds.adapt(state, request, images, self.versions.pretrained(), mix)
            return self.conclude(state, request, outcome, stream.unreadable)

    def evaluate(
        self, data: PathLike, *, version: int | None = None, device: str | None = None
    ) -> Evaluation:
        """Score a version, by default the current one, on class folders or a CSV file."""
        model = self.versions.load(self.existing(version)).model.to(choose_device(device))
        classes = model.head.classes
        images, entries, unreadable = read_entries(Path(data), classes, self.image_size, self.store)
        predicted = [classes[label] for label in classify(model, images).tolist()]
        return score(classes, [entry.label for entry in entries], predicted, unreadable)

    def export(
        self,
        output: PathLike,
        *,
        precision: Precision = "fp32",
        target: Target | None = None,
        check_with: PathLike | None = None,
    ) -> exports.Export:
        """Write the current version as a signed `.edgecdl` bundle, as `.onnx` or as an `.engine`.

        It is first compared with the torch model, on held-out images and those under `check_with`.
        """
        path, release, extra = Path(output), None, None
        target = exports.choose_target(path, precision, target)
        check_output(path)
        number = self.existing()
        if check_with:
            extra = read_unlabelled([Path(check_with)], self.devices, self.image_size, None).images
        with self.writing() if path.suffix == bundle.SUFFIX else nullcontext():
            state = self.versions.load(number)
            built = exports.build_version(state, number, precision, target, extra)
            if path.suffix == bundle.SUFFIX:
                release, signed = self.releases.sign(built, self.devices.signing_key())
                write_atomically(path, signed)
            else:
                exports.write_unsigned(path, built)
        return exports.Export(
            path, number, release, precision, target, built.int8_layers, built.parity
        )

    def log(self) -> list[Version]:
        return [self.versions.record(number) for number in self.versions.numbers()]

    def revert(self, version: int) -> Version:
        """Make an earlier or later version current. None is deleted."""
        with self.writing():
            self.versions.load(version)  # only a whole version may become current
            self.versions.make_current(version)
        return self.versions.record(version)

    def enroll(self, name: str, output: PathLike, *, domain: str | None = None) -> None:
        """Admit a device, and write the secret file that `device init` takes."""
        location = exchange_location(self.folder, self.config)
        with self.writing():
            self.devices.enroll(name, domain_name(domain or _FIELD), location, Path(output))

    def revoke(self, name: str) -> int:
        """Shut a device out, and withdraw its samples. Return how many were waiting."""
        with self.writing():
            if name not in self.devices.members():
                raise InputError(f"there is no device {name!r}; `edgecdl fleet` lists them")
            waiting = self.inbox.withdraw(name)  # first: once it is revoked, none may remain
            self.devices.revoke(name)
            return waiting

    # What follows serves the fleet, labelling and the report.

    @property
    def image_size(self) -> int:
        return self.versions.backbone.image_size

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the project's lock. The thread that has it may ask again."""
        if self._writer == threading.get_ident():
            yield
            return
        with sole_writer(self.store):
            self._writer = threading.get_ident()
            try:
                yield
            finally:
                self._writer = None

    def exchange(self) -> Exchange:
        return Exchange(exchange_location(self.folder, self.config))

    def existing(self, version: int | None = None) -> int:
        number = self.versions.current() if version is None else version
        if number is None:
            raise InputError(
                "this project has no model yet; run `edgecdl learn DATA --domain NAME` on "
                "labelled images first"
            )
        return number

    def conclude(
        self,
        state: State,
        request: Request,
        outcome: rounds.Outcome,
        unreadable: int = 0,
        new_classes: Sequence[str] = (),
    ) -> Version:
        """Record a round: as the current version, or as a refusal, which is then raised."""
        record = Round(
            kind=request.kind,
            domain=request.domain,
            method=request.method,
            images=outcome.trained,
            held_out=outcome.held_out,
            unreadable=unreadable,
            new_classes=list(new_classes),
            seed=request.seed,
            device=str(state.model.device),
            seconds=round(time.monotonic() - request.started, 1),
            finished=now(),
            config=request.config.model_dump(exclude={"exchange"}),
            batch=request.batch,
        )
        if outcome.reasons:
            refusal = self.versions.refuse(record, outcome.guard_accuracy, outcome.reasons)
            raise RefusedError(refusal)
        version = self.versions.commit(state, record, outcome.guard_accuracy)
        released = self.releases.versions_in_use(self.inbox.running())
        self.versions.prune(request.config.memory.versions, {version.parent, *released})
        return version
