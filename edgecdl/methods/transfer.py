"""Bring batches to the training device, without making it or the CPU wait for the other."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
from torch import Tensor

from edgecdl.data.sets import Images, Labelled
from edgecdl.methods import ranks


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return _pinned(tensor, device).to(device, non_blocking=True)


def prefetched(sets: Iterator[Labelled], device: torch.device) -> Iterator[tuple[Labelled, Tensor]]:
    """Yield each of the endless sets with this rank's share of its pixels, read a step ahead."""

    def read(images: Images) -> Tensor:
        return _pinned(images[ranks.share(len(images))].pixels(), device)

    with ThreadPoolExecutor(1) as pool:
        for (data, pixels), _ in pairwise((data, pool.submit(read, data.images)) for data in sets):
            yield data, upload(pixels.result(), device)


def _pinned(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # or a new thread would start CUDA on the first GPU
        return tensor.pin_memory()
