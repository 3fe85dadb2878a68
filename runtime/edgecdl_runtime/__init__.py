"""The device side of edgecdl: classify frames and gather samples, without torch."""

from edgecdl_runtime.classifier import Classifier, Prediction
from edgecdl_runtime.device import Device
from edgecdl_runtime.errors import EdgecdlError, ImageError

__all__ = ["Classifier", "Device", "EdgecdlError", "ImageError", "Prediction"]
