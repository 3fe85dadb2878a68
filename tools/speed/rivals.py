"""The usual ways from a JPEG to a label. Each is a whole program too, which imports only its own.

python -m tools.speed.rivals NAME MODEL THREADS IMAGE
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Predict = Callable[[Path], int]
SIZE = 224


def with_torch(name: str, threads: int) -> Predict:
    """As timm's own examples do it."""
    import timm
    import torch

    torch.set_num_threads(threads)
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    @torch.inference_mode()
    def predict(path: Path) -> int:
        return int(model(transform(Image.open(path).convert("RGB"))[None]).argmax())

    return predict


def with_onnxruntime(file: str, threads: int) -> Predict:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda path: int(session.run(None, {"x": _planes(path)})[0].argmax())


def with_openvino(file: str, threads: int) -> Predict:
    sys.modules["openvino_telemetry"] = None  # or importing it reports to Intel
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(file, "CPU", settings)
    return lambda path: int(model(_planes(path))[0].argmax())


def _planes(path: Path) -> Any:
    image = Image.open(path).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    pixels = np.asarray(image, np.float32) / 255
    pixels = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


RIVALS = {"torch": with_torch, "onnxruntime": with_onnxruntime, "openvino": with_openvino}

if __name__ == "__main__":
    rival, model_name, thread_count, picture = sys.argv[1:]
    print(RIVALS[rival](model_name, int(thread_count))(Path(picture)))
