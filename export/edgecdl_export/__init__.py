"""Turn a torch model into a checked ONNX graph, in the precision asked for."""

from edgecdl_export.build import Built, Evidence, Source, build
from edgecdl_export.parity import Check, Parity

__all__ = ["Built", "Check", "Evidence", "Parity", "Source", "build"]
