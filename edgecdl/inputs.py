"""Turn the paths that a user names into a round's images."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from edgecdl.data.decoding import decode, distinct
from edgecdl.data.guard import NO_GROUP
from edgecdl.data.sets import Images, Labelled, fingerprint
from edgecdl.listing import Entry, new_classes, read_listing
from edgecdl.registry import Registry
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.files import read_file
from edgecdl_runtime.images import SUFFIXES, Picture
from edgecdl_runtime.sources import find_images, walk

_log = logging.getLogger(__name__)
_PACK_SUFFIX = ".pack"


@dataclass(frozen=True)
class LabelledInput:
    data: Labelled
    groups: Tensor
    classes: list[str]  # the known ones, then any new ones
    unreadable: int


def read_entries(
    path: Path, known: Sequence[str], size: int, scratch: Path | None
) -> tuple[Images, list[Entry], int]:
    """Return the readable images of a listing, their entries, and the number of unreadable ones."""
    entries = read_listing(path, known)
    decoded = decode([(str(entry.path), entry.path) for entry in entries], size, scratch)
    return decoded.images, [entries[at] for at in decoded.positions], len(decoded.unreadable)


def read_labelled(path: Path, known: Sequence[str], size: int, scratch: Path) -> LabelledInput:
    images, entries, unreadable = read_entries(path, known, size, scratch)
    classes = [*known, *new_classes((entry.label for entry in entries), known)]
    index = {name: number for number, name in enumerate(classes)}
    labels = torch.tensor([index[entry.label] for entry in entries])
    groups = [fingerprint(entry.group.encode()) if entry.group else NO_GROUP for entry in entries]
    order = distinct(images)
    order = order[~torch.isin(images.fingerprints[order], _disputed(images, entries))]
    if lacking := set(classes[len(known) :]) - {entries[at].label for at in order.tolist()}:
        raise InputError(
            f"every image of the class {min(lacking)!r} also has another label; remove the copies"
        )
    return LabelledInput(
        Labelled(images, labels)[order], torch.tensor(groups)[order], classes, unreadable
    )


def read_unlabelled(
    paths: Sequence[Path], registry: Registry, size: int, scratch: Path | None
) -> tuple[Images, int]:
    """Return the distinct images of folders, files and packs, and the number of unreadable ones.

    Only pixels come through, in an order set by their content: no name, folder or place in a list.
    """
    if not paths:
        raise InputError("no images were given; name a folder or a pack")
    files = [file for path in paths for file in _images_and_packs(path)]
    decoded = decode(_pictures(files, registry), size, scratch)
    return decoded.images[distinct(decoded.images)], len(decoded.unreadable)


def _images_and_packs(path: Path) -> list[Path]:
    found = list(walk(path, SUFFIXES | {_PACK_SUFFIX})) if path.is_dir() else []
    return found or find_images(path)


def _pictures(files: Sequence[Path], registry: Registry) -> Iterator[tuple[str, Picture]]:
    for file in files:
        if file.suffix.lower() in SUFFIXES:
            yield str(file), file
            continue
        samples = registry.open_pack(read_file(file, "a pack"), str(file)).samples
        yield from ((f"{file}, sample {number}", data) for number, data in enumerate(samples))


def _disputed(images: Images, entries: Sequence[Entry]) -> Tensor:
    """Return the fingerprints of images that come with more than one label."""
    first: dict[int, Entry] = {}
    disputed = []
    for key, entry in zip(images.fingerprints.tolist(), entries, strict=True):
        if (other := first.setdefault(key, entry)).label != entry.label:
            _log.warning("skipped %s and %s: one image with two labels", other.path, entry.path)
            disputed.append(key)
    return torch.tensor(disputed, dtype=torch.long)
