"""Prepared images in a nameless temporary file, where they take no memory."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


class DiskCache:
    """It is indexed as a tensor (M, S, S, 3) is. A mapped file would count as memory once read."""

    def __init__(self, size: int, folder: Path | None) -> None:
        self._size, self._count = size, 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - closed with the cache
        weakref.finalize(self, self._file.close)

    def append(self, pixels: bytes) -> None:
        self._file.write(pixels)
        self._file.flush()
        self._count += 1

    def __getitem__(self, rows: Tensor) -> Tensor:
        pixels = np.empty((len(rows), self._size, self._size, 3), np.uint8)
        for image, row in zip(pixels, rows.tolist(), strict=True):
            os.preadv(self._file.fileno(), [image.data], row * image.nbytes)
        return torch.from_numpy(pixels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank gets the pixels themselves."""
        return torch.as_tensor, (self[torch.arange(self._count)],)
