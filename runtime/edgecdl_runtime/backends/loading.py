"""Read a model file of any kind, and open it on a backend."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

from edgecdl_runtime.backends.choice import Backend, Choice, Singly, choose
from edgecdl_runtime.backends.engines import Engines
from edgecdl_runtime.backends.onnxruntime import OnnxRuntime, check_half_on_cpu, may_overflow
from edgecdl_runtime.backends.openvino import OpenVino
from edgecdl_runtime.backends.tensorrt import TensorRT, describe_machine
from edgecdl_runtime.errors import BackendError, FormatError, InputError
from edgecdl_runtime.formats import archive
from edgecdl_runtime.formats.bundle import Bundle
from edgecdl_runtime.formats.card import ENGINE_SUFFIX, METADATA_KEY, Card, card_beside
from edgecdl_runtime.system.files import read_file

_log = logging.getLogger(__name__)

BackendName = Literal["auto", "tensorrt", "cuda", "openvino", "cpu"]
_Openers = dict[str, Callable[[], Backend]]


@dataclass(frozen=True)
class Options:
    backend: BackendName
    threads: int
    cache: Path | None


def user_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(home, "edgecdl", "engines")


def load(model: Path | Bundle, options: Options) -> tuple[Card, Choice]:
    """Return the model's card, and the backend that is to run it."""
    if options.backend not in get_args(BackendName):
        raise InputError(
            f"there is no backend {options.backend!r}; choose from "
            f"{', '.join(get_args(BackendName))}"
        )
    card, openers = _read(model, options) if isinstance(model, Path) else _of_bundle(model, options)
    if options.backend != "auto":
        openers = {options.backend: openers[options.backend]}
    elif not find_spec("openvino"):  # nobody misses it, so it is no reason to give
        del openers["openvino"]
    choice = choose(openers, card)
    _log.info("backend %s: %s", choice.backend.name, choice.reason)
    return card, choice


def _read(path: Path, options: Options) -> tuple[Card, _Openers]:
    data = read_file(path, f"an .edgecdl, .onnx or {ENGINE_SUFFIX} file")
    if path.suffix == ENGINE_SUFFIX:
        beside = card_beside(path)
        card = Card.from_json(read_file(beside, "the card exported with the engine"), beside)
        refuse = _refusing("an engine runs on TensorRT alone")
        others = dict.fromkeys(("cuda", "openvino", "cpu"), refuse)
        return card, {"tensorrt": lambda: TensorRT(data), **others}
    if data.startswith(archive.MAGIC):
        return _of_bundle(Bundle.from_bytes(data, str(path)), options)
    try:
        cpu = OnnxRuntime(data, "cpu", options.threads)  # it also reads the metadata
    except BackendError as error:
        raise FormatError(
            f"{path} is not a model that runs here: {error}; make one with `edgecdl export`"
        ) from error
    if METADATA_KEY not in cpu.metadata:
        raise FormatError(f"{path} is not an edgecdl model; make one with `edgecdl export`")
    card = Card.from_json(cpu.metadata[METADATA_KEY], path)
    return card, _openers(data, card, options, cpu)


def _of_bundle(bundle: Bundle, options: Options) -> tuple[Card, _Openers]:
    return bundle.manifest.card, _openers(bundle.graph, bundle.manifest.card, options)


def _openers(graph: bytes, card: Card, options: Options, cpu: Backend | None = None) -> _Openers:
    def on_cpu() -> Backend:
        opened = cpu or OnnxRuntime(graph, "cpu", options.threads)
        if (card.precision, card.target) == ("fp16", "tensorrt"):
            check_half_on_cpu()
        return opened

    def on_tensorrt() -> Backend:
        engines = Engines(options.cache or user_cache(), describe_machine())
        return engines.open(graph, card, TensorRT, insist=options.backend == "tensorrt")

    openers: _Openers = {
        "tensorrt": on_tensorrt,
        "cuda": lambda: OnnxRuntime(graph, "cuda"),
        "openvino": lambda: OpenVino(graph, options.threads),
        "cpu": on_cpu,
    }
    if card.precision == "int8":  # CUDA would leave its integer operators to the CPU
        openers["cuda"] = _refusing("it has no INT8")
        if card.target == "cpu":
            openers["tensorrt"] = _refusing("its INT8 must be exported with --target tensorrt")
        if may_overflow(graph):
            openers["openvino"] = _refusing("this INT8 would overflow; export it with --target cpu")
        if b"DynamicQuantizeLinear" in graph:
            if options.backend == "auto":  # trying it would take seconds
                openers["openvino"] = _refusing("it is slow on a transformer's INT8")
            return {name: partial(_singly, opener) for name, opener in openers.items()}
    return openers


def _singly(opener: Callable[[], Backend]) -> Backend:
    return Singly(opener())


def _refusing(reason: str) -> Callable[[], Backend]:
    def refuse() -> Backend:
        raise BackendError(reason)

    return refuse
