"""Build a timm backbone, from the hub, from a user's file or from stored weights."""

import difflib
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from edgecdl.model.checkpoints import find_backbone, read_tensors
from edgecdl.model.spec import Backbone
from edgecdl_runtime.errors import InputError, first_line

Weights = dict[str, Tensor]

_IMAGE_SIZES = range(16, 1025)


def build(backbone: Backbone, weights: Weights) -> nn.Module:
    network = _create(backbone.name, backbone.image_size)
    network.load_state_dict(weights)
    return network


def resize_input(backbone: Backbone, network: Any, size: int) -> int:
    """Ready `network` for inputs of another size, if it can take them; return the size to use."""
    if size != backbone.image_size and isinstance(network, timm.models.VisionTransformer):
        network.set_input_size((size, size))
    elif getattr(timm.models.get_pretrained_cfg(backbone.name), "fixed_input_size", False):
        return backbone.image_size
    return size


def fetch(name: str, image_size: int, file: Path | None = None) -> tuple[Backbone, Weights]:
    """Return the backbone's description and its pretrained weights, from `file` or the hub."""
    _check_name(name)
    if image_size not in _IMAGE_SIZES:
        raise InputError(
            f"image size {image_size} is not between {_IMAGE_SIZES[0]} and {_IMAGE_SIZES[-1]}"
        )
    overlay = {"state_dict": _read_weights(name, file)} if file else {}
    try:
        network: Any = _create(name, image_size, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:  # noqa: BLE001 - the hub, its HTTP client and timm raise their own
        remedy = "check the file" if file else "check the network, or pass --weights FILE"
        raise InputError(
            f"cannot load {name} at {image_size} px ({first_line(error)}); {remedy}"
        ) from None
    try:
        with torch.no_grad():
            _, width = network(torch.zeros(1, 3, image_size, image_size)).shape
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"{name} does not run at {image_size} px ({first_line(error)}); "
            "choose another --image-size"
        ) from None
    mean, std = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
    backbone = Backbone(name=name, image_size=image_size, mean=mean, std=std, width=width)
    return backbone, network.state_dict()


def _create(name: str, image_size: int, **options: Any) -> nn.Module:
    if getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = image_size
    with torch.random.fork_rng(devices=[]):  # initialising weights leaves the caller's seed alone
        network: nn.Module = timm.create_model(name, num_classes=0, **options)
    return network.eval()


def _check_name(name: str) -> None:
    known = timm.list_pretrained() + timm.list_models()
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"did you mean {close[0]}?" if close else "use a name from timm.list_pretrained()"
        raise InputError(f"timm has no backbone named {name!r}; {remedy}")


def _read_weights(name: str, file: Path) -> Weights:
    """Read a checkpoint and check its keys: timm would leave unmatched layers random."""
    tensors, whole = read_tensors(file), timm.create_model(name)
    keys = timm.create_model(name, num_classes=0).state_dict().keys()
    classifier = getattr(whole, "pretrained_cfg", {}).get("classifier") or ()
    head = [classifier] if isinstance(classifier, str) else classifier
    weights, misfits = find_backbone(tensors, keys, (*head, *whole.state_dict().keys() - keys))
    if misfits:
        raise InputError(
            f"{file} does not fit {name}: {len(misfits)} tensors are missing or unexpected, "
            f"such as {misfits[0]}; name its architecture with --backbone"
        )
    return weights
