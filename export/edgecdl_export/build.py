"""Build what `edgecdl export` writes: a graph that passed its check, and the card that fits it."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from onnx import ModelProto
from torch import nn

from edgecdl_export import half, int8
from edgecdl_export.graph import serialise, to_onnx
from edgecdl_export.operators import check_for_tensorrt
from edgecdl_export.parity import Check, Outputs, Parity, compare, fault
from edgecdl_export.streamline import streamline
from edgecdl_runtime.backends.choice import in_batches
from edgecdl_runtime.backends.onnxruntime import OnnxRuntime, check_half_on_cpu
from edgecdl_runtime.errors import InputError, NumericalError
from edgecdl_runtime.formats.card import Card, Precision, Probes, Target, enlarge
from edgecdl_runtime.frames.images import Pixels, prepare
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Floats, Gmm
from edgecdl_runtime.system.files import sha256

_log = logging.getLogger(__name__)

_PROBE_GRIDS = (3, 12)  # random colours along each side of a probe
_PROBE_CELLS = 32
_PROBE_TOLERANCE = {"fp32": 0.01, "fp16": 0.05, "int8": 0.05}  # at the least

_Run = Callable[[Pixels], tuple[Floats, Floats]]


@dataclass(frozen=True)
class Source:
    """A version. Its model maps uint8 (N, S, S, 3) to logits and unit embeddings."""

    model: nn.Module
    version: int
    classes: list[str]
    image_size: int
    gmm: Gmm
    covariance: ResidualCovariance
    unknown_above: float


@dataclass(frozen=True)
class Evidence:
    calibration: Pixels  # of every domain, taking turns
    domains: dict[str, Check]  # their held-out images
    others: dict[str, Check]  # images that the user adds to the check


@dataclass(frozen=True)
class Built:
    graph: bytes
    card: Card
    parity: Parity
    int8_layers: tuple[int, int] | None  # how many, of all


def build(source: Source, evidence: Evidence, precision: Precision, target: Target) -> Built:
    """Return the first graph that agrees with the torch model on real images."""
    if precision != "fp32" and not len(evidence.calibration):
        raise InputError(
            f"{precision} is calibrated on the replay set, which is empty; export fp32, or raise "
            "memory.replay_per_class and run a round"
        )
    checks, reference = evidence.domains | evidence.others, _torch(source.model)
    expected = {name: _outputs(reference, check.images) for name, check in checks.items()}
    exact = to_onnx(streamline(source.model, source.image_size), source.image_size)
    for model, int8_layers in _attempts(exact, evidence.calibration, precision, target):
        if target == "tensorrt":
            check_for_tensorrt(model)
        graph = serialise(model)
        run = OnnxRuntime(graph).run
        found = {name: _outputs(run, check.images) for name, check in checks.items()}
        parity = compare(checks, expected, found)
        if not (problem := fault(parity, precision)):
            break
        if int8_layers:
            _log.info("with %d of %d layers in INT8, %s", *int8_layers, problem)
    else:
        remedy = "other versions of torch and onnxruntime" if precision == "fp32" else "fp32"
        raise NumericalError(f"the export was not written: {problem}; try {remedy}")
    gmm, unknown_above = source.gmm, source.unknown_above
    if precision != "fp32":
        pairs = [(_outputs(reference, evidence.calibration), _outputs(run, evidence.calibration))]
        pairs += [(expected[name], found[name]) for name in evidence.domains]
        gmm, unknown_above = _moved(source, sha256(graph), pairs)
    card = Card(
        version=source.version,
        classes=source.classes,
        image_size=source.image_size,
        precision=precision,
        target=target,
        gmm=gmm,
        covariance=source.covariance,
        unknown_above=unknown_above,
        probes=_probes(reference, run, source.image_size, precision),
    )
    return Built(serialise(model, card), card, parity, int8_layers)


def _attempts(
    exact: ModelProto, calibration: Pixels, precision: Precision, target: Target
) -> Iterator[tuple[ModelProto, tuple[int, int] | None]]:
    if precision == "int8":
        yield from int8.attempts(exact, target, calibration)
    elif precision == "fp32":
        yield exact, None
    elif target == "cpu":
        yield half.store_in_half(exact), None
    else:
        check_half_on_cpu()  # where it is compared with the torch model
        yield half.compute_in_half(exact, calibration), None


def _torch(model: nn.Module) -> _Run:
    @torch.no_grad()
    def run(images: Pixels) -> tuple[Floats, Floats]:
        logits, embeddings = model(torch.from_numpy(images))
        return logits.numpy(), embeddings.numpy()

    return run


def _outputs(run: _Run, images: Pixels) -> Outputs:
    """Run one image at a time, as a device does."""
    return Outputs(*in_batches(run, images, 1))


def _moved(source: Source, model: str, pairs: list[tuple[Outputs, Outputs]]) -> tuple[Gmm, float]:
    """Carry the GMM and the `unknown` threshold into the graph's own embedding space.

    Most images that they were fitted to are gone. So the means and variances take on those of
    the rounding error, and the threshold moves as far as it does on the images that remain.
    """
    before, after = ([side.embeddings for side in sides] for sides in zip(*pairs, strict=True))
    errors, old = after[0] - before[0], source.gmm
    fitted = old.counts[:, None] > 0
    gmm = Gmm(
        model=model,
        counts=old.counts,
        means=old.means + fitted * errors.mean(0),
        variances=old.variances + fitted * errors.var(0),
    )
    return gmm, source.unknown_above + gmm.unknown_threshold(after) - old.unknown_threshold(before)


def _probes(reference: _Run, run: _Run, size: int, precision: Precision) -> Probes:
    """Probes are smooth random colours, so they show nobody's data.

    Another backend rounds otherwise, so it may lie as far from the exact result as this one does.
    """
    random = np.random.default_rng(0)
    grids = [random.integers(256, size=(side, side, 3), dtype=np.uint8) for side in _PROBE_GRIDS]
    cells = np.stack([prepare(grid, _PROBE_CELLS) for grid in grids])
    images = enlarge(cells, size)
    exact, found = _outputs(reference, images), _outputs(run, images)
    error = float(np.linalg.norm(found.embeddings - exact.embeddings, axis=1).max())
    tolerance = max(_PROBE_TOLERANCE[precision], 2 * error)
    if len(run(images)[0]) != len(images):
        raise NumericalError("the export was not written: its batch size is fixed")
    return Probes(
        cells=cells, logits=found.logits, embeddings=found.embeddings, tolerance=tolerance
    )
