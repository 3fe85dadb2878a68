"""A project: `edgecdl.toml` and its store. Each round loads, trains and commits."""

import os
import tempfile
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from edgecdl import exports, methods, rounds
from edgecdl.backbone import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE, fetch
from edgecdl.config import Config
from edgecdl.evaluation import Evaluation, score
from edgecdl.history import Refusal, RefusedError, Round, Version
from edgecdl.inputs import read_entries, read_labelled, read_unlabelled
from edgecdl.methods.training import choose_device, classify
from edgecdl.registry import Registry
from edgecdl.state import State
from edgecdl.versions import Versions
from edgecdl_runtime.device.updates import KEPT_RELEASES
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.files import check_output, sole_writer, write_atomically
from edgecdl_runtime.formats import bundle
from edgecdl_runtime.formats.bundle import Bundle, BundleManifest
from edgecdl_runtime.formats.card import ENGINE_SUFFIX, Precision, Target

PathLike = str | os.PathLike[str]

_CONFIG_FILE = "edgecdl.toml"
_STORE = "store"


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
        self._store = self.folder / _STORE
        self.versions = Versions(self._store)
        self.registry = Registry(self._store)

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
        config = Config(exchange=_absolute(exchange, Path.cwd())) if exchange else Config()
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
        config = self.config.override(learn={"method": method, "epochs": epochs})
        rounds.find_method(methods.LEARN, config.learn.method)
        request = rounds.Request("learn", _domain_name(domain), config, seed)
        target = choose_device(device)
        with sole_writer(self._store):
            state = self.versions.load(self.versions.current())
            head = state.model.head
            given = read_labelled(Path(data), head.classes, self._image_size, self._store)
            new_classes = given.classes[len(head.classes) :]
            head.add_classes(new_classes)
            state.model.to(target)
            pretrained = self.versions.pretrained()
            outcome = rounds.learn(state, request, given.data, given.groups, pretrained)
            return self._conclude(state, request, outcome, given.unreadable, new_classes)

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
        config = self.config.override(adapt={"method": method, "epochs": epochs})
        rounds.find_method(methods.ADAPT, config.adapt.method)
        request = rounds.Request("adapt", _domain_name(domain), config, seed)
        target = choose_device(device)
        paths = [Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data))
        with sole_writer(self._store):
            state = self.versions.load(self._existing(None))
            stream = read_unlabelled(paths, self.registry, self._image_size, self._store)
            state.model.to(target)
            outcome = rounds.adapt(state, request, stream.images, self.versions.pretrained())
            return self._conclude(state, request, outcome, stream.unreadable, [])

    def evaluate(
        self, data: PathLike, *, version: int | None = None, device: str | None = None
    ) -> Evaluation:
        """Score a version, by default the current one, on class folders or a CSV file."""
        model = self.versions.load(self._existing(version)).model.to(choose_device(device))
        classes = model.head.classes
        images, entries, unreadable = read_entries(
            Path(data), classes, self._image_size, self._store
        )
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
        number = self._existing(None)
        if check_with:
            extra = read_unlabelled(
                [Path(check_with)], self.registry, self._image_size, None
            ).images
        state = self.versions.load(number)
        if path.suffix == bundle.SUFFIX:
            with sole_writer(self._store):
                built = exports.build_version(state, number, precision, target, extra)
                release = self.registry.new_release(number, built.card.gmm.model)
                signed = Bundle(BundleManifest(release=release, card=built.card), built.graph)
                write_atomically(path, signed.to_bytes(self.registry.signing_key()))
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
        with sole_writer(self._store):
            self.versions.load(version)  # only a whole version may become current
            self.versions.make_current(version)
        return self.versions.record(version)

    def enroll(self, name: str, output: PathLike, *, domain: str | None = None) -> None:
        """Admit a device, and write the secret file that `device init` takes."""
        exchange = _absolute(self.config.exchange, self.folder)
        with sole_writer(self._store):
            self.registry.enroll(name, _domain_name(domain or name), exchange, Path(output))

    @property
    def _image_size(self) -> int:
        return self.versions.backbone.image_size

    def _existing(self, version: int | None) -> int:
        number = self.versions.current() if version is None else version
        if number is None:
            raise InputError(
                "this project has no model yet; run `edgecdl learn DATA --domain NAME` on "
                "labelled images first"
            )
        return number

    def _conclude(
        self,
        state: State,
        request: rounds.Request,
        outcome: rounds.Outcome,
        unreadable: int,
        new_classes: list[str],
    ) -> Version:
        record = Round(
            kind=request.kind,
            domain=request.domain,
            method=getattr(request.config, request.kind).method,
            images=outcome.trained,
            held_out=outcome.held_out,
            unreadable=unreadable,
            new_classes=new_classes,
            seed=request.seed,
            device=str(state.model.device),
            seconds=round(time.monotonic() - request.started, 1),
            finished=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            config=request.config.model_dump(exclude={"exchange"}),
        )
        if outcome.reasons:
            refusal = Refusal(
                parent=self.versions.current(),
                round=record,
                guard_accuracy=outcome.guard_accuracy,
                reasons=outcome.reasons,
            )
            self.versions.note_refusal(refusal)
            raise RefusedError(refusal)
        version = self.versions.commit(state, record, outcome.guard_accuracy)
        released = self.registry.released_versions(KEPT_RELEASES)
        self.versions.prune(request.config.memory.versions, {version.parent, *released})
        return version


def _domain_name(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise InputError(f"the domain name {name!r} is empty or has control characters; change it")
    return name.strip()


def _absolute(exchange: str, base: Path) -> str:
    return exchange if "://" in exchange else str((base / exchange).resolve())
