"""The Open Inference Protocol's messages, with binary inputs as Triton's clients send them."""

import base64
import math
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.frames.images import Picture

MODEL = "edgecdl"
LENGTH_HEADER = "Inference-Header-Content-Length"
MAX_BATCH = 64
_MAX_JSON = 16 * 2**20  # parsing takes some thirty times as much memory
_TYPES = {
    "label": "BYTES",
    "confidence": "FP32",
    "unknown": "BOOL",
    "embedding": "FP32",
    "probabilities": "FP32",
    "classes": "BYTES",
}


class _Input(BaseModel):
    name: Literal["image"]
    datatype: Literal["BYTES", "UINT8"]
    shape: Annotated[list[Annotated[int, Field(gt=0)]], Field(min_length=1, max_length=4)]
    data: list[Any] | None = None


class _Output(BaseModel):
    name: Literal["label", "confidence", "unknown", "embedding", "probabilities", "classes"]


class _Parameters(BaseModel):
    camera: str | None = None


class Request(BaseModel):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: tuple[_Input]
    outputs: Annotated[list[_Output], Field(max_length=len(_TYPES))] = []


def metadata(version: str, classifier: Classifier) -> dict[str, Any]:
    classes, width = classifier.card.gmm.means.shape
    shapes = {"embedding": [-1, width], "probabilities": [-1, classes], "classes": [classes]}
    return {
        "name": MODEL,
        "versions": [version],
        "platform": "tensorrt_plan" if classifier.backend.name == "tensorrt" else "onnx_onnxv1",
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, -1, -1, 3]}],
        "outputs": [
            {"name": name, "datatype": kind, "shape": shapes.get(name, [-1])}
            for name, kind in _TYPES.items()
        ],
    }


def parse(body: bytes, json_length: str | None) -> tuple[Request, Sequence[Picture]]:
    """`image` is RGB pixels (N, height, width, 3), or N encoded files: in JSON, as base64."""
    try:
        split = int(json_length or len(body))
        if split > _MAX_JSON:
            raise ValueError(
                f"its JSON has over {_MAX_JSON:,} bytes; send the image as binary data"
            )
        asked = Request.model_validate_json(body[:split])
        (image,) = asked.inputs
        if image.shape[0] > MAX_BATCH:
            raise ValueError(f"a batch may have at most {MAX_BATCH} images")
        read = _pixels if image.datatype == "UINT8" else _files
        pictures = read(image, body[split:])
        return asked.model_copy(update={"inputs": ()}), pictures  # without their large lists
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
    except (ValueError, TypeError) as error:
        cause = str(error)
    raise InputError(f"the request is malformed ({cause})")


def answer(asked: Request, version: str, predictions: Sequence[Prediction]) -> dict[str, Any]:
    names: list[str] = [output.name for output in asked.outputs] or list(_TYPES)
    tensors = {name: np.array(_values(name, predictions)) for name in names}
    outputs = [
        {"name": name, "datatype": _TYPES[name], "shape": part.shape, "data": part.ravel().tolist()}
        for name, part in tensors.items()
    ]
    echoed = {} if asked.id is None else {"id": asked.id}
    return {"model_name": MODEL, "model_version": version, **echoed, "outputs": outputs}


def _values(output: str, predictions: Sequence[Prediction]) -> list[Any]:
    """The columns of `probabilities` are the `classes`, even if a release comes between images."""
    classes = list(predictions[0].probabilities)
    if output == "classes":
        return classes
    if output == "probabilities":
        return [[found.probabilities.get(name, 0.0) for name in classes] for found in predictions]
    return [getattr(found, output) for found in predictions]


def _pixels(image: _Input, binary: bytes) -> list[Picture]:
    if image.shape[3:] != [3]:
        raise ValueError(f"the shape is {image.shape}, not [images, height, width, 3]")
    values = image.data or []
    while values and isinstance(values[0], list):
        values = list(chain.from_iterable(values))
    data = binary if image.data is None else bytes(values)
    return list(np.frombuffer(data, np.uint8).reshape(image.shape))


def _files(image: _Input, binary: bytes) -> list[Picture]:
    files: list[Picture] = [base64.b64decode(text) for text in (image.data or [])[: MAX_BATCH + 1]]
    start = 0
    while start < len(binary) and len(files) <= MAX_BATCH:
        size = int.from_bytes(binary[start : start + 4], "little")
        files.append(binary[start + 4 : (start := start + 4 + size)])
    if len(files) != math.prod(image.shape) or len(files) != image.shape[0] or start != len(binary):
        raise ValueError(f"the data do not fit the shape {image.shape}")
    return files
