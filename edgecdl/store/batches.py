"""The images that are out for labelling: `store/labelling/`."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from edgecdl.data.duplicates import Lookalikes
from edgecdl.data.sets import Images
from edgecdl.store.objects import Objects
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.records import Key, Series, Stored

KEPT = 20


class _Record(Stored):
    name: str
    domain: str
    tensors: Key


@dataclass(frozen=True)
class Batch:
    domain: str
    images: Images
    random: Tensor  # which were drawn at random, for the guard set


class Batches:
    def __init__(self, store: Path) -> None:
        self._records = Series(store / "labelling", _Record)
        self._objects = Objects(store / "labelling/objects")

    def add(self, batch: Batch) -> str:
        """Return its name. Only the newest few keep their images."""
        name = secrets.token_hex(4)
        key = self._objects.put_tensors({"pixels": batch.images.pixels(), "random": batch.random})
        record = _Record(name=name, domain=batch.domain, tensors=key)
        self._records.put(self._records.next_number(), record)
        self._objects.keep_only({record.tensors for record in self._newest()})
        return name

    def get(self, name: str) -> Batch:
        for record in self._newest():
            if record.name == name:
                return self._load(record)
        raise InputError(
            f"these images ({name}) are not from this project's last {KEPT} `label export`s; give "
            "their folders to `edgecdl learn`"
        )

    def without_random(self, images: Images) -> Images:
        """Leave out what is to become guard images, so that no round trains on it meanwhile."""
        batches = list(map(self._load, self._newest()))
        if not batches:
            return images
        return images[~Lookalikes(images).of(Images.join([b.images[b.random] for b in batches]))]

    def _load(self, record: _Record) -> Batch:
        tensors = self._objects.get_tensors(record.tensors)
        return Batch(record.domain, Images.of(tensors["pixels"]), tensors["random"])

    def _newest(self) -> list[_Record]:
        return list(self._records.items().values())[-KEPT:]
