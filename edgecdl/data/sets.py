"""Sets of prepared images. They know no paths, so methods cannot learn anything from a name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgecdl.data.pictures import Pictures, fingerprint
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.frames.thumbnails import CELLS, thumbnail

_CERTAIN = torch.ones(())
_CHUNK = 4096  # thumbnails in memory at a time


class _InMemory:
    def __init__(self, pixels: Tensor, keys: Tensor) -> None:
        self._pixels, self._rows = pixels, {key: row for row, key in enumerate(keys.tolist())}

    def pixels(self, keys: Sequence[int]) -> Pixels:
        return self._pixels.numpy()[[self._rows[key] for key in keys]]

    def thumbnails(self, keys: Sequence[int]) -> NDArray[np.int16]:
        return np.array(list(map(thumbnail, self.pixels(keys))), np.int16).reshape(-1, CELLS)


@dataclass(frozen=True)
class Images:
    """A selection of images, by key. Their pixels are read only when they are asked for."""

    source: Pictures | _InMemory
    keys: Tensor  # (N,)

    @classmethod
    def at(cls, source: Pictures, keys: Iterable[int]) -> "Images":
        return cls(source, torch.tensor(list(keys), dtype=torch.long))

    @classmethod
    def of(cls, pixels: Tensor, keys: Tensor | None = None) -> "Images":
        """Wrap uint8 pixels (N, S, S, 3)."""
        if keys is None:
            keys = torch.tensor([fingerprint(image.numpy().tobytes()) for image in pixels]).long()
        return cls(_InMemory(pixels, keys), keys)

    @classmethod
    def join(cls, sets: Sequence["Images"]) -> "Images":
        """Sets of different sources are copied into memory."""
        keys = torch.cat([part.keys for part in sets])
        if all(part.source is sets[0].source for part in sets):
            return cls(sets[0].source, keys)
        return cls.of(torch.cat([part.pixels() for part in sets]), keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, selection: Tensor | slice) -> "Images":
        return Images(self.source, self.keys[selection])

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank gets the pixels themselves."""
        return Images.of, (self.pixels(), self.keys)

    def pixels(self) -> Tensor:
        """Copy the selected images into memory, as uint8 (N, S, S, 3)."""
        return torch.from_numpy(self.source.pixels(self.keys.tolist()))

    def thumbnails(self) -> Iterator[NDArray[np.int16]]:
        """Yield them in order, some thousands at a time."""
        return (self.source.thumbnails(keys.tolist()) for keys in self.keys.split(_CHUNK))

    def among(self, other: "Images") -> Tensor:
        """Return which of these images are also in `other`."""
        return torch.isin(self.keys, other.keys)


@dataclass(frozen=True)
class Labelled:
    images: Images
    labels: Tensor  # (N,) indices into the model's classes
    confidence: Tensor = _CERTAIN  # (N,) that each label is right, or one for all

    @classmethod
    def join(cls, sets: Sequence["Labelled"]) -> "Labelled":
        images = Images.join([part.images for part in sets])
        confidence = torch.cat([part.confidence.expand(len(part)) for part in sets])
        return cls(images, torch.cat([part.labels for part in sets]), confidence)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: Tensor | slice) -> "Labelled":
        confidence = self.confidence.expand(len(self))[selection]
        return Labelled(self.images[selection], self.labels[selection], confidence)


def rank_within_class(labels: Tensor, scores: Tensor) -> Tensor:
    """Return each item's place in its class, 0 for the lowest score; ties go to the earlier."""
    order = scores.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    counts = labels.bincount()
    ranks = torch.empty_like(labels)
    ranks[order] = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    return ranks
