"""Choose the images that an export is calibrated on and checked with, and build it."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from edgecdl.data.sets import Images, Labelled, rank_within_class
from edgecdl.rounds.state import State
from edgecdl_export import Built, Check, Evidence, Parity, Source, build
from edgecdl_runtime.backends.choice import choose
from edgecdl_runtime.backends.engines import Engines
from edgecdl_runtime.backends.loading import user_cache
from edgecdl_runtime.backends.tensorrt import TensorRT, describe_machine
from edgecdl_runtime.errors import BackendError, InputError
from edgecdl_runtime.formats import bundle
from edgecdl_runtime.formats.card import ENGINE_SUFFIX, Precision, Target, card_beside
from edgecdl_runtime.system.files import write_atomically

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


def build_version(
    state: State, version: int, precision: Precision, target: Target, extra: Images | None
) -> Built:
    model, (gmm, covariance) = state.model, state.known()
    classes, size = model.head.classes, model.spec.image_size
    source = Source(model, version, classes, size, gmm, covariance, state.unknown_above)
    return build(source, gather_evidence(state, precision, extra), precision, target)


def gather_evidence(state: State, precision: Precision, extra: Images | None) -> Evidence:
    """Calibrate on replay images, and check on held-out ones. FP32 needs no calibration."""
    calibration = _calibration(state)
    if precision == "fp32":
        calibration = calibration[:0]

    def checks(sets: dict[str, Labelled]) -> dict[str, Check]:
        unused = {name: part[~part.images.among(calibration)] for name, part in sets.items()}
        cut = {name: part[:_CHECK_IMAGES] for name, part in unused.items() if len(part)}
        return {
            name: Check(part.images.pixels().numpy(), part.labels.numpy().astype(np.int64))
            for name, part in cut.items()
        }

    held = {}
    for name, domain in state.domains.items():
        parts = [domain.guard, _unlabelled(domain.held_back)]
        if precision == "fp32" and not any(map(len, parts)):
            parts.append(_unlabelled(domain.replay.images))
        held[name] = Labelled.join(parts)
    given = {} if extra is None else {"(check-with)": _unlabelled(extra)}
    evidence = Evidence(calibration.pixels().numpy(), checks(held), checks(given))
    if not evidence.domains and not evidence.others:
        raise InputError(
            "the project holds no images out, so there is nothing to check the export on; "
            "name some real images with --check-with"
        )
    return evidence


def write_unsigned(path: Path, built: Built) -> None:
    """Write the graph, or an engine for this machine's GPU and its card if it passes the probes."""
    if path.suffix != ENGINE_SUFFIX:
        write_atomically(path, built.graph)
        return
    engine = Engines(user_cache(), describe_machine()).build(built.graph, built.card)
    choose({"tensorrt": lambda: TensorRT(engine)}, built.card)
    write_atomically(card_beside(path), built.card.to_json())
    write_atomically(path, engine)


def _calibration(state: State) -> Images:
    """Return replay images, with the domains taking turns, and the classes within each."""
    replays = [domain.replay for domain in state.domains.values()]
    turns = torch.cat([_turns(replay.labels) for replay in replays])
    count = max(_CALIBRATION_IMAGES, len(replays))
    return state.replay().images[turns.argsort(stable=True)[:count]]


def _turns(labels: Tensor) -> Tensor:
    return rank_within_class(labels, torch.zeros(len(labels))).argsort(stable=True).argsort()


def _unlabelled(images: Images) -> Labelled:
    return Labelled(images, torch.full((len(images),), -1))
