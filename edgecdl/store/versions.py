"""The store of immutable versions, and the pointer to the current one.

A commit writes objects, then the version's record, then the pointer, each whole or not at all.
A version exists once the pointer has reached it, so a killed commit leaves none. Readers need no
lock.
"""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from edgecdl.data.sets import Images, Labelled
from edgecdl.methods.jobs import Expert
from edgecdl.model.backbone import Backbone, Weights
from edgecdl.model.head import Head
from edgecdl.model.student import Model
from edgecdl.rounds.history import Accuracy, Contents, Refusal, Round, Version
from edgecdl.rounds.state import Domain, State
from edgecdl.store.objects import Objects
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.system.files import remove_partial_files, write_atomically
from edgecdl_runtime.system.records import Key, Series, Stored

_VECTOR = "task_vector."


class _Origin(Stored):
    backbone: Backbone
    pretrained: Key


class _Pointer(Stored):
    current: int | None = None
    highest: int = 0


class Versions:
    def __init__(self, store: Path) -> None:
        self._records = Series(store / "versions", Version)
        self._refusals = Series(store / "refusals", Refusal)
        self._pointer = store / "current.json"
        self._objects = Objects(store / "objects")
        origin = store / "origin.json"
        if not (origin.is_file() and self._pointer.is_file()):
            raise InputError(
                f"{store} is missing or incomplete; restore it from a backup, or remove it and "
                "start afresh with `edgecdl init`"
            )
        self._origin = _Origin.read(origin)

    @staticmethod
    def create(store: Path, backbone: Backbone, weights: Weights) -> None:
        pretrained = Objects(store / "objects").put_tensors(weights)
        origin = _Origin(backbone=backbone, pretrained=pretrained)
        write_atomically(store / "origin.json", origin.to_json())
        write_atomically(store / "current.json", _Pointer().to_json())

    @property
    def backbone(self) -> Backbone:
        return self._origin.backbone

    def pretrained(self) -> Weights:
        return self._objects.get_tensors(self._origin.pretrained)

    def numbers(self) -> list[int]:
        highest = _Pointer.read(self._pointer).highest
        return [number for number in self._records.numbers() if number <= highest]

    def current(self) -> int | None:
        return _Pointer.read(self._pointer).current

    def record(self, number: int) -> Version:
        version = self._records.get(number)
        if version is None or number > _Pointer.read(self._pointer).highest:
            raise InputError(f"there is no version {number}; `edgecdl log` lists them")
        return version

    def refusals(self) -> list[Refusal]:
        return list(self._refusals.items().values())

    def refuse(self, made: Round, accuracy: Accuracy, reasons: list[str]) -> Refusal:
        """Record a round whose candidate is dropped. Hold the project's lock."""
        pointer = _Pointer.read(self._pointer)
        refusal = Refusal(
            parent=pointer.current,
            after=pointer.highest,
            round=made,
            guard_accuracy=accuracy,
            reasons=reasons,
        )
        self._refusals.put(self._refusals.next_number(), refusal)
        return refusal

    def history(self) -> list[Version | Refusal]:
        """Return every round in order: not the clock's, which may be wrong."""
        entries: list[Version | Refusal] = [*map(self.record, self.numbers()), *self.refusals()]
        return sorted(
            entries, key=lambda e: (e.number, 0) if isinstance(e, Version) else (e.after, 1)
        )

    def is_pruned(self, number: int) -> bool:
        return self._pruned(number).exists()

    def load(self, number: int | None) -> State:
        """Return a version's state; for None, the state before any round."""
        if number is None:
            return State(Model(self.backbone, self.pretrained()))
        if self.is_pruned(number):
            raise InputError(
                f"version {number} is old, and its weights were pruned; `edgecdl log` shows those "
                "that remain, and memory.versions sets how many do"
            )
        contents, tensors = self.record(number).contents, self._objects.get_tensors
        head = Head(self.backbone.width, contents.classes, contents.blocks)
        head.load_state_dict(tensors(contents.head))
        return State(
            model=Model(self.backbone, tensors(contents.backbone), head),
            domains={name: _to_domain(tensors(key)) for name, key in contents.domains.items()},
            experts={name: _to_expert(tensors(key)) for name, key in contents.experts.items()},
            gmm=Gmm.from_json(self._objects.get(contents.gmm), contents.gmm),
            covariance=ResidualCovariance.from_json(
                self._objects.get(contents.covariance), contents.covariance
            ),
            unknown_above=contents.unknown_above,
        )

    def commit(self, state: State, made: Round, accuracy: Accuracy) -> Version:
        """Store `state` as the next version and make it current. Hold the project's lock."""
        put, (gmm, covariance) = self._objects.put_tensors, state.known()
        contents = Contents(
            classes=state.model.head.classes,
            blocks=state.model.head.blocks,
            unknown_above=state.unknown_above,
            backbone=put(state.model.backbone.state_dict()),
            head=put(state.model.head.state_dict()),
            gmm=self._objects.put(gmm.to_json()),
            covariance=self._objects.put(covariance.to_json()),
            domains={name: put(_from_domain(domain)) for name, domain in state.domains.items()},
            experts={name: put(_from_expert(expert)) for name, expert in state.experts.items()},
        )
        version = Version(
            number=_Pointer.read(self._pointer).highest + 1,
            parent=self.current(),
            round=made,
            guard_accuracy=accuracy,
            contents=contents,
        )
        self._records.put(version.number, version)
        self.make_current(version.number)
        return version

    def make_current(self, number: int) -> None:
        highest = max(number, _Pointer.read(self._pointer).highest)
        write_atomically(self._pointer, _Pointer(current=number, highest=highest).to_json())

    def prune(self, newest: int, keep: Collection[int | None]) -> None:
        """Delete old versions' objects, and what killed rounds left. Every record stays.

        The first version, the `newest` ones and those in `keep` stay whole.
        """
        whole = [number for number in self.numbers() if not self.is_pruned(number)]
        kept = {whole[0], *whole[-newest:], *keep}
        used = {self._origin.pretrained}
        for number in whole:
            if number in kept:
                used |= self.record(number).contents.objects()
            else:
                write_atomically(self._pruned(number), b"")
        self._objects.keep_only(used)
        for folder in (self._records.folder, self._refusals.folder, self._pointer.parent):
            remove_partial_files(folder)

    def _pruned(self, number: int) -> Path:
        return self._records.folder / f"{number}.pruned"


