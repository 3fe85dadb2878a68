"""Run a graph with ONNX Runtime, on the CPU or with CUDA."""

import io
import platform
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal

from edgecdl_runtime.errors import BackendError, MissingExtraError, first_line
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.statistics.gmm import Floats
from edgecdl_runtime.system.cores import usable_cores

SEVEN_BITS = "INT8 weights have 7 bits"  # as a model's doc string, which comes before its graph
_HEADER = 256  # bytes
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def open_session(graph: bytes, name: Literal["cpu", "cuda"] = "cpu", threads: int = 0) -> Any:
    """Return a session on that very provider. With `threads` 0 it uses every usable core."""
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise MissingExtraError("onnxruntime", "cpu" if name == "cpu" else "gpu") from None
    provider = _PROVIDERS[name]
    if provider not in onnxruntime.get_available_providers():
        raise BackendError("onnxruntime-gpu is not installed (the `gpu` extra, in place of `cpu`)")
    if name == "cuda":
        with redirect_stdout(io.StringIO()):  # it prints the libraries that it does not find
            onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures reach us as exceptions
    options.intra_op_num_threads = threads or usable_cores()  # left to itself, it ignores affinity
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle between frames
    if may_overflow(graph):
        options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        session = onnxruntime.InferenceSession(graph, options, [provider], enable_fallback=False)
    except Exception as error:  # its errors share no base class
        raise BackendError(f"ONNX Runtime cannot load it ({first_line(error)})") from error
    session.disable_fallback()
    if provider not in session.get_providers():  # it takes the CPU without a word
        raise BackendError("ONNX Runtime cannot start CUDA (check the GPU's driver and cuDNN)")
    return session


def check_half_on_cpu() -> None:
    """Call this before the CPU computes in FP16, where an old Max, and so Relu, overruns."""
    import onnxruntime

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 20):
        raise BackendError(
            "ONNX Runtime before 1.20 corrupts its memory on FP16 that is meant for a GPU; "
            "upgrade it, or export with --target cpu"
        )


def may_overflow(graph: bytes) -> bool:
    """Whether this CPU's quickest INT8 could overflow on a graph.

    Without VNNI, x86 adds pairs of products in 16 bits, which holds them only for 7-bit weights.
    """
    if platform.machine() != "x86_64" or SEVEN_BITS.encode() in graph[:_HEADER]:
        return False
    return b"_vnni" not in Path("/proc/cpuinfo").read_bytes()


class OnnxRuntime:
    def __init__(
        self, graph: bytes, name: Literal["cpu", "cuda"] = "cpu", threads: int = 0
    ) -> None:
        self.name: str = name
        self._session = open_session(graph, name, threads)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._session.get_modelmeta().custom_metadata_map)

    def run(self, images: Pixels) -> tuple[Floats, Floats]:
        try:
            logits, embeddings = self._session.run(["logits", "embedding"], {"image": images})
        except Exception as error:
            raise BackendError(f"ONNX Runtime failed ({first_line(error)})") from error
        return logits, embeddings
