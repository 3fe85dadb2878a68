"""Turn the paths that a user names into a round's images."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from edgecdl.data.decoding import Named, decode, distinct
from edgecdl.data.holdouts import NO_GROUP
from edgecdl.data.listing import Entry, new_classes, read_listing
from edgecdl.data.sets import Images, Labelled, fingerprint
from edgecdl.store.devices import Devices
from edgecdl_runtime.errors import ImageError, InputError
from edgecdl_runtime.formats import pack
from edgecdl_runtime.frames.folders import VIDEO_SUFFIXES, find_images, is_video
from edgecdl_runtime.frames.images import SUFFIXES, prepare
from edgecdl_runtime.frames.thumbnails import Gallery, thumbnail
from edgecdl_runtime.frames.video import video_frames
from edgecdl_runtime.statistics.summary import Statistics
from edgecdl_runtime.system.files import read_file

_log = logging.getLogger(__name__)
_ALSO = VIDEO_SUFFIXES | {pack.SUFFIX}
_VIDEO_FRAMES = 1000  # the most that one video gives


@dataclass(frozen=True)
class LabelledInput:
    data: Labelled
    groups: Tensor
    classes: list[str]  # the known ones, then any new ones
    unreadable: int


@dataclass(frozen=True)
class Stream:
    images: Images
    unreadable: int
    statistics: list[Statistics]  # of the frames that the images were chosen from, if all were


def read_entries(
    path: Path, known: Sequence[str], size: int, scratch: Path | None
) -> tuple[Images, list[Entry], int]:
    """Return the readable images of a listing, their entries, and the number of unreadable ones."""
    entries = read_listing(path, known)
    decoded = decode([(str(entry.path), entry.path) for entry in entries], size, scratch)
    readable = [entries[at] for at in decoded.positions]
    for label in sorted({entry.label for entry in entries} - {entry.label for entry in readable}):
        _log.warning("the class %s has no readable image, so it is left out", label)
    return decoded.images, readable, decoded.unreadable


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
    paths: Sequence[Path], devices: Devices, size: int, scratch: Path | None
) -> Stream:
    """Return the distinct images of folders, files, videos and packs.

    Only pixels come through, in an order set by their content: no name, folder or place in a list.
    """
    if not paths:
        raise InputError("no images were given; name a folder or a pack")
    files = [file for path in paths for file in find_images(path, _ALSO)]
    statistics: list[Statistics | None] = []

    def pictures(file: Path) -> Iterable[Named]:
        if file.suffix.lower() in SUFFIXES or is_video(file) or not file.exists():
            statistics.append(None)
            return _video(file, size) if is_video(file) else [(str(file), file)]
        opened = devices.open_pack(read_file(file, "a pack", pack.MAX_BYTES), str(file))
        statistics.append(opened.manifest.statistics)
        return [(f"{file}, sample {number}", data) for number, data in enumerate(opened.samples)]

    decoded = decode(chain.from_iterable(map(pictures, files)), size, scratch)
    known = list(filter(None, statistics)) if all(statistics) else []
    return Stream(decoded.images[distinct(decoded.images)], decoded.unreadable, known)


def _video(file: Path, size: int) -> Iterator[Named]:
    """Yield distinct frames, spread evenly over the video if it has too many."""
    seen, kept, stride = Gallery(_VIDEO_FRAMES), [], 1
    try:
        for number, frame in enumerate(video_frames(file)):
            if number % stride == 0 and seen.admit(thumbnail(pixels := prepare(frame, size))):
                kept.append((f"{file}, frame {number}", pixels))
            if len(kept) > _VIDEO_FRAMES:
                kept, stride = kept[::2], 2 * stride
    except ImageError as error:
        yield str(file), error
    yield from kept


def _disputed(images: Images, entries: Sequence[Entry]) -> Tensor:
    """Return the fingerprints of images that come with more than one label."""
    first: dict[int, Entry] = {}
    disputed = []
    for key, entry in zip(images.fingerprints.tolist(), entries, strict=True):
        if (other := first.setdefault(key, entry)).label != entry.label:
            both = " and ".join(f"{given.label} at {given.path}" for given in (other, entry))
            _log.warning("skipped an image with two labels: %s", both)
            disputed.append(key)
    if disputed:
        _log.warning("images skipped for having two labels: %d", len(set(disputed)))
    return torch.tensor(disputed, dtype=torch.long)
