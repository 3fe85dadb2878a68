"""Choose the images that an export is calibrated on and checked with, and build it."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from edgecdl.config import Memory
from edgecdl.data.sets import Images, Labelled, rank_within_class
from edgecdl.rounds.sets import Replay, Sets
from edgecdl.store.inputs import read_unlabelled
from edgecdl.store.layout import Store
from edgecdl.store.training import open_version
from edgecdl_export import Built, Check, Evidence, Parity, Source, build
from edgecdl_runtime.backends.choice import probed
from edgecdl_runtime.backends.engines import Engines
from edgecdl_runtime.backends.loading import user_cache
from edgecdl_runtime.backends.tensorrt import TensorRT, describe_machine
from edgecdl_runtime.errors import BackendError, InputError
from edgecdl_runtime.formats import bundle
from edgecdl_runtime.formats.card import ENGINE_SUFFIX, Precision, Target, card_beside
from edgecdl_runtime.system.files import check_output, write_atomically

_SUFFIXES = (bundle.SUFFIX, ".onnx", ENGINE_SUFFIX)
_CALIBRATION_IMAGES = 96  # or one of each domain, if there are more
_CHECK_IMAGES = 256  # of each domain


@dataclass(frozen=True)
class Export:
    path: Path
    version: int
    release: int | None  # of a bundle
    precision: Precision
    target: Target
    int8_layers: tuple[int, int] | None  # how many, of all
    parity: Parity


def target_for(precision: Precision, asked: Target | None) -> Target:
    return asked or ("tensorrt" if precision == "fp16" else "cpu")


def choose_target(path: Path, precision: Precision, target: Target | None) -> Target:
    """Return the target, having refused what cannot be exported before any work is done."""
    if path.suffix not in _SUFFIXES:
        raise InputError(f"{path} names no known format; end it in one of {', '.join(_SUFFIXES)}")
    target = target_for(precision, target or ("tensorrt" if path.suffix == ENGINE_SUFFIX else None))
    for value, known in ((precision, get_args(Precision)), (target, get_args(Target))):
        if value not in known:
            raise InputError(f"cannot export for {value!r}; choose from {', '.join(known)}")
    if path.suffix == ENGINE_SUFFIX:
        if target != "tensorrt":
            raise InputError("an engine is for TensorRT; leave --target out, or export .onnx")
        try:
            describe_machine()
        except BackendError as error:
            raise BackendError(
                f"an engine is built for this machine's GPU, but {error}; export a bundle with "
                "--target tensorrt, and the device builds its own"
            ) from None
    return target


def export(
    store: Store, path: Path, precision: Precision, asked: Target | None, check_with: Path | None
) -> Export:
    target, release, extra = choose_target(path, precision, asked), None, None
    check_output(path)
    version = store.existing()
    if check_with:
        given = read_unlabelled(store, [check_with], keep=False)
        extra = Images.at(given.pictures, given.keys)
    with store.managing() if path.suffix == bundle.SUFFIX else nullcontext():
        built = build_version(store, version, precision, target, extra)
        if path.suffix == bundle.SUFFIX:
            release, signed = store.releases.sign(built, store.devices)
            write_atomically(path, signed)
        else:
            write_unsigned(path, built)
    return Export(path, version, release, precision, target, built.int8_layers, built.parity)


def build_version(
    store: Store, version: int, precision: Precision, target: Target, extra: Images | None
) -> Built:
    state, sets = open_version(store, version)
    model, (gmm, covariance) = state.model, state.known()
    classes, size = model.head.classes, model.spec.image_size
    source = Source(model, version, classes, size, gmm, covariance, state.unknown_above)
    evidence = gather_evidence(sets, list(state.domains), store.config.memory, precision, extra)
    return build(source, evidence, precision, target)


def gather_evidence(
    sets: Sets, domains: list[str], config: Memory, precision: Precision, extra: Images | None
) -> Evidence:
    """Calibrate on replay images, and check on held-out ones. FP32 needs no calibration."""
    replay = sets.replay(config)
    calibration = _calibration(replay)
    if precision == "fp32":
        calibration = calibration[:0]

    def checks(sets: dict[str, Labelled]) -> dict[str, Check]:
        unused = {name: part[~part.images.among(calibration)] for name, part in sets.items()}
        cut = {name: part[:_CHECK_IMAGES] for name, part in unused.items() if len(part)}
        return {
            name: Check(part.images.pixels().numpy(), part.labels.numpy().astype(np.int64))
            for name, part in cut.items()
        }

    guards, held = sets.guards(), {}
    for name, images in sets.held_out(dict.fromkeys([*domains, *guards])).items():
        guard = guards.get(name, _unlabelled(images[:0]))
        held[name] = Labelled.join([guard, _unlabelled(images[~images.among(guard.images)])])
        if precision == "fp32" and not len(images):
            held[name] = _unlabelled(replay.data.images[replay.of(name)])
    given = {} if extra is None else {"(check-with)": _unlabelled(extra)}
    evidence = Evidence(calibration.pixels().numpy(), checks(held), checks(given))
    if not evidence.domains and not evidence.others:
        raise InputError(
            "the project holds no images out, so there is nothing to check the export on; "
            "`learn` from more, or name some real images with `export --check-with`"
        )
    return evidence


def write_unsigned(path: Path, built: Built) -> None:
    """Write the graph, or an engine for this machine's GPU and its card if it passes the probes."""
    if path.suffix != ENGINE_SUFFIX:
        write_atomically(path, built.graph)
        return
    engines = Engines(user_cache(), describe_machine())
    engine, _ = engines.build(
        built.graph, built.card, lambda new: probed(TensorRT(new), built.card)
    )
    write_atomically(card_beside(path), built.card.to_json())
    write_atomically(path, engine)


def _calibration(replay: Replay) -> Images:
    """Return replay images, with the domains taking turns, and the classes within each."""
    turns, domains = torch.empty_like(replay.data.labels), set(replay.domains)
    for members in map(replay.of, domains):
        turns[members] = _turns(replay.data.labels[members])
    return replay.data.images[turns.argsort(stable=True)[: max(_CALIBRATION_IMAGES, len(domains))]]


def _turns(labels: Tensor) -> Tensor:
    return rank_within_class(labels, torch.zeros(len(labels))).argsort(stable=True).argsort()


def _unlabelled(images: Images) -> Labelled:
    return Labelled(images, torch.full((len(images),), -1))
