"""The library's list of images, in memory: all but their pixels. Needs no torch.

Invariants:

- An image is listed once. A person's label is only ever replaced by a later one of a person.
- An image keeps the first group that it is given.
- An image that was trained on stays marked so, whichever version is current.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from edgecdl.data.arrivals import NO_GROUP, Arrivals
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
    labels: tuple[Label, ...] = ()  # a person's, or else those of models, oldest first
    role: Role = "waiting"
    trained: bool = False
    rank: int = TYPICAL  # its place by distance from its class's mean, up to TYPICAL
    asked: Literal["", "useful", "random"] = ""  # why a label export chose it
    export: int = 0  # the last that did
    has_pixels: bool = True  # without them, it is remembered in case it comes again
    taught: int = 0  # the version whose round put a person's label of it to use; 0 if unknown

    @property
    def in_use(self) -> bool:
        """Whether rounds rely on its label."""
        return self.role in ("replay", "guard")


class Catalogue:
    def __init__(self, items: Iterable[Item], naming: Naming, exports: int) -> None:
        """`items` come oldest first, and `exports` counts the label exports so far."""
        self.items = {item.key: item for item in items}
        self.stored = dict(self.items)  # as the library has them
        self.naming, self.exports = naming, exports
        self.unpublished: set[int] = set()  # versions whose labels a cycle's round must not use

    def __iter__(self) -> Iterator[Item]:
        return iter(list(self.items.values()))

    def read(self, item: Item) -> Reading:
        """Answers are about a site, and no experiment, so they count whatever became of a round."""
        if item.taught in self.unpublished and not item.asked:
            return Reading(by_person=True)
        return self.naming.read(item.labels)

    def note_taught(self) -> None:
        """Mark the people's labels that the version in the making has put to use."""
        for item in (item for item in self if item.in_use and self.read(item).by_person):
            before = self.stored.get(item.key)
            if not (before and before.in_use and before.labels == item.labels):
                self.update([item.key], taught=self.naming.version)

    def is_open(self, item: Item) -> bool:
        """Whether it is a question of a recent export, with no answer yet."""
        recent = item.export > max(self.exports - OPEN_EXPORTS, 0)
        return recent and not self.read(item).by_person

    def update(self, keys: Iterable[int], **changes: Any) -> None:
        for key in keys:
            self.items[key] = replace(self.items[key], **changes)

    def add(self, arrivals: Arrivals, domain: str) -> None:
        """List new images, and note what is new about those that come again."""
        joined = self._joined_groups(arrivals)
        for key in arrivals.keys:
            origin, known = arrivals.origins[key], self.items.get(key) or Item(key, domain)
            item = self._labelled(known, origin.label) if origin.label else known
            has_label = self.read(known).by_person or self.read(known).name is not None
            new_group = joined.get(origin.group, origin.group)
            self.items[key] = replace(
                item,
                domain=domain if origin.label or not has_label else known.domain,
                device=origin.device or known.device,
                camera=origin.camera or known.camera,
                group=new_group if known.group == NO_GROUP else known.group,
                has_pixels=True,
            )

    def restore_those_in_use(self) -> None:
        """Take back a refused round's changes to people's labels that rounds rely on."""
        for before in self.stored.values():
            item = self.items[before.key]
            is_changed = (item.labels, item.domain) != (before.labels, before.domain)
            if is_changed and before.in_use and self.read(before).by_person:
                self.update(
                    [item.key], labels=before.labels, role=before.role, domain=before.domain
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

    def _labelled(self, item: Item, name: str) -> Item:
        """An image with another label than before waits for a round to accept it."""
        reading = self.read(item)
        if reading.by_person and reading.name == name:
            return item
        stays = item.role == "guard" or reading.name == name
        labels = (Label(name, self.naming.version, by_person=True),)
        return replace(item, labels=labels, role=item.role if stays else "waiting")

    def _joined_groups(self, arrivals: Arrivals) -> dict[int, int]:
        """Return, for each group that shares an image with known ones, the one that it joins.

        A group that is held out comes before any other.
        """
        again = [self.items[key] for key in arrivals.keys if key in self.items]
        again.sort(key=lambda item: item.role == "guard" or item.asked == "random")
        pairs = ((arrivals.origins[item.key].group, item.group) for item in again)
        return {new: known for new, known in pairs if NO_GROUP not in (new, known)}
