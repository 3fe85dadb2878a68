"""The model card: all that a runtime needs to know beside the graph."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field

from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.system.records import Array, Record, Stored

METADATA_KEY = "edgecdl"  # where an ONNX file keeps its card
ENGINE_SUFFIX = ".engine"

Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["cpu", "tensorrt"]


class Probes(Record):
    """Synthetic inputs, and what the graph gave for them on the host."""

    cells: Array  # (P, K, K, 3) uint8
    logits: Array  # (P, C)
    embeddings: Array  # (P, D)
    tolerance: float  # how far another backend's embeddings may lie from these

    def images(self, size: int) -> Pixels:
        return enlarge(self.cells, size)


class Card(Stored):
    version: int
    classes: list[str]
    image_size: int
    precision: Precision
    target: Target
    gmm: Gmm
    covariance: ResidualCovariance = Field(alias="scatter")
    unknown_above: float  # the novelty past which an image is called unknown
    probes: Probes


def enlarge(cells: Pixels, size: int) -> Pixels:
    """Repeat cells (P, K, K, 3) to fill images (P, size, size, 3), alike on every machine."""
    index = np.arange(size) * cells.shape[1] // size
    images: Pixels = cells.take(index, 1).take(index, 2)
    return images


def card_beside(engine: Path) -> Path:
    """An engine has no room for metadata, so its card is a file of its own."""
    return engine.with_name(f"{engine.name}.json")
