"""Compare an exported graph with the torch model that it came from."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from edgecdl_runtime.backends.onnxruntime import OnnxRuntime
from edgecdl_runtime.errors import NumericalError
from edgecdl_runtime.images import Pixels

EMBEDDING_TOLERANCE = 1e-3  # distance between unit vectors
LOGIT_TOLERANCE = 2e-2
_BATCH = 32


@dataclass(frozen=True)
class Parity:
    images: int
    agreement: float  # share of images given the same class
    embedding_error: float  # the largest
    logit_error: float  # the largest


def check_parity(model: nn.Module, graph: bytes, images: Pixels) -> Parity:
    """Run both on prepared images, and refuse the graph if any output differs.

    The first batch has one image and the others more, which exposes a fixed batch size.
    """
    backend = OnnxRuntime(graph, "the exported graph")
    agree, distances, gaps = [], [], []
    for batch in np.split(images, range(1, len(images), _BATCH)):
        with torch.no_grad():
            logits, embeddings = (output.numpy() for output in model(torch.from_numpy(batch)))
        their_logits, their_embeddings = backend.run(batch)
        agree += list(logits.argmax(1) == their_logits.argmax(1))
        distances += list(np.linalg.norm(embeddings - their_embeddings, axis=1))
        gaps += list(np.abs(logits - their_logits).max(1))
    parity = Parity(
        len(images), float(np.mean(agree)), float(np.max(distances)), float(np.max(gaps))
    )
    if not (
        parity.embedding_error <= EMBEDDING_TOLERANCE and parity.logit_error <= LOGIT_TOLERANCE
    ):
        raise NumericalError(
            "the export was not written: it disagrees with the torch model (embeddings by "
            f"{parity.embedding_error:.2g}, logits by {parity.logit_error:.2g}); try other "
            "versions of torch and onnxruntime"
        )
    return parity
