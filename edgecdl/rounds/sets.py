"""The sets that a round takes from the library: guard, held-back and replay images."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import torch
from torch import Tensor

from edgecdl.config import Memory
from edgecdl.data.arrivals import NO_GROUP
from edgecdl.data.duplicates import Lookalikes, copies, one_of_each
from edgecdl.data.pictures import Pictures
from edgecdl.data.sets import Images, Labelled
from edgecdl.model.head import Head
from edgecdl.model.inference import classify
from edgecdl.model.student import Model
from edgecdl.rounds.caps import by_worth
from edgecdl.rounds.catalogue import Catalogue, Item, Role

_FEWEST_DRAWN = 25  # of a class in a domain, however many there are: its Gaussian needs them


@dataclass(frozen=True)
class Replay:
    data: Labelled
    by_person: Tensor
    domains: list[str]  # of each image

    def of(self, domain: str) -> Tensor:
        return torch.tensor([own == domain for own in self.domains], dtype=torch.bool)

    def weights(self) -> Tensor:
        """Return how often each image is to be drawn.

        People's labels fill half of a batch, or each unlabelled domain would dilute them further.
        Within each half, a class of a domain is drawn by the square root of its size: a small one
        does not drown, and a few stray images do not rule.
        """
        cells = list(
            zip(self.domains, self.data.labels.tolist(), self.by_person.tolist(), strict=True)
        )
        sizes = Counter(cells)
        weights = torch.tensor([sizes[cell] ** -0.5 for cell in cells])
        for half in (self.by_person, ~self.by_person):
            weights[half] /= weights[half].sum()
        return weights


@dataclass(frozen=True)
class Sets:
    """The library as one model sees it. Images of a class that its head lacks are left out."""

    catalogue: Catalogue
    pictures: Pictures
    model: Model

    @property
    def head(self) -> Head:
        return self.model.head

    def copies(self, images: Images, others: Images) -> Tensor:
        """Return which `images` are near-duplicates of `others`, in the model's eyes too."""
        return copies(images, others, partial(classify, self.model))

    def distinct(self, images: Images) -> Images:
        return images[one_of_each(images, partial(classify, self.model))]

    def images(self, items: Iterable[Item]) -> Images:
        return Images.at(self.pictures, (item.key for item in items if item.has_pixels))

    def items(self, images: Images) -> list[Item]:
        return [self.catalogue.items[key] for key in images.keys.tolist()]

    def groups(self, images: Images) -> Tensor:
        return torch.tensor([item.group for item in self.items(images)], dtype=torch.long)

    def by_person(self, images: Images) -> Tensor:
        """Return which of the images a person has labelled."""
        found = [self.catalogue.read(item).by_person for item in self.items(images)]
        return torch.tensor(found, dtype=torch.bool)

    def labelled(self, items: Iterable[Item]) -> Labelled:
        index = {name: number for number, name in enumerate(self.head.classes)}
        usable = self._usable(items)
        labels = [index[str(self.catalogue.read(item).name)] for item in usable]
        return Labelled(self.images(usable), torch.tensor(labels, dtype=torch.long))

    def guard(self) -> Labelled:
        return self.labelled(self._having("guard"))

    def guards(self) -> dict[str, Labelled]:
        """Return the guard set of each domain that has one."""
        found = _by_domain(self._usable(self._having("guard")))
        return {domain: self.labelled(items) for domain, items in found.items()}

    def held_out(self, domains: Iterable[str]) -> dict[str, Images]:
        """Return each domain's guard images, and then its held-back ones."""
        found = _by_domain([*self._usable(self._having("guard")), *self._having("held back")])
        return {domain: self.images(found.get(domain, ())) for domain in domains}

    def answers(self, domain: str) -> Labelled:
        """Return the domain's answers that may be trained on, oldest first."""
        return self.labelled(item for item in self._taught() if _is_answer(item, domain))

    def examples(self, domain: str, most: int) -> Labelled:
        """Return some of people's labels for each class of each domain, the same ones each time.

        The answers of `domain` are left out: they are to correct what the examples suggest.
        """
        items = sorted(self._taught(), key=lambda item: item.key)
        known = (
            item
            for item in self._usable(items)
            if item.role == "replay" and not _is_answer(item, domain)
        )
        cells = defaultdict(list)
        for item in known:
            cells[item.domain, self.catalogue.read(item).name].append(item)
        return self.labelled(item for cell in cells.values() for item in cell[:most])

    def replay(self, config: Memory, seed: str = "", without: Collection[int] = ()) -> Replay:
        """Draw a replay set from the whole library, evenly over its domains and classes.

        A round's own images are left out. If they are more than the config's number, it draws as
        many as those.
        """
        barred = self._reserved_groups()
        usable = [item for item in self._usable(self._having("replay")) if item.group not in barred]
        cells = by_worth(self.catalogue, (item for item in usable if item.key not in without))
        each = max(max(config.replay_images, len(without)) // max(len(cells), 1), _FEWEST_DRAWN)
        random, drawn = Random(seed), []
        for cell in sorted(cells, key=str):
            allowed = sorted(cells[cell][: config.replay_per_class], key=lambda item: item.key)
            random.shuffle(allowed)
            drawn += sorted(allowed, key=lambda item: not self.catalogue.read(item).by_person)[
                :each
            ]
        data = self.labelled(drawn)
        return Replay(data, self.by_person(data.images), [item.domain for item in drawn])

    def reserved(self, data: Images | Labelled) -> Tensor:
        """Return which images no round may train on.

        Those are the guard images, the open questions that are to become guard images, the groups
        of both, and their near-duplicates. A labelled image is a near-duplicate only of a guard
        image with the same label.
        """
        if isinstance(data, Labelled):
            images, alike = data.images, Lookalikes(data).of(self.guard())
        else:
            images, alike = data, self.copies(data, self.images(self._reserved()))
        own = images.among(self.images(self._reserved()))
        return own | alike | self._in_groups(images, self._reserved_groups())

    def trained_on(self, images: Images) -> Tensor:
        """Return which images any round has trained on, or on their group or a near-duplicate."""
        trained = [item for item in self.catalogue if item.trained]
        found = torch.tensor([item.trained for item in self.items(images)], dtype=torch.bool)
        found |= self._in_groups(images, {item.group for item in trained} - {NO_GROUP})
        if not found.all():
            found[~found] = self.copies(images[~found], self.images(trained))
        return found

    def _taught(self) -> list[Item]:
        barred = self._reserved_groups()
        free = (
            item for item in self.catalogue if item.role != "guard" and item.group not in barred
        )
        return [item for item in free if self.catalogue.read(item).by_person]

    def _having(self, role: Role) -> list[Item]:
        return [item for item in self.catalogue if item.role == role]

    def _usable(self, items: Iterable[Item]) -> list[Item]:
        known = set(self.head.classes)
        return [i for i in items if i.has_pixels and self.catalogue.read(i).name in known]

    def _reserved(self) -> list[Item]:
        checks = [i for i in self.catalogue if i.asked == "random" and self.catalogue.is_open(i)]
        return [*self._having("guard"), *checks]

    def _reserved_groups(self) -> set[int]:
        return {item.group for item in self._reserved()} - {NO_GROUP}

    def _in_groups(self, images: Images, groups: Collection[int]) -> Tensor:
        return torch.tensor([item.group in groups for item in self.items(images)], dtype=torch.bool)


def _is_answer(item: Item, domain: str) -> bool:
    return bool(item.asked) and item.domain == domain


def _by_domain(items: Sequence[Item]) -> dict[str, list[Item]]:
    found = defaultdict(list)
    for item in items:
        found[item.domain].append(item)
    return found
