"""Find a backbone's tensors in a checkpoint, however it was wrapped and saved."""

import zipfile
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from edgecdl_runtime.errors import InputError

_UNUSED = ("num_batches_tracked", "mask_token")  # by a network that only classifies


class _Inert:
    """Stands for any object that is saved beside the tensors, such as a score or the options."""

    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Return them by their paths, as in `state_dict.model.conv1.weight`. No code in it runs."""
    if not file.is_file():
        raise InputError(f"the weights file {file} does not exist; check the path")
    try:
        tensors = dict(_flattened(_loaded(file), ""))
    except Exception:  # noqa: BLE001 - unpickling foreign bytes can raise anything
        tensors = {}
    if not tensors:
        raise InputError(
            f"{file} is not a plain weights file; save the model's state_dict() as .safetensors "
            "or .pth"
        )
    return tensors


def find_backbone(
    tensors: Mapping[str, Tensor], keys: Collection[str], head: tuple[str, ...]
) -> tuple[dict[str, Tensor], list[str]]:
    """Return the tensors under the prefix that fits `keys` best, and the keys that do not fit.

    Those that begin as in `head` may be there too. No others may, since a deeper network has all
    the tensors of a shallower one. Of two that fit, the moving average wins, as in timm.
    """
    first = next(iter(keys))
    prefixes = [path.removesuffix(first) for path in tensors if f".{path}".endswith(f".{first}")]

    def under(prefix: str) -> tuple[dict[str, Tensor], list[str]]:
        own = {p.removeprefix(prefix): part for p, part in tensors.items() if p.startswith(prefix)}
        odd = (key for key in own.keys() ^ set(keys) if not key.endswith(_UNUSED))
        misfits = sorted(key for key in odd if key in keys or not key.startswith(head))
        return {key: own[key] for key in keys if key in own}, misfits

    prefixes.sort(key=lambda prefix: "ema" not in prefix.lower())
    return min(map(under, prefixes or [""]), key=lambda found: len(found[1]))


def _loaded(file: Path) -> object:
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    is_archive = zipfile.is_zipfile(file)  # as since torch 1.6
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_archive else []
    with torch.serialization.safe_globals([Namespace, *((_Inert, name) for name in foreign)]):
        return torch.load(file, "cpu", weights_only=True)


def _flattened(value: object, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _flattened(part, f"{path}{key}.")
