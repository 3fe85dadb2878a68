"""Sets of prepared images. They know no paths, so methods cannot learn anything from a name."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgecdl.data.disk_cache import DiskCache
from edgecdl_runtime.frames.images import Pixels


def fingerprint(pixels: bytes) -> int:
    """Return a hash of an image's prepared pixels, from 0 up to 2**63."""
    return int.from_bytes(hashlib.sha256(pixels).digest()[:8], "big") >> 1


@dataclass(frozen=True)
class Images:
    """A selection of rows from a store of pixels, in memory or in a file."""

    store: Tensor | DiskCache  # (M, S, S, 3) uint8
    rows: Tensor  # (N,) indices into the store
    fingerprints: Tensor  # (N,)

    @classmethod
    def of(cls, pixels: Tensor) -> "Images":
        prints = [fingerprint(image.numpy().tobytes()) for image in pixels]
        return cls(pixels, torch.arange(len(pixels)), torch.tensor(prints, dtype=torch.long))

    @classmethod
    def join(cls, sets: Sequence["Images"]) -> "Images":
        """Copy small sets into one."""
        pixels = torch.cat([part.pixels() for part in sets])
        return cls(
            pixels, torch.arange(len(pixels)), torch.cat([part.fingerprints for part in sets])
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: Tensor | slice) -> "Images":
        return Images(self.store, self.rows[selection], self.fingerprints[selection])

    def pixels(self) -> Tensor:
        """Copy the selected images into memory."""
        return self.store[self.rows]

    def each(self) -> Iterator[Pixels]:
        return (self.store[row][0].numpy() for row in self.rows[:, None])

    def among(self, other: "Images") -> Tensor:
        """Return which of these images are also in `other`."""
        return torch.isin(self.fingerprints, other.fingerprints)


@dataclass(frozen=True)
class Labelled:
    images: Images
    labels: Tensor  # (N,) indices into the model's classes

    @classmethod
    def empty(cls, size: int) -> "Labelled":
        pixels = torch.empty(0, size, size, 3, dtype=torch.uint8)
        return cls(Images.of(pixels), torch.empty(0, dtype=torch.long))

    @classmethod
    def join(cls, sets: Sequence["Labelled"]) -> "Labelled":
        """Copy small sets into one."""
        images = Images.join([part.images for part in sets])
        return cls(images, torch.cat([part.labels for part in sets]))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: Tensor | slice) -> "Labelled":
        return Labelled(self.images[selection], self.labels[selection])

    def corrected(self, by: "Labelled") -> "Labelled":
        """Return this set, with the labels of `by` for the images that it has too."""
        given = dict(zip(by.images.fingerprints.tolist(), by.labels.tolist(), strict=True))
        pairs = zip(self.images.fingerprints.tolist(), self.labels.tolist(), strict=True)
        return Labelled(self.images, self.labels.new_tensor([given.get(*pair) for pair in pairs]))


def rank_within_class(labels: Tensor, scores: Tensor) -> Tensor:
    """Return each item's place in its class, 0 for the lowest score; ties go to the earlier."""
    order = scores.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    counts = labels.bincount()
    ranks = torch.empty_like(labels)
    ranks[order] = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    return ranks
