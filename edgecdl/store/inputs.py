"""Turn the paths that a user names, and the samples that devices send, into a round's images."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from pathlib import Path

from edgecdl.data.arrivals import NO_GROUP, Arrivals, Feed, Origin, group_in
from edgecdl.data.decoding import Encoded, decode, distinct_frames
from edgecdl.data.listing import Entry, read_listing
from edgecdl.data.listing.pictures import pictures_of
from edgecdl.data.pictures import Forms, Pictures, fingerprint
from edgecdl.store.layout import Store
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.formats import pack
from edgecdl_runtime.frames.files import has_frames
from edgecdl_runtime.frames.folders import VIDEO_SUFFIXES, find_images
from edgecdl_runtime.frames.images import SUFFIXES
from edgecdl_runtime.statistics.summary import Statistics
from edgecdl_runtime.system.files import read_file

_log = logging.getLogger(__name__)
_ALSO = VIDEO_SUFFIXES | {pack.SUFFIX}

_Named = tuple[str, Encoded, Origin]


def read_entries(
    path: Path, known: Sequence[str], into: Pictures, *, keep: bool
) -> tuple[list[tuple[int, Entry]], int]:
    """Return the keys and entries of a listing's readable images, and the number of the others."""
    entries = read_listing(path, known)
    named = zip((str(entry.path) for entry in entries), pictures_of(entries), entries, strict=True)
    found, unreadable = decode(named, into, keep=keep)
    for label in sorted({entry.label for entry in entries} - {entry.label for _, entry in found}):
        _log.warning("the class %s has no readable image, so it is left out", label)
    return found, unreadable


def read_labelled(store: Store, path: Path, domain: str) -> Arrivals:
    pictures, known = store.pictures(), store.class_names()
    found, unreadable = read_entries(path, known, pictures, keep=True)
    former = store.former_names()
    for old in sorted(former.keys() & {entry.label for _, entry in found}):
        _log.warning("%s is read as %s, since `edgecdl classes` made it that", old, former[old])
    found = [(key, replace(e, label=former.get(e.label, e.label))) for key, e in found]
    origins = {
        key: Origin(camera=entry.camera, group=_group(domain, entry.group), label=entry.label)
        for key, entry in _undisputed(found).items()
    }
    kept = {origin.label for origin in origins.values()}
    if lacking := {entry.label for _, entry in found} - kept - set(known if kept else ()):
        raise InputError(
            f"every image of the class {min(lacking)!r} also has another label; remove the copies"
        )
    return Arrivals(pictures, origins, unreadable)


def read_unlabelled(store: Store, paths: Sequence[Path], *, keep: bool = True) -> Arrivals:
    """Read folders, files, videos and packs. No name, folder or place in a list comes through."""
    if not paths:
        raise InputError("no images were given; name a folder or a pack")
    files = [file for path in paths for file in find_images(path, _ALSO)]
    packed: dict[tuple[str, str], dict[str, Statistics]] = {}  # a pack may be named twice

    def contents(file: Path) -> Iterable[_Named]:
        if has_frames(file):
            return _video(file, store.image_size)
        if file.suffix.lower() in SUFFIXES or not file.exists():
            return [(str(file), file, Origin())]
        opened = store.devices.open_pack(read_file(file, "a pack", pack.MAX_BYTES), str(file))
        packed[opened.manifest.device, pack.pack_name(opened.manifest)] = opened.statistics
        return _samples(str(file), opened.manifest.device, opened.samples)

    pictures = store.pictures()
    found, unreadable = decode(chain.from_iterable(map(contents, files)), pictures, keep=keep)
    statistics: dict[Feed, Statistics] = {}
    for device, name in sorted(packed):
        for camera, sent in packed[device, name].items():
            statistics[device, camera] = sent.after_pack(statistics.get((device, camera)))
    return Arrivals(pictures, _best_known(found), unreadable, statistics)


def read_samples(store: Store, samples: Mapping[Feed, Sequence[pack.Sample]]) -> Arrivals:
    """Read each camera's samples from the inbox, with its statistics."""
    pictures = store.pictures()
    if not samples:
        return Arrivals(pictures)
    named = chain.from_iterable(
        _samples(device, device, own) for (device, _), own in samples.items()
    )
    found, unreadable = decode(named, pictures, keep=True)
    statistics = {feed: sent for feed in samples if (sent := store.inbox.statistics(*feed))}
    return Arrivals(pictures, _best_known(found), unreadable, statistics)


def _samples(name: str, device: str, samples: Iterable[pack.Sample]) -> Iterator[_Named]:
    for number, sample in enumerate(samples):
        origin = Origin(device, sample.camera, _group(device, sample.visit))
        yield f"{name}, sample {number}", sample.image, origin


def _video(file: Path, size: int) -> Iterator[_Named]:
    """A video is one group. Its frames name it, so that it is the same under any file name."""
    frames = list(distinct_frames(file, size))
    keys = [frame.key for frame in frames if isinstance(frame, Forms)]
    origin = Origin(group=fingerprint(str(keys).encode()))
    return ((str(file), frame, origin) for frame in frames)


def _group(owner: str, name: str | None) -> int:
    return group_in(owner, fingerprint(name.encode())) if name else NO_GROUP


def _best_known(found: Iterable[tuple[int, Origin]]) -> dict[int, Origin]:
    """Of an image's copies, take one that has a group and a device, if any has."""
    origins: dict[int, Origin] = {}
    for key, origin in found:
        origins[key] = max(origins.get(key, origin), origin, key=attrgetter("group", "device"))
    return origins


def _undisputed(found: Iterable[tuple[int, Entry]]) -> dict[int, Entry]:
    """Return each image's first entry, unless it comes with more than one label."""
    first: dict[int, Entry] = {}
    disputed = set()
    for key, entry in found:
        if (other := first.setdefault(key, entry)).label != entry.label:
            both = " and ".join(f"{given.label} at {given.path}" for given in (other, entry))
            _log.warning("skipped an image with two labels: %s", both)
            disputed.add(key)
    if disputed:
        _log.warning("images skipped for having two labels: %d", len(disputed))
    return {key: entry for key, entry in first.items() if key not in disputed}
