"""A project: `edgecdl.toml` and its store. Each round loads, trains and commits."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from edgecdl import exports, methods, rounds
from edgecdl.backbone import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, fetch
from edgecdl.batches import Batches
from edgecdl.config import Config
from edgecdl.evaluation import Evaluation, score
from edgecdl.history import Kind, Refusal, RefusedError, Round, Version, now
from edgecdl.inbox import Inbox
from edgecdl.inputs import read_entries, read_labelled, read_unlabelled
from edgecdl.methods.training import choose_device, classify
from edgecdl.pooling import class_mix
from edgecdl.registry import Registry
from edgecdl.releases import Releases
from edgecdl.state import State
from edgecdl.versions import Versions
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.exchange import Exchange, absolute
from edgecdl_runtime.files import check_output, sole_writer, write_atomically
from edgecdl_runtime.formats import bundle
from edgecdl_runtime.formats.card import ENGINE_SUFFIX, Precision, Target
from edgecdl_runtime.gmm import Gmm
from edgecdl_runtime.urls import is_url

PathLike = str | os.PathLike[str]

_CONFIG_FILE = "edgecdl.toml"
_STORE = "store"
_FIELD = "field"  # the domain of a device that is enrolled without one


class Project:
    """An existing project folder; `Project.init` makes a new one."""

    def __init__(self, folder: PathLike = ".") -> None:
        self.folder = Path(folder)
        if not (self.folder / _CONFIG_FILE).is_file():
            raise InputError(
                f"{self.folder} has no {_CONFIG_FILE}; run `edgecdl init`, or name the project's "
                "folder with --project"
            )
        self.config = Config.read(self.folder / _CONFIG_FILE)
        self.store = self.folder / _STORE
        self.versions = Versions(self.store)
        self.registry = Registry(self.store)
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
        folder = Path(folder)
        if (folder / _STORE).exists():
            raise InputError(f"{folder / _STORE} exists already; choose another folder")
        configured = (folder / _CONFIG_FILE).exists()  # as in a clone, since git ignores the store
        if configured and exchange:
            raise InputError(f"{folder / _CONFIG_FILE} exists already; set the exchange in it")
        config = Config(exchange=absolute(exchange, Path.cwd())) if exchange else Config()
        spec, pretrained = fetch(backbone, image_size, Path(weights) if weights else None)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".init-", dir=folder) as scratch:
            staged = Path(scratch) / _STORE
            staged.mkdir(mode=0o700)  # it will hold the key, and some of the user's images
            write_atomically(staged / ".gitignore", b"*\n")
            Versions.create(staged, spec, pretrained)
            Registry(staged).create_key()
            if not configured:
                write_atomically(folder / _CONFIG_FILE, config.to_toml().encode())
            staged.rename(folder / _STORE)
        if exchange and not is_url(exchange):
            Path(config.exchange).mkdir(parents=True, exist_ok=True)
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
        request = self.request("learn", domain, method, epochs, device, seed)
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
        request = self.request("adapt", domain, method, epochs, device, seed)
        paths = [Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data))
        with self.writing():
            state = self.versions.load(self.existing())
            stream = read_unlabelled(paths, self.registry, self.image_size, self.store)
            state.model.to(request.device)
            mix = class_mix(stream.statistics, self.gmms(state), len(stream.images))
            outcome = rounds.adapt(
                state,
                request,
                self.batches.without_random(stream.images),
                self.versions.pretrained(),
                mix,
            )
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
            extra = read_unlabelled([Path(check_with)], self.registry, self.image_size, None).images
        state = self.versions.load(number)
        if path.suffix == bundle.SUFFIX:
            with self.writing():
                built = exports.build_version(state, number, precision, target, extra)
                release, signed = self.releases.sign(built, self.registry.signing_key())
                write_atomically(path, signed)
        else:
            built = exports.build_version(state, number, precision, target, extra)
            if path.suffix == ENGINE_SUFFIX:
                exports.write_engine(path, built)
            else:
                write_atomically(path, built.graph)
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
        with self.writing():
            self.registry.enroll(
                name, domain_name(domain or _FIELD), self._location(), Path(output)
            )

    def revoke(self, name: str) -> int:
        """Shut a device out, and withdraw its samples. Return how many were waiting."""
        with self.writing():
            if name not in self.registry.members():
                raise InputError(f"there is no device {name!r}; `edgecdl fleet` lists them")
            waiting = self.inbox.withdraw(name)  # first: once it is revoked, none may remain
            self.registry.revoke(name)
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
        return Exchange(self._location())

    def gmms(self, state: State) -> list[Gmm]:
        """Return the current `state`'s GMM as each of its releases has it, rounding included."""
        gmm, current = state.known()[0], self.versions.current()
        released = self.releases.records.items().values()
        updates = {found.model: found.means for found in released if found.version == current}
        return [gmm.model_copy(update={"model": k, "means": v}) for k, v in updates.items()] or [
            gmm
        ]

    def request(
        self,
        kind: Kind,
        domain: str,
        method: str | None = None,
        epochs: int | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> rounds.Request:
        """Check a round's options, before any work is done."""
        changes = {} if kind == "verify" else {kind: {"method": method, "epochs": epochs}}
        config = self.config.override(**changes)
        if kind == "learn":
            rounds.find_method(methods.LEARN, config.learn.method)
        elif kind == "adapt":
            rounds.find_method(methods.ADAPT, config.adapt.method)
        return rounds.Request(kind, domain_name(domain), config, seed, choose_device(device))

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
        request: rounds.Request,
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
            refusal = Refusal(
                parent=self.versions.current(),
                after=max(self.versions.numbers(), default=0),
                round=record,
                guard_accuracy=outcome.guard_accuracy,
                reasons=outcome.reasons,
            )
            self.versions.note_refusal(refusal)
            raise RefusedError(refusal)
        version = self.versions.commit(state, record, outcome.guard_accuracy)
        released = self.releases.versions_in_use(self.inbox.running())
        self.versions.prune(request.config.memory.versions, {version.parent, *released})
        return version

    def _location(self) -> str:
        """A missing folder is made only inside the project: any other may be an unplugged disk."""
        location = absolute(self.config.exchange, self.folder)
        if not is_url(location) and Path(location).is_relative_to(self.folder.resolve()):
            Path(location).mkdir(parents=True, exist_ok=True)
        return location


def domain_name(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise InputError(f"the domain name {name!r} is empty or has control characters; change it")
    return name.strip()
