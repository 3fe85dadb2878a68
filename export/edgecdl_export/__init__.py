"""Turn a torch model into a checked ONNX graph or bundle."""

from edgecdl_export.build import build_bundle, build_graph
from edgecdl_export.parity import Parity

__all__ = ["Parity", "build_bundle", "build_graph"]
