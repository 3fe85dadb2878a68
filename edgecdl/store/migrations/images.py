"""Move schema 1's images out of its versions, its label exports and its inbox, into the library.

They stay at the model's size, until they come again larger. Their keys are the same either way.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from edgecdl.data.arrivals import group_in
from edgecdl.data.pictures import Forms, Pictures
from edgecdl.rounds.catalogue import Catalogue, Item, Role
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

_log = logging.getLogger(__name__)
_KEPT_EXPORTS = 20  # the older ones had lost their images

_Tensors = dict[str, NDArray[Any]]


def move_images(store: Path, versions: Versions) -> None:
    library, current = Library(store), versions.current()
    catalogue = library.catalogue(Naming.of(versions.records(), current))
    pictures = Pictures(versions.backbone.image_size, store, library)
    old = [version for version in versions.records() if version.schema_number == 1]
    old.sort(key=lambda version: version.number == current)  # so the current one has the last word
    mover, rewritten = _Mover(catalogue, pictures), []
    for version in old:
        is_whole = not versions.is_pruned(version.number)
        rewritten.append(mover.take_version(version, versions.objects) if is_whole else version)
    asked = list(mover.take_exports(store / "labelling"))
    mover.take_used_samples(store)
    library.save(catalogue, pictures, *asked)

    for version in rewritten:
        versions.rewrite(version.model_copy(update={"schema_number": 2}))
    versions.prune(len(versions.numbers()), ())  # all stay, and the objects with images go
    if (store / "labelling").exists():
        (store / "labelling").rename(store / "labelling.moved")  # so that none is half deleted
    shutil.rmtree(store / "labelling.moved", ignore_errors=True)
    Inbox(store).drop_used()
    Inbox(store).delete(())


class _Mover:
    def __init__(self, catalogue: Catalogue, pictures: Pictures) -> None:
        self._catalogue, self._pictures = catalogue, pictures

    def take_version(self, version: Version, objects: Objects) -> Version:
        """Return its record, with objects that hold only the best predictions on guard images."""
        domains = {}
        for name, key in version.contents.domains.items():
            guard, best = np.empty((2, 0), np.int64)
            with _unless_damaged(f"{name} in version {version.number}"):
                tensors = safetensors.numpy.load(objects.get(key))
                best = tensors["best"]
                guard = np.array(self._take_domain(version, name, tensors), np.int64)[: len(best)]
            domains[name] = objects.put(safetensors.numpy.save({"guard": guard, "best": best}))
        contents = version.contents.model_copy(update={"domains": domains})
        return version.model_copy(update={"contents": contents})

    def _take_domain(self, version: Version, domain: str, tensors: _Tensors) -> list[int]:
        """Return its guard images' keys."""
        items, classes = self._catalogue.items, version.contents.classes
        for key in tensors["trained"].tolist():
            # Another version may have held it out.
            item = items.setdefault(key, Item(key, domain, has_pixels=False))
            self._catalogue.update([key], trained=True, role="replay" if item.labels else "waiting")
        for group in (group_in(domain, name) for name in tensors["guard_groups"].tolist()):
            items[group] = Item(group, domain, group=group, role="guard", has_pixels=False)
        for pixels in tensors["held_back"]:
            if not items[key := self._keep(pixels, domain)].labels:
                self._catalogue.update([key], role="held back")
        rows = zip(tensors["replay"], tensors["replay_labels"], tensors["trusted"], strict=True)
        for pixels, label, by_person in rows:
            given = Label(classes[label], version.number, bool(by_person))
            self._label(self._keep(pixels, domain), domain, given, "replay")
        guard = [self._keep(pixels, domain) for pixels in tensors["guard"]]
        for key, label in zip(guard, tensors["guard_labels"], strict=True):
            self._label(key, domain, Label(classes[label], version.number, True), "guard")
        return guard

    def take_exports(self, folder: Path) -> Iterator[Questions]:
        for place, number in enumerate(numbers_in(folder, ".json")[-_KEPT_EXPORTS:], 1):
            record = json.loads((folder / f"{number}.json").read_bytes())
            with _unless_damaged(f"the label export {record['name']}"):
                tensors = safetensors.numpy.load(Objects(folder / "objects").get(record["tensors"]))
                keys = [self._keep(pixels, record["domain"]) for pixels in tensors["pixels"]]
                for key, is_random in zip(keys, tensors["random"], strict=True):
                    asked = "random" if is_random else "useful"
                    self._catalogue.update([key], asked=asked, export=place)
                yield Questions(record["name"], record["domain"], 0, keys)

    def take_used_samples(self, store: Path) -> None:
        members = Devices(store).members()
        for held in Inbox(store).each():
            if held.used and held.device in members:
                key = self._keep(held.sample.image, members[held.device].domain)
                self._catalogue.update([key], device=held.device, camera=held.sample.camera)

    def _keep(self, picture: bytes | Pixels, domain: str) -> int:
        self._pictures.add(forms := Forms.of(picture, self._pictures.size, keep=True))
        self._catalogue.items.setdefault(forms.key, Item(forms.key, domain))
        self._catalogue.update([forms.key], has_pixels=True)
        return forms.key

    def _label(self, key: int, domain: str, label: Label, role: Role) -> None:
        """A person's label replaces the others. Each version keeps its own model's."""
        labels = self._catalogue.items[key].labels
        if label.by_person:
            labels = (label,)
        elif not any(other.by_person for other in labels):
            labels = tuple(sorted({*labels, label}, key=lambda other: other.version))
        else:
            return
        self._catalogue.update([key], domain=domain, labels=labels, role=role)


@contextmanager
def _unless_damaged(what: str) -> Iterator[None]:
    """One damaged file must not keep the whole project shut."""
    try:
        yield
    except FormatError:
        _log.warning("the images of %s are damaged or missing, and so are left out", what)
