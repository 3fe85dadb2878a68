"""Move schema 1's images out of its versions, its label exports and its inbox, into the library.

They stay at the model's size, until they come again larger. Their keys are the same either way.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from edgecdl.data.arrivals import group_in
from edgecdl.data.pictures import Forms, Pictures
from edgecdl.rounds.catalogue import Catalogue, Item
from edgecdl.rounds.history import Version
from edgecdl.rounds.naming import Label, Naming
from edgecdl.store.devices import Devices
from edgecdl.store.inbox import Inbox
from edgecdl.store.library import Library, Questions
from edgecdl.store.objects import Objects
from edgecdl.store.versions import Versions
from edgecdl_runtime.errors import FormatError
from edgecdl_runtime.frames.images import Pixels
from edgecdl_runtime.system.files import numbers_in
from edgecdl_runtime.system.records import Key, Stored

_log = logging.getLogger(__name__)
_KEPT_EXPORTS = 20  # the older ones had lost their images

_Tensors = dict[str, NDArray[Any]]


class _Export(Stored):
    name: str
    domain: str
    tensors: Key


def move_images(store: Path, versions: Versions) -> None:
    library, current = Library(store), versions.current()
    catalogue = library.catalogue(Naming.of(versions.records(), current))
    pictures = Pictures(versions.backbone.image_size, store, library)
    old = [version for version in versions.records() if version.schema_number == 1]
    old.sort(key=lambda version: (version.number == current, version.number), reverse=True)
    mover = _Mover(catalogue, pictures, versions.objects)
    new = [v if versions.is_pruned(v.number) else mover.take_version(v) for v in old]
    asked = list(mover.take_exports(store / "labelling", current or 0))
    mover.take_samples(store)
    library.save(catalogue, pictures, *asked)

    for version in new:
        versions.rewrite(version.model_copy(update={"schema_number": 2}))
    versions.prune(len(versions.numbers()), ())  # all stay, and the objects with images go
    if (store / "labelling").exists():
        (store / "labelling").rename(store / "labelling.moved")  # so that none is half deleted
    shutil.rmtree(store / "labelling.moved", ignore_errors=True)
    Inbox(store).drop_used()
    Inbox(store).database.compact()


class _Mover:
    """The first label that it is given stands, so the current version comes first."""

    def __init__(self, catalogue: Catalogue, pictures: Pictures, objects: Objects) -> None:
        self._catalogue, self._pictures, self._objects = catalogue, pictures, objects
        self._items = catalogue.items

    def take_version(self, version: Version) -> Version:
        """Return its record, with objects that hold only the best predictions on guard images."""
        domains = {}
        for name, key in version.contents.domains.items():
            guard, best = np.empty((2, 0), np.int64)
            with _unless_damaged(f"{name} in version {version.number}"):
                tensors = safetensors.numpy.load(self._objects.get(key))
                best = tensors["best"]
                guard = np.array(self._take_domain(version, name, tensors), np.int64)[: len(best)]
            domains[name] = self._objects.put(
                safetensors.numpy.save({"guard": guard, "best": best})
            )
        contents = version.contents.model_copy(update={"domains": domains})
        return version.model_copy(update={"contents": contents})

    def _take_domain(self, version: Version, domain: str, tensors: _Tensors) -> list[int]:
        """Return its guard images' keys."""
        guard, replay, held = (
            [self._keep(pixels, domain) for pixels in tensors[part]]
            for part in ("guard", "replay", "held_back")
        )
        labels = [*tensors["guard_labels"], *tensors["replay_labels"]]
        by_person = [True] * len(guard) + tensors["trusted"].tolist()
        given = {
            key: Label(version.contents.classes[label], version.number, person)
            for key, label, person in zip([*guard, *replay], labels, by_person, strict=True)
        }
        self._take_labels(version.number, domain, given, set(guard))
        for key in tensors["trained"].tolist():
            self._items.setdefault(key, Item(key, domain, has_pixels=False))
            self._catalogue.update([key], trained=True)
        if version.number == self._catalogue.naming.version:
            self._catalogue.update((k for k in held if not self._items[k].labels), role="held back")
            # Schema 1 knew the guard groups, but not their members. An empty item stands for each.
            for group in (group_in(domain, name) for name in tensors["guard_groups"].tolist()):
                self._items[group] = Item(
                    group, domain, group=group, role="guard", has_pixels=False
                )
        return guard

    def _take_labels(
        self, version: int, domain: str, given: dict[int, Label], guard: set[int]
    ) -> None:
        """Only the current version's labels are known to stand.

        Users took labels back by correcting them, or with `revert`. So people's labels that only
        other versions have wait, as a refused round's do, unless most of their class was corrected.
        """
        theirs = {key: label for key, label in given.items() if label.by_person}
        readings = {key: self._catalogue.read(self._items[key]) for key in given}
        corrected: Counter[str] = Counter()  # a class's changed labels, less its confirmed ones
        for key in (key for key in theirs if readings[key].by_person):
            corrected[theirs[key].name] += 1 if readings[key].name != theirs[key].name else -1
        new = [k for k in theirs if not readings[k].by_person and corrected[theirs[k].name] <= 0]
        is_current = version == self._catalogue.naming.version
        if new and not is_current:
            _log.warning(
                "%d labels of %s are in version %d, but not in the current one. They join that "
                "domain's next labelled round; if they are wrong, correct or `forget` them",
                *(len(new), domain, version),
            )
        for key in new:
            role = "waiting" if not is_current else "guard" if key in guard else "replay"
            self._catalogue.update([key], domain=domain, labels=(theirs[key],), role=role)
        for key in (key for key in given.keys() - theirs.keys() if not readings[key].by_person):
            labels = sorted({*self._items[key].labels, given[key]}, key=attrgetter("version"))
            self._catalogue.update([key], labels=tuple(labels), role="replay")

    def take_exports(self, folder: Path, version: int) -> Iterator[Questions]:
        for place, number in enumerate(numbers_in(folder, ".json")[-_KEPT_EXPORTS:], 1):
            with _unless_damaged(f"label export {number}"):
                record = _Export.read(folder / f"{number}.json")
                tensors = safetensors.numpy.load(Objects(folder / "objects").get(record.tensors))
                keys = [self._keep(pixels, record.domain) for pixels in tensors["pixels"]]
                for key, is_random in zip(keys, tensors["random"], strict=True):
                    asked = "random" if is_random else "useful"
                    self._catalogue.update([key], asked=asked, export=place)
                yield Questions(record.name, record.domain, version, keys)

    def take_samples(self, store: Path) -> None:
        """Move those that rounds have used. Any sample tells which device an image came from."""
        members, size = Devices(store).members(), self._pictures.size
        for held in Inbox(store).each():
            if held.used and held.device in members:
                key = self._keep(held.sample.image, members[held.device].domain)
            else:
                key = Forms.of(held.sample.image, size, keep=False).key
            if key in self._items:
                self._catalogue.update([key], device=held.device, camera=held.sample.camera)

    def _keep(self, picture: bytes | Pixels, domain: str) -> int:
        self._pictures.add(forms := Forms.of(picture, self._pictures.size, keep=True))
        self._items.setdefault(forms.key, Item(forms.key, domain))
        self._catalogue.update([forms.key], has_pixels=True)
        return forms.key


@contextmanager
def _unless_damaged(what: str) -> Iterator[None]:
    """One damaged file must not keep the whole project shut."""
    try:
        yield
    except FormatError:
        _log.warning("the images of %s are damaged or missing, and so are left out", what)
