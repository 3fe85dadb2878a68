"""Build what `edgecdl export` writes."""

import numpy as np
from torch import nn

from edgecdl_export.graph import to_onnx
from edgecdl_export.parity import Parity, check_parity
from edgecdl_runtime.backends.onnxruntime import OnnxRuntime
from edgecdl_runtime.formats.bundle import Bundle, BundleManifest, Probes
from edgecdl_runtime.formats.card import Card
from edgecdl_runtime.images import Pixels, prepare

_PROBE_GRIDS = (3, 12)  # cells along each side of a probe


def build_graph(model: nn.Module, card: Card, images: Pixels) -> tuple[bytes, Parity]:
    """Return the ONNX graph, provided that it agrees with `model` on the real `images`."""
    graph = to_onnx(model, card)
    return graph, check_parity(model, graph, images)


def build_bundle(graph: bytes, card: Card, release: int) -> Bundle:
    """Add probes to a checked graph. They are smooth random colours, so they show nobody's data."""
    random = np.random.default_rng(0)
    grids = [random.integers(256, size=(side, side, 3), dtype=np.uint8) for side in _PROBE_GRIDS]
    images = np.stack([prepare(grid, card.image_size) for grid in grids])
    logits, embeddings = OnnxRuntime(graph, "the exported graph").run(images)
    probes = Probes(images=images, logits=logits, embeddings=embeddings)
    return Bundle(BundleManifest(release=release, card=card, probes=probes), graph)
