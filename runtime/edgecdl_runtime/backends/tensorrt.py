"""Run an engine with TensorRT 10 or 11, through Polygraphy."""

import ctypes
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from edgecdl_runtime.backends.engines import MAX_BATCH, Engines
from edgecdl_runtime.errors import BackendError, MissingExtraError, first_line
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.statistics.gmm import Floats

_TRIES = 3  # a build takes minutes, and `auto` would repeat it at every start
_JETPACK_RELEASE = Path("/etc/nv_tegra_release")


def describe_machine() -> str:
    """Return all that ties an engine to this machine: GPU, driver, TensorRT and JetPack."""
    gpu = describe_gpu()
    try:
        from polygraphy.logger import G_LOGGER
        from polygraphy.mod.trt_importer import lazy_import_trt
    except ModuleNotFoundError:
        raise MissingExtraError("polygraphy", "tensorrt") from None
    G_LOGGER.module_severity = G_LOGGER.CRITICAL  # the rest would go to stdout
    try:
        version = lazy_import_trt().__version__
    except Exception as error:
        raise BackendError(
            f"TensorRT cannot be imported ({first_line(error)}); on a Jetson, make the venv with "
            "--system-site-packages"
        ) from error
    jetpack = _JETPACK_RELEASE.read_text() if _JETPACK_RELEASE.exists() else ""
    return f"{gpu}, TensorRT {version} {jetpack}".strip()


def describe_gpu() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise BackendError("there is no NVIDIA driver") from None
    name, version = ctypes.create_string_buffer(256), ctypes.c_int()
    if status := (
        driver.cuInit(0)
        or driver.cuDeviceGetName(name, len(name), 0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    ):
        raise BackendError(f"there is no usable GPU (CUDA error {status})")
    return f"{name.value.decode()}, CUDA {version.value}"


class TensorRT:
    name = "tensorrt"

    def __init__(self, engine: bytes) -> None:
        describe_machine()  # names what is missing
        from polygraphy.backend.trt import TrtRunner, engine_from_bytes

        try:
            self._runner = TrtRunner(engine_from_bytes(engine))
            self._runner.activate()
        except Exception as error:
            raise BackendError(
                f"TensorRT cannot load the engine ({first_line(error)}); an engine runs only with "
                "the GPU and the TensorRT that built it"
            ) from error
        weakref.finalize(self, self._runner.deactivate)
        self._lock = threading.Lock()

    @classmethod
    def of_graph(cls, graph: bytes, card: Card, cache: Path, *, insist: bool) -> "TensorRT":
        """Take the graph's engine from `cache`; build it if it is not there or does not load."""
        engines = Engines(cache, describe_machine())
        if engine := engines.find(graph, card):
            with suppress(BackendError):
                return cls(engine)
        if not insist and len(causes := engines.failures(graph, card)) >= _TRIES:
            raise BackendError(f"{causes[-1]}, {_TRIES} times; --backend tensorrt tries again")
        return cls(engines.build(graph, card))

    def run(self, images: Pixels) -> tuple[Floats, Floats]:
        batches = np.split(np.ascontiguousarray(images), range(MAX_BATCH, len(images), MAX_BATCH))
        logits, embeddings = zip(*map(self._run_batch, batches), strict=True)
        return np.concatenate(logits), np.concatenate(embeddings)

    def _run_batch(self, images: Pixels) -> tuple[Floats, Floats]:
        with self._lock:  # the runner has one context, and reuses its buffers
            try:
                outputs = self._runner.infer({"image": images}, check_inputs=False)
            except Exception as error:
                raise BackendError(f"TensorRT failed ({first_line(error)})") from error
            return outputs["logits"].copy(), outputs["embedding"].copy()
