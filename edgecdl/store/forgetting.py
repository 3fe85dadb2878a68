"""Delete pictures from the library and the inbox, which are the only places that hold any."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

from edgecdl.data.pictures import Pictures
from edgecdl.rounds.catalogue import Catalogue, Item
from edgecdl.rounds.naming import domain_name
from edgecdl.store.inputs import read_unlabelled
from edgecdl.store.layout import Store
from edgecdl_runtime.errors import InputError

if TYPE_CHECKING:
    from edgecdl.data.copies import Copies

_log = logging.getLogger(__name__)
_CHUNK = 4096  # thumbnails in memory at a time


@dataclass(frozen=True)
class Forgotten:
    images: int  # from the library
    labelled: int  # of those, by people
    trained: int  # that some version's weights have learnt from
    samples: int  # from the inbox


def forget_domain(store: Store, name: str) -> Forgotten:
    name, catalogue = domain_name(name), store.catalogue()
    devices = {device for device, own in store.devices.members().items() if own.domain == name}
    items = [item for item in catalogue if item.domain == name]
    if not items and not devices:
        known = ", ".join(sorted({item.domain for item in catalogue} - {""})) or "none"
        raise InputError(f"there is no domain {name!r}; the library has {known}")
    return _forget(store, catalogue, items, _sent_by(store, devices))


def forget_device(store: Store, name: str) -> Forgotten:
    store.devices.check(name)
    catalogue = store.catalogue()
    items = [item for item in catalogue if item.device == name]
    return _forget(store, catalogue, items, _sent_by(store, [name]))


def forget_images(store: Store, paths: Sequence[Path]) -> Forgotten:
    """Forget the pictures in these files, in whatever size or encoding the project has them."""
    from edgecdl.data.copies import Copies  # SciPy is slow to load

    given, catalogue = read_unlabelled(store, paths), store.catalogue()
    copies = Copies(given.pictures, given.keys)
    in_library = {key: {key} for key in given.keys if key in catalogue.items}
    for key in _suspects(given.pictures, catalogue, copies):
        if originals := copies.of(store.library.files([key])[0]):
            in_library[key] = originals | in_library.get(key, set())
    in_inbox = {held.number: copies.of(held.sample.image) for held in store.inbox.each()}
    if not (found := set().union(*in_library.values(), *in_inbox.values())):
        raise InputError("the project has none of these pictures, so nothing was deleted")
    if missing := len(given.keys) - len(found):
        _log.warning("the project does not have %d of these %d pictures", missing, len(given.keys))
    samples = [number for number, originals in in_inbox.items() if originals]
    return _forget(store, catalogue, [catalogue.items[key] for key in in_library], samples)


def _suspects(pictures: Pictures, catalogue: Catalogue, copies: "Copies") -> Iterator[int]:
    keys = [item.key for item in catalogue if item.has_pixels]
    for start in range(0, len(keys), _CHUNK):
        part = keys[start : start + _CHUNK]
        yield from compress(part, copies.may_be(pictures.thumbnails(part)))


def _sent_by(store: Store, devices: Collection[str]) -> list[int]:
    return [held.number for held in store.inbox.each() if held.device in devices]


def _forget(
    store: Store, catalogue: Catalogue, items: Sequence[Item], samples: Sequence[int]
) -> Forgotten:
    """Of an image that was trained on, a hash stays, so that it never becomes a guard image."""
    store.inbox.delete(samples)
    for item in items:
        del catalogue.items[item.key]
        if item.trained:
            trace = Item(item.key, "", group=item.group, trained=True, has_pixels=False)
            catalogue.items[item.key] = trace
    store.library.save(catalogue, store.pictures())
    store.library.compact()
    had = [item for item in items if item.has_pixels]
    labelled = sum(catalogue.read(item).by_person for item in had)
    return Forgotten(len(had), labelled, sum(item.trained for item in items), len(samples))