def _from_domain(domain: Domain) -> dict[str, Tensor]:
    return {
        "replay": domain.replay.images.pixels(),
        "replay_labels": domain.replay.labels,
        "trusted": domain.trusted,
        "guard": domain.guard.images.pixels(),
        "guard_labels": domain.guard.labels,
        "guard_groups": domain.guard_groups,
        "held_back": domain.held_back.pixels(),
        "trained": domain.trained,
        "best": domain.best,
    }


def _to_domain(tensors: dict[str, Tensor]) -> Domain:
    return Domain(
        replay=Labelled(Images.of(tensors["replay"]), tensors["replay_labels"]),
        trusted=tensors["trusted"],
        guard=Labelled(Images.of(tensors["guard"]), tensors["guard_labels"]),
        held_back=Images.of(tensors["held_back"]),
        guard_groups=tensors["guard_groups"],
        trained=tensors["trained"],
        best=tensors["best"],
    )


def _from_expert(expert: Expert) -> dict[str, Tensor]:
    return {
        "labels": expert.labels,
        "centres": expert.centres,
        "images": torch.tensor(expert.images),
        **{_VECTOR + name: tensor for name, tensor in expert.task_vector.items()},
    }


def _to_expert(tensors: dict[str, Tensor]) -> Expert:
    vector = {name[len(_VECTOR) :]: tensors[name] for name in tensors if name.startswith(_VECTOR)}
    return Expert(vector, tensors["labels"], tensors["centres"], int(tensors["images"]))
