"""Run a graph with ONNX Runtime on the CPU."""

from edgecdl_runtime.errors import FormatError, MissingExtraError
from edgecdl_runtime.gmm import Floats
from edgecdl_runtime.images import Pixels


class OnnxRuntime:
    name = "onnxruntime-cpu"

    def __init__(self, graph: bytes, origin: str) -> None:
        try:
            import onnxruntime
        except ModuleNotFoundError:
            raise MissingExtraError("onnxruntime", "cpu") from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures reach us as exceptions
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise FormatError(
                f"{origin} is not a model that can be loaded; make an .onnx or .edgecdl file "
                "with `edgecdl export`"
            ) from error

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._session.get_modelmeta().custom_metadata_map)

    def run(self, images: Pixels) -> tuple[Floats, Floats]:
        """Return the logits (N, C) and embeddings (N, D) of prepared images (N, S, S, 3)."""
        logits, embeddings = self._session.run(["logits", "embedding"], {"image": images})
        return logits, embeddings
