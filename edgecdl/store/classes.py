"""List a project's classes, and check an edit of them. Needs no torch."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

from edgecdl.data.listing import Classes
from edgecdl.rounds.history import Edit
from edgecdl.store.layout import Store
from edgecdl_runtime.errors import InputError


@dataclass
class ClassInfo:
    """A class, and its images in the library."""

    name: str
    in_model: bool  # if not, its labels came with a round that was refused or reverted
    labelled: int = 0  # by people
    guard: int = 0  # of those
    model_labelled: int = 0
    domains: list[str] = field(default_factory=list)


def list_classes(store: Store) -> list[ClassInfo]:
    naming = store.naming()
    found = {name: ClassInfo(name, in_model=True) for name in store.class_names()}
    for count in store.library.counts():
        if (reading := naming.read(count.labels)).name is None:
            continue
        info = found.setdefault(reading.name, ClassInfo(reading.name, in_model=False))
        if reading.by_person:
            info.labelled += count.images
        else:
            info.model_labelled += count.images
        if count.role == "guard":
            info.guard += count.images
        if count.domain not in info.domains:
            info.domains.append(count.domain)
    return list(found.values())


def renaming(store: Store, old: str, new: str) -> Edit:
    known = _names(store)
    old, new = _existing(old, known), _spelt(new, known, [old])
    if new in known:
        remedy = "it has that name" if new == old else "use `edgecdl classes merge` to join them"
        raise InputError(f"there is a class {new!r} already; {remedy}")
    return {old: new}


def merging(store: Store, names: Sequence[str], into: str) -> Edit:
    known = _names(store)
    merged = [_existing(name, known) for name in names]
    into = _spelt(into, known, merged)
    if not (edit := {name: into for name in merged if name != into}):
        raise InputError(f"there is nothing to merge into {into!r}; name another class too")
    return dict(edit)


def removal(store: Store, name: str) -> Edit:
    return {_existing(name, _names(store)): None}


def _names(store: Store) -> list[str]:
    store.existing()
    return [info.name for info in list_classes(store)]


def _existing(name: str, known: Sequence[str]) -> str:
    if (name := unicodedata.normalize("NFC", name.strip())) not in known:
        raise InputError(f"there is no class {name!r}; `edgecdl classes` lists them")
    return name


def _spelt(name: str, known: Sequence[str], leaving: Sequence[str]) -> str:
    """Refuse a name that is no name, or that differs only in its spelling from one that stays."""
    return Classes([other for other in known if other not in leaving]).match(name, "the new name")
