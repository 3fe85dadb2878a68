"""The library's list of images, in memory: all but their pixels. Needs no torch.

Invariants:

- An image is listed once. A person's label is only ever replaced by a later one of a person.
- An image that was trained on stays marked so, whichever version is current.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from edgecdl.data.arrivals import NO_GROUP, Arrivals, Origin
from edgecdl.rounds.naming import Label, Naming, Reading

OPEN_EXPORTS = 20  # the latest label exports, whose images wait for their answers
TYPICAL = 10  # images nearest to a class's mean: N_b in LDAuCID

Role = Literal[
    "waiting",  # no accepted round has used it, with the label that it has now
    "replay",
    "guard",
    "held back",
]


@dataclass(frozen=True, slots=True)
class Item:
    key: int
    domain: str
    device: str = ""
    camera: str = ""
    group: int = NO_GROUP
    labels: tuple[Label, ...] = ()  # oldest first
    role: Role = "waiting"
    trained: bool = False
    rank: int = TYPICAL  # its place by distance from its class's mean, up to TYPICAL
    asked: Literal["", "useful", "random"] = ""  # why a label export chose it
    export: int = 0  # the last that did
    has_pixels: bool = True  # without them, it is remembered in case it comes again


class Catalogue:
    def __init__(self, items: Iterable[Item], naming: Naming, exports: int) -> None:
        """`items` come oldest first, and `exports` counts the label exports so far."""
        self.items = {item.key: item for item in items}
        self.stored = dict(self.items)  # as the library has them
        self.naming, self.exports = naming, exports

    def __iter__(self) -> Iterator[Item]:
        return iter(list(self.items.values()))

    def read(self, item: Item) -> Reading:
        return self.naming.read(item.labels)

    def is_open(self, item: Item) -> bool:
        """Whether it is a question of a recent export, with no answer yet."""
        recent = item.export > max(self.exports - OPEN_EXPORTS, 0)
        return recent and not self.read(item).by_person

    def update(self, keys: Iterable[int], **changes: Any) -> None:
        for key in keys:
            self.items[key] = replace(self.items[key], **changes)

    def add(self, arrivals: Arrivals, domain: str) -> None:
        """List new images, and note what is new about those that come again."""
        joined = {}  # a group that shares an image with a known one is part of it
        for key in arrivals.keys:
            origin, known = arrivals.origins[key], self.items.get(key) or Item(key, domain)
            if not origin.label and NO_GROUP not in (known.group, origin.group):
                joined[origin.group] = known.group
        for key in arrivals.keys:
            origin, known = arrivals.origins[key], self.items.get(key) or Item(key, domain)
            group = joined.get(origin.group, origin.group)
            keeps_group = group == NO_GROUP or (known.group != NO_GROUP and not origin.label)
            self.items[key] = replace(
                self._labelled(known, origin, domain),
                device=origin.device or known.device,
                camera=origin.camera or known.camera,
                group=known.group if keeps_group else group,
                has_pixels=True,
            )

    def guess(self, names: Iterable[tuple[int, str]], domain: str) -> None:
        """Note a model's labels, by key, and let its images be replayed. People's labels stand."""
        for key, name in names:
            if not self.read(item := self.items[key]).by_person:
                labels = (*item.labels, Label(name, self.naming.version, by_person=False))
                self.items[key] = replace(item, labels=labels, role="replay", domain=domain)

    def drop_guesses_after(self, version: int) -> None:
        """A round that was killed may have left labels of a version that never came to be."""
        for item in self:
            if item.labels and (last := item.labels[-1]).version > version and not last.by_person:
                self.update([item.key], labels=item.labels[:-1])

    def _labelled(self, item: Item, origin: Origin, domain: str) -> Item:
        """A label moves an image to the domain. Without one, it moves only if nothing uses it."""
        reading = self.read(item)
        if not origin.label:
            is_free = not reading.by_person and (item.role != "replay" or reading.name is None)
            return replace(item, domain=domain) if is_free else item
        if reading.by_person and reading.name == origin.label:
            return replace(item, domain=domain)
        given = [label for label in item.labels if label.by_person]
        labels = (*given, Label(origin.label, self.naming.version, by_person=True))
        role: Role = "guard" if item.role == "guard" else "waiting"
        return replace(item, domain=domain, labels=labels, role=role)
