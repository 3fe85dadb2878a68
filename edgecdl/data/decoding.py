"""Decode each picture once, into a cache."""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from edgecdl.data.disk_cache import DiskCache
from edgecdl.data.sets import Images, fingerprint
from edgecdl_runtime.errors import ImageError, InputError
from edgecdl_runtime.frames.images import Picture, prepare

_log = logging.getLogger(__name__)
_CHUNK = 256  # pictures in memory at a time

Named = tuple[str, Picture | ImageError]  # the error, where it is known already


@dataclass(frozen=True)
class Decoded:
    images: Images  # its rows follow the pictures' order
    positions: list[int]  # for each image, its place among the pictures given
    unreadable: int


def decode(pictures: Iterable[Named], size: int, scratch: Path | None) -> Decoded:
    """Prepare (name, picture) pairs. Those that cannot be read are logged, counted and left out."""

    def attempt(named: Named) -> bytes | str:
        name, picture = named
        if isinstance(picture, ImageError):
            return f"{name}: {picture}"
        try:
            return prepare(picture, size).tobytes()
        except ImageError as error:
            return f"{name}: {error}"

    prints: list[int] = []
    positions: list[int] = []
    unreadable: list[str] = []
    remaining = iter(tqdm(pictures, "decoding", unit="image", leave=False, disable=None))
    cache = DiskCache(size, scratch)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while chunk := list(islice(remaining, _CHUNK)):
            for result in pool.map(attempt, chunk):
                if isinstance(result, str):
                    unreadable.append(result)
                    continue
                positions.append(len(prints) + len(unreadable))
                prints.append(fingerprint(result))
                cache.append(result)
    if not prints:
        cause = unreadable[0] if unreadable else "the packs or videos hold none"
        raise InputError(f"there is no readable image ({cause}); check the files")
    for problem in unreadable:
        _log.warning("skipped %s", problem)
    images = Images(cache, torch.arange(len(prints)), torch.tensor(prints))
    return Decoded(images, positions, len(unreadable))


def distinct(images: Images) -> torch.Tensor:
    """Return indices that drop exact copies and order the rest by content.

    That order owes nothing to file names or folders, so it can carry no label.
    """
    return torch.from_numpy(np.unique(images.fingerprints.numpy(), return_index=True)[1])
