"""Classify pictures with an exported model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from heapq import nlargest
from operator import itemgetter
from pathlib import Path

import numpy as np

from edgecdl_runtime.backends.loading import BackendName, Options, load
from edgecdl_runtime.errors import ImageError, InputError
from edgecdl_runtime.formats.bundle import Bundle
from edgecdl_runtime.frames.images import Color, Picture, Pixels, prepare
from edgecdl_runtime.frames.regions import Box, cut
from edgecdl_runtime.statistics.gmm import Floats
from edgecdl_runtime.system.cores import usable_cores
from edgecdl_runtime.system.files import PathLike

_MOST_WORKERS = 8
_BATCH = 8  # a larger one is no faster on a CPU, and takes more memory


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float  # the label's softmax probability
    unknown: bool  # the picture is like nothing that the model knows
    embedding: Floats = field(repr=False, compare=False)
    probabilities: dict[str, float] = field(repr=False, compare=False)  # of each class

    def as_dict(self) -> dict[str, object]:
        return {"label": self.label, "confidence": self.confidence, "unknown": self.unknown}

    def top(self, count: int) -> dict[str, float]:
        """Return the likeliest classes' probabilities, the highest first."""
        return dict(nlargest(count, self.probabilities.items(), key=itemgetter(1)))


class Classifier:
    """A bundle, an `.onnx` file or an `.engine`, ready to predict. Threads may share one.

    It is checked against its probes, and a bundle for damage too. Only a `Device` knows whose
    signature to expect.
    """

    def __init__(
        self,
        model_path: PathLike | Bundle,
        backend: BackendName = "auto",
        *,
        threads: int = 0,
        cache: PathLike | None = None,
    ) -> None:
        """`threads` share one image's inference on the CPU; `cache` holds TensorRT's engines."""
        model = model_path if isinstance(model_path, Bundle) else Path(model_path)
        self.card, choice = load(model, Options(backend, threads, Path(cache) if cache else None))
        self.backend, self.backend_reason = choice.backend, choice.reason

    @classmethod
    def for_many(cls, model_path: PathLike, backend: BackendName = "auto") -> "Classifier":
        """Return one for `predict_all`: a core does more with its own image than with a share."""
        return cls(model_path, backend, threads=usable_cores() // _workers())

    def predict(self, image: Picture, color: Color = "rgb") -> Prediction:
        """Classify a path, encoded bytes, a PIL image or a uint8 array in the order `color`."""
        return self.classify([prepare(image, self.card.image_size, color)])[0]

    def predict_regions(
        self, frame: Picture, boxes: Iterable[Box], color: Color = "rgb"
    ) -> list[Prediction]:
        """Classify each box of a frame: (left, top, right, bottom), in pixels."""
        size = self.card.image_size
        return self.classify([prepare(part, size) for _, part in cut(frame, boxes, color)])

    def classify(self, images: Sequence[Pixels]) -> list[Prediction]:
        """Take images that are prepared. Any error is the model's, and not an image's."""
        found: list[Prediction] = []
        for start in range(0, len(images), _BATCH):
            logits, embeddings = self.backend.run(np.stack(images[start : start + _BATCH]))
            found += map(self.interpret, logits[:, None], embeddings[:, None])
        return found

    def predict_all(
        self, images: Iterable[Picture | ImageError]
    ) -> Iterator[Prediction | ImageError]:
        """Yield each image's prediction, or why it cannot be read, in order.

        Several are in hand at once, so decoding overlaps inference.
        """
        if isinstance(images, str | bytes) or getattr(images, "shape", ())[2:] == (3,):
            raise InputError("got one image, not several; use `predict`, or put it in a list")
        waiting: deque[Future[Prediction | ImageError]] = deque()
        with ThreadPoolExecutor(workers := _workers()) as pool:
            for image in images:
                waiting.append(pool.submit(attempt, self.predict, image))
                if len(waiting) > 2 * workers:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def interpret(self, logits: Floats, embeddings: Floats) -> Prediction:
        """Turn the backend's outputs for one image, (1, C) and (1, D), into its prediction."""
        if not np.isfinite(logits.sum() + embeddings.sum()):
            raise ImageError("the model's output overflows on this image; export it in fp32")
        powers = np.exp(logits[0].astype(float) - logits.max())
        probabilities = dict(zip(self.card.classes, (powers / powers.sum()).tolist(), strict=True))
        unknown = self.card.gmm.novelty(embeddings)[0] > self.card.unknown_above
        label = self.card.classes[logits.argmax()]
        return Prediction(label, probabilities[label], bool(unknown), embeddings[0], probabilities)


def _workers() -> int:
    return min(usable_cores(), _MOST_WORKERS)


def attempt(
    predict: Callable[[Picture], Prediction], image: Picture | ImageError
) -> Prediction | ImageError:
    try:
        return image if isinstance(image, ImageError) else predict(image)
    except ImageError as error:
        return error
