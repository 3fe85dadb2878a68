"""Run a model over a set of images, without gradients."""

import logging
import os
import re

import torch
from torch import Tensor
from tqdm import tqdm

from edgecdl.config import Training
from edgecdl.data.sets import Images
from edgecdl.model.student import Model
from edgecdl_runtime.backends.cuda import has_driver
from edgecdl_runtime.errors import InputError, NumericalError
from edgecdl_runtime.system.cores import usable_cores

_log = logging.getLogger(__name__)
_BATCH = 64


def choose_device(name: str | None) -> torch.device:
    """Return the device asked for, never another; by default CUDA when present, else the CPU."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))  # it knows no quotas
    name = name or _default_device()
    if not re.fullmatch(r"cpu|cuda(:\d)?", name):
        raise InputError(f"the device {name!r} is unknown; use cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"{name} is not available: torch sees {torch.cuda.device_count()} GPUs; "
            "check the driver, or use --device cpu"
        )
    return device


def _default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if has_driver() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        _log.warning(
            "there is an NVIDIA driver, but torch %s finds no GPU, so the CPU does the work; "
            "check `nvidia-smi`, or choose --device cpu",
            torch.__version__,
        )
    return "cpu"


def embed_all(model: Model, images: Images) -> Tensor:
    """Return the images' embeddings (N, D), on the model's device, in FP32 as when deployed."""
    return finite(embed_unchecked(model, images, mixed=False))


@torch.no_grad()
def embed_unchecked(model: Model, images: Images, *, mixed: bool) -> Tensor:
    embeddings = torch.empty(len(images), model.spec.width, device=model.device)
    starts = range(0, len(images), _BATCH)
    for start in tqdm(starts, "embedding", unit="batch", leave=False, disable=None):
        part = slice(start, start + _BATCH)
        with autocast(model.device, mixed):
            embeddings[part] = model.embed(images[part].pixels().to(model.device))
    return embeddings


def finite(embeddings: Tensor) -> Tensor:
    if not embeddings.isfinite().all():
        raise NumericalError("the model's output is not finite; lower the learning rate")
    return embeddings


@torch.no_grad()
def logits_from(model: Model, embeddings: Tensor) -> Tensor:
    """Return the logits (N, C), on the CPU."""
    parts = embeddings.to(model.device).split(_BATCH)
    return torch.cat([model.head(part).cpu() for part in parts])


def logits_of(model: Model, images: Images) -> Tensor:
    return logits_from(model, embed_all(model, images))


def classify(model: Model, images: Images) -> Tensor:
    return logits_of(model, images).argmax(1)


def is_mixed(device: torch.device, config: Training) -> bool:
    """Whether bfloat16 is allowed and native; where it is emulated, it is slower."""
    if config.precision == "fp32":
        return False
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def autocast(device: torch.device, mixed: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=mixed)
