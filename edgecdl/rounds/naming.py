"""What a label is called in a version, given the edits of the classes in between. Needs no torch.

A label is stored as it was given, with the version that was current then. An edit of the classes
is part of a version's record. So it takes effect in one write, and `revert` undoes it.
"""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from edgecdl.rounds.history import Edit, Version
from edgecdl_runtime.errors import InputError


class Label(NamedTuple):
    name: str
    version: int  # that was current when a person gave it, or whose model gave it; 0 for none
    by_person: bool


@dataclass(frozen=True)
class Reading:
    """What an image's labels say. None is for no label, or one of a class that was removed."""

    by_person: bool = False  # whether a person has ever labelled it
    name: str | None = None  # the person's, or else that of the latest model


@dataclass(frozen=True)
class _Step:
    parent: int
    edit: Edit
    renamed: dict[str, str]  # the old name of each class that only changed its name


class Naming:
    """Labels as `version` sees them."""

    def __init__(self, steps: Mapping[int, _Step], version: int) -> None:
        self.version, self._steps = version, steps
        self.lineage = []  # the first version, and on to this one
        while version:
            self.lineage.append(version)
            version = steps[version].parent
        self.lineage.reverse()
        self._readings: dict[tuple[Label, ...], Reading] = {}

    @classmethod
    def of(cls, versions: Iterable[Version], current: int | None) -> "Naming":
        records, steps = {version.number: version for version in versions}, {}
        for number, version in records.items():
            edit, targets = version.round.edit, list(version.round.edit.values())
            before = records[version.parent].contents.classes if version.parent else []
            staying = set(before) - edit.keys()
            renamed = {
                new: old
                for old, new in edit.items()
                if new and new not in staying and targets.count(new) == 1
            }
            steps[number] = _Step(version.parent or 0, edit, renamed)
        return cls(steps, current or 0)

    def child(self, number: int, edit: Edit) -> "Naming":
        """Return the naming of a version that is being made from this one."""
        return Naming({**self._steps, number: _Step(self.version, edit, {})}, number)

    def read(self, labels: tuple[Label, ...]) -> Reading:
        """A model's label counts only for its own version and those that descend from it."""
        if labels not in self._readings:
            given = [self.name(label) for label in labels if label.by_person]
            guessed = [label for label in labels if label.version in self.lineage]
            if given:
                reading = Reading(by_person=True, name=given[-1])
            else:
                reading = Reading(name=self.name(guessed[-1]) if guessed else None)
            self._readings[labels] = reading
        return self._readings[labels]

    def name(self, label: Label) -> str | None:
        """Go back from the label's version to an ancestor of this one, and then forward."""
        name, version = label.name, label.version
        while version in self._steps and version not in self.lineage:
            step = self._steps[version]
            name, version = step.renamed.get(name, name), step.parent
        for later in (number for number in self.lineage if number > version):
            if (edited := self._steps[later].edit.get(name, name)) is None:
                return None
            name = edited
        return name


def domain_name(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise InputError(f"the domain name {name!r} is empty or has control characters; change it")
    return unicodedata.normalize("NFC", name.strip())
