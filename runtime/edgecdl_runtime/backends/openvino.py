"""Run a graph with OpenVINO, on the CPU."""

import sys
from queue import Empty, SimpleQueue
from typing import Any

from edgecdl_runtime.errors import BackendError, MissingExtraError
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.statistics.gmm import Floats
from edgecdl_runtime.system.cores import usable_cores


def load_openvino() -> Any:
    """Importing it reports to Intel, unless it cannot import its telemetry."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ModuleNotFoundError:
        raise MissingExtraError("openvino", "openvino") from None
    return openvino


class OpenVino:
    name = "openvino"

    def __init__(self, graph: bytes, threads: int = 0) -> None:
        """`threads` share one run. If that leaves cores over, runs go on side by side."""
        core, cores = load_openvino().Core(), usable_cores()
        streams = max(1, cores // (threads or cores))
        settings = {
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * (threads or cores),
            "INFERENCE_PRECISION_HINT": "f32",  # precision comes from the graph
            "ENABLE_CPU_PINNING": False,
        }
        try:
            self._model = core.compile_model(core.read_model(graph), "CPU", settings)
        except Exception as error:  # its errors share no base class
            raise BackendError(f"OpenVINO cannot load it ({_cause(error)})") from error
        self._idle: SimpleQueue[Any] = SimpleQueue()  # a request serves one thread at a time

    def run(self, images: Pixels) -> tuple[Floats, Floats]:
        try:
            request = self._idle.get_nowait()
        except Empty:
            request = self._model.create_infer_request()
        try:
            outputs = request.infer([images])
        except Exception as error:
            raise BackendError(f"OpenVINO failed ({_cause(error)})") from error
        self._idle.put(request)
        return outputs["logits"], outputs["embedding"]


def _cause(error: Exception) -> str:
    """Its messages begin with the source files that they passed through."""
    lines = (line for line in str(error).splitlines() if line and " src/" not in line)
    return next(lines, type(error).__name__)
