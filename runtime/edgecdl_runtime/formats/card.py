"""The model card: all that a runtime needs to know beside the graph."""

from edgecdl_runtime.gmm import Gmm
from edgecdl_runtime.records import Stored

METADATA_KEY = "edgecdl"  # where an ONNX file keeps its card


class Card(Stored):
    version: int
    classes: list[str]
    image_size: int
    gmm: Gmm
    unknown_above: float  # the novelty past which an image is called unknown
