"""The store of immutable versions, and the pointer to the current one.

A commit writes objects, then the version's record, then the pointer, each whole or not at all.
A version exists once the pointer has reached it, so a killed commit leaves none. Readers need no
lock, and no torch.
"""

from collections.abc import Collection
from pathlib import Path

from edgecdl.model.spec import Backbone
from edgecdl.rounds.history import Accuracy, Contents, Refusal, Round, Version
from edgecdl.store.objects import Objects
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.system.files import remove_partial_files, write_atomically
from edgecdl_runtime.system.records import Key, Series, Stored, schema

ORIGIN = "origin.json"


class Foundation(Stored):
    """What a project starts from. Its schema is that of the store as a whole."""

    schema_number: int = schema(5)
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
        self.objects = Objects(store / "objects")
        origin = store / ORIGIN
        if not (origin.is_file() and self._pointer.is_file()):
            raise InputError(
                f"{store} is missing or incomplete; restore it from a backup, or remove it and "
                "start afresh with `edgecdl init`"
            )
        self.origin = Foundation.read(origin)

    @staticmethod
    def create(store: Path, backbone: Backbone, weights: bytes) -> None:
        origin = Foundation(backbone=backbone, pretrained=Objects(store / "objects").put(weights))
        write_atomically(store / ORIGIN, origin.to_json())
        write_atomically(store / "current.json", _Pointer().to_json())

    @property
    def backbone(self) -> Backbone:
        return self.origin.backbone

    def highest(self) -> int:
        return _Pointer.read(self._pointer).highest

    def numbers(self) -> list[int]:
        highest = self.highest()
        return [number for number in self._records.numbers() if number <= highest]

    def records(self) -> list[Version]:
        highest = self.highest()
        return [version for number, version in self._records.items().items() if number <= highest]

    def current(self) -> int | None:
        return _Pointer.read(self._pointer).current

    def record(self, number: int) -> Version:
        version = self._records.get(number)
        if version is None or number > self.highest():
            raise InputError(f"there is no version {number}; `edgecdl log` lists them")
        return version

    def refusals(self) -> list[Refusal]:
        return list(self._refusals.items().values())

    def refuse(
        self, parent: int | None, made: Round, accuracy: Accuracy, reasons: list[str]
    ) -> Refusal:
        """Record a round whose candidate is dropped. Hold the project's lock."""
        refusal = Refusal(
            parent=parent,
            after=self.highest(),
            round=made,
            guard_accuracy=accuracy,
            reasons=reasons,
        )
        self._refusals.put(self._refusals.next_number(), refusal)
        return refusal

    def history(self) -> list[Version | Refusal]:
        """Return every round in order: not the clock's, which may be wrong."""
        entries: list[Version | Refusal] = [*self.records(), *self.refusals()]
        return sorted(
            entries, key=lambda e: (e.number, 0) if isinstance(e, Version) else (e.after, 1)
        )

    def is_pruned(self, number: int) -> bool:
        return self._pruned(number).exists()

    def whole(self, number: int) -> Version:
        """Return the record of a version that still has its weights."""
        if self.is_pruned(number):
            raise InputError(
                f"version {number} is old, and its weights were pruned; `edgecdl log` shows those "
                "that remain, and memory.versions sets how many do"
            )
        return self.record(number)

    def known(self, number: int) -> tuple[Gmm, ResidualCovariance]:
        """Return how the known images' embeddings lie in a version."""
        contents, get = self.whole(number).contents, self.objects.get
        covariance = ResidualCovariance.from_json(get(contents.covariance), contents.covariance)
        return Gmm.from_json(get(contents.gmm), contents.gmm), covariance

    def commit(
        self, parent: int | None, contents: Contents, made: Round, accuracy: Accuracy
    ) -> Version:
        """Make the next version of stored objects. Hold both of the project's locks.

        It becomes current, unless a person has made another than its parent current.
        """
        version = Version(
            number=self.highest() + 1,
            parent=parent,
            round=made,
            guard_accuracy=accuracy,
            contents=contents,
        )
        self._records.put(version.number, version)
        current = self.current()
        pointer = _Pointer(
            current=version.number if current == parent else current,
            highest=version.number,
        )
        write_atomically(self._pointer, pointer.to_json())
        return version

    def rewrite(self, version: Version) -> None:
        """Replace a record, which only a migration may do."""
        self._records.put(version.number, version)

    def make_current(self, number: int) -> None:
        highest = max(number, self.highest())
        write_atomically(self._pointer, _Pointer(current=number, highest=highest).to_json())

    def prune(self, newest: int, keep: Collection[int | None]) -> None:
        """Delete old versions' objects, and what killed rounds left. Every record stays.

        The first version, the `newest` ones and those in `keep` stay whole.
        """
        whole = [number for number in self.numbers() if not self.is_pruned(number)]
        kept = {*whole[:1], *whole[-newest:], *keep}
        used = {self.origin.pretrained}
        for number in whole:
            if number in kept:
                used |= self.record(number).contents.objects()
            else:
                write_atomically(self._pruned(number), b"")
        self.objects.keep_only(used)
        for folder in (self._records.folder, self._refusals.folder, self._pointer.parent):
            remove_partial_files(folder)

    def _pruned(self, number: int) -> Path:
        return self._records.folder / f"{number}.pruned"
