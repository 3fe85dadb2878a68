"""Delete pictures from the library and the inbox, and a device's packs from the exchange."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from edgecdl.data.copies import SAME, SIMILAR, Copies
from edgecdl.data.pictures import Pictures
from edgecdl.rounds.catalogue import Catalogue, Item
from edgecdl.rounds.naming import domain_name
from edgecdl.store.inputs import read_unlabelled
from edgecdl.store.layout import Store
from edgecdl_runtime.errors import ExchangeError, FormatError, InputError
from edgecdl_runtime.exchange import PACKS, SET_ASIDE
from edgecdl_runtime.formats import pack

_log = logging.getLogger(__name__)
_CHUNK = 4096  # thumbnails in memory at a time
_Choice = Callable[[str, str], bool]  # of a device's camera
_NOWHERE = ""  # the domain of an image that has been forgotten


@dataclass(frozen=True)
class Forgotten:
    images: int  # from the library
    labelled: int  # of those, by people
    trained: int  # that some version's weights have learnt from
    samples: int  # from the inbox
    packs: int = 0  # from the exchange
    similar: int = 0  # pictures that stay, though they look nearly the same


def forget_domain(store: Store, name: str) -> Forgotten:
    name, catalogue = domain_name(name), store.catalogue()
    members = store.devices.members()
    devices = {d for d, own in members.items() if name in (own.domain, *own.cameras.values())}
    items = [item for item in catalogue if item.domain == name]
    if not items and not devices:
        known = ", ".join(sorted({item.domain for item in catalogue} - {_NOWHERE})) or "none"
        raise InputError(f"there is no domain {name!r}; the library has {known}")

    def is_its(device: str, camera: str) -> bool:
        return device in devices and members[device].domain_of(camera) == name

    if not devices:
        return _forget(store, catalogue, items, [])
    return _forget_with_feeds(store, catalogue, items, is_its)


def forget_device(store: Store, name: str) -> Forgotten:
    store.devices.check(name)
    catalogue = store.catalogue()
    items = [item for item in catalogue if item.device == name]
    return _forget_with_feeds(store, catalogue, items, lambda device, _: device == name)


def forget_images(store: Store, paths: Sequence[Path]) -> Forgotten:
    """Forget the pictures in these files, and their copies in other sizes and encodings."""
    given, catalogue = read_unlabelled(store, paths), store.catalogue()
    copies, suspects = Copies(given.pictures, given.keys), store.pictures()
    known = {item.key for item in catalogue if item.domain != _NOWHERE}
    in_library = {
        key: copies.gaps(suspects.file(key)) for key in _suspects(suspects, catalogue, copies)
    }
    in_library |= {key: {**in_library.get(key, {}), key: -1} for key in known & set(given.keys)}
    in_inbox = {held.number: copies.gaps(held.sample.image) for held in store.inbox.each()}
    keys, samples = _spare_labelled(catalogue, in_library), _within(in_inbox, SAME)
    if store.devices.members():
        _warn_of_waiting_packs(store)
    similar = sum(len(_within(part, SIMILAR)) for part in (in_library, in_inbox))
    similar -= len(keys) + len(samples)
    if not keys and not samples:
        others = f", though {similar} of its own look nearly the same" if similar else ""
        raise InputError(f"the project has none of these pictures{others}; nothing was deleted")
    every = (
        pair for part in (in_library, in_inbox) for gaps in part.values() for pair in gaps.items()
    )
    if missing := len(given.keys) - len({key for key, gap in every if gap <= SAME}):
        _log.warning("the project does not have %d of these %d pictures", missing, len(given.keys))
    items = [catalogue.items[key] for key in keys]
    return replace(_forget(store, catalogue, items, samples), similar=similar)


def _suspects(pictures: Pictures, catalogue: Catalogue, copies: Copies) -> Iterator[int]:
    keys = [item.key for item in catalogue if item.has_pixels]
    for start in range(0, len(keys), _CHUNK):
        part = keys[start : start + _CHUNK]
        yield from compress(part, copies.may_be(pictures.thumbnails(part)))


def _within(found: dict[int, dict[int, int]], limit: int) -> list[int]:
    return [name for name, gaps in found.items() if any(gap <= limit for gap in gaps.values())]


def _spare_labelled(catalogue: Catalogue, found: dict[int, dict[int, int]]) -> list[int]:
    """Return the library's copies. One that a person has labelled must be a file's closest.

    A label may rest on a mark that is too small for the comparison to see.
    """
    closest: dict[int, tuple[int, int]] = {}  # its gap and its key, for each file
    for key, gaps in found.items():
        for file, gap in gaps.items():
            closest[file] = min(closest.get(file, (gap, key)), (gap, key))
    certain = {key for _, key in closest.values()}
    return [
        key
        for key in _within(found, SAME)
        if key in certain or not catalogue.read(catalogue.items[key]).by_person
    ]


def _warn_of_waiting_packs(store: Store) -> None:
    with suppress(ExchangeError):
        if store.exchange().list(PACKS):
            _log.warning(
                "packs wait in the exchange; to search them too, run `edgecdl fleet` first"
            )


def _forget_with_feeds(
    store: Store, catalogue: Catalogue, items: Sequence[Item], is_its: _Choice
) -> Forgotten:
    samples = [own.number for own in store.inbox.each() if is_its(own.device, own.sample.camera)]
    result = _forget(store, catalogue, items, samples)
    try:
        return replace(result, packs=_remove_packs(store, is_its))
    except ExchangeError as error:
        _log.warning("%s; any packs there stay until this is run again", error)
        return result


def _remove_packs(store: Store, is_its: _Choice) -> int:
    """The project's key opens those that wait in the exchange, and those that were set aside."""
    exchange, removed = store.exchange(), 0
    for path in (*exchange.list(PACKS), *exchange.list(SET_ASIDE)):
        with suppress(FormatError):
            data = exchange.read(path, pack.MAX_BYTES) or b""
            opened = store.devices.open_pack(data, path, revoked_too=True)
            if any(is_its(opened.manifest.device, own.camera) for own in opened.samples):
                exchange.remove(path)
                removed += 1
    return removed


def _forget(
    store: Store, catalogue: Catalogue, items: Sequence[Item], samples: Sequence[int]
) -> Forgotten:
    """Of an image that was trained on, a hash stays, so that it never becomes a guard image."""
    store.inbox.delete(samples)
    store.inbox.database.compact()
    for item in items:
        del catalogue.items[item.key]
        if item.trained:
            trace = Item(item.key, _NOWHERE, group=item.group, trained=True, has_pixels=False)
            catalogue.items[item.key] = trace
    store.library.save(catalogue, store.pictures())
    store.library.database.compact()
    had = [item for item in items if item.has_pixels]
    labelled = sum(catalogue.read(item).by_person for item in had)
    return Forgotten(len(had), labelled, sum(item.trained for item in items), len(samples))
