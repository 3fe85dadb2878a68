"""Classify pictures with an exported model."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edgecdl_runtime.backends.onnxruntime import OnnxRuntime
from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.files import read_file
from edgecdl_runtime.formats import archive
from edgecdl_runtime.formats.bundle import Bundle, Probes
from edgecdl_runtime.formats.card import METADATA_KEY, Card
from edgecdl_runtime.gmm import Floats
from edgecdl_runtime.images import Color, Picture, Pixels, prepare

_PROBE_EMBEDDING_TOLERANCE = 0.01  # distance between unit vectors
_PROBE_LOGIT_TOLERANCE = 0.2


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float  # the label's softmax probability
    unknown: bool  # the picture is like nothing that the model knows
    embedding: Floats = field(repr=False, compare=False)


class Classifier:
    """An `.onnx` file or a bundle, ready to predict. Threads may share one.

    A bundle is checked for damage and against its probes. Only a `Device` knows whose
    signature to expect.
    """

    def __init__(self, model_path: str | os.PathLike[str] | Bundle) -> None:
        origin = "the bundle" if isinstance(model_path, Bundle) else str(model_path)
        model = model_path if isinstance(model_path, Bundle) else _read_model(Path(model_path))
        if isinstance(model, Bundle):
            self.backend = OnnxRuntime(model.graph, origin)
            self.card = model.manifest.card
            self._check(model.manifest.probes, origin)
            return
        self.backend = OnnxRuntime(model, origin)
        if METADATA_KEY not in self.backend.metadata:
            raise FormatError(f"{origin} is not an edgecdl model; make one with `edgecdl export`")
        self.card = Card.from_json(self.backend.metadata[METADATA_KEY], origin)

    def predict(self, image: Picture, color: Color = "rgb") -> Prediction:
        """Classify a path, encoded bytes, a PIL image or a uint8 array in the order `color`."""
        return self.predict_prepared(prepare(image, self.card.image_size, color)[None])[0]

    def predict_prepared(self, images: Pixels) -> list[Prediction]:
        """Classify a batch (N, S, S, 3) that `images.prepare` made."""
        logits, embeddings = self.backend.run(images)
        confidences = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        unknown = self.card.gmm.novelty(embeddings) > self.card.unknown_above
        return [
            Prediction(self.card.classes[best], float(confidence), bool(flag), embedding)
            for best, confidence, flag, embedding in zip(
                logits.argmax(1), confidences, unknown, embeddings, strict=True
            )
        ]

    def _check(self, probes: Probes, origin: str) -> None:
        logits, embeddings = self.backend.run(probes.images)
        distance = np.linalg.norm(embeddings - probes.embeddings, axis=1).max()
        gap = np.abs(logits - probes.logits).max()
        if not (distance <= _PROBE_EMBEDDING_TOLERANCE and gap <= _PROBE_LOGIT_TOLERANCE):
            raise FormatError(
                f"{origin} fails its probes on {self.backend.name} (embeddings off by "
                f"{distance:.3f}, logits by {gap:.3f}); try another version of ONNX Runtime"
            )


def _read_model(path: Path) -> Bundle | bytes:
    data = read_file(path, "an .onnx or .edgecdl file")
    return Bundle.from_bytes(data, str(path)) if data.startswith(archive.MAGIC) else data
