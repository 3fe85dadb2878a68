"""Which images go when the library is over its caps. No I/O, and no torch.

Invariants:

- Guard images, held-back images and open questions never go.
- People's labels go last. Their images are still remembered, so they are not asked about again.
- Otherwise the largest class of any domain gives way first, and in it the images that no round
  has used, then the least typical, then the oldest.
"""

from collections import defaultdict
from collections.abc import Iterable

from edgecdl.config import Memory
from edgecdl.rounds.catalogue import Catalogue, Item

Cell = tuple[str, str | None]  # a domain, and a class; None for the images that are not replayed


def by_worth(catalogue: Catalogue, items: Iterable[Item]) -> dict[Cell, list[Item]]:
    """Group items, which come oldest first, by domain and class, with the best to keep first."""
    cells = defaultdict(list)
    for item in reversed(list(items)):
        cells[item.domain, catalogue.read(item).name].append(item)
    for members in cells.values():
        members.sort(
            key=lambda item: (not catalogue.read(item).by_person, not item.in_use, item.rank)
        )
    return cells


def trim(catalogue: Catalogue, config: Memory) -> int:
    """Drop the images beyond the caps. Return how many of them a person had labelled."""
    kept = [item for item in catalogue if item.has_pixels]
    if len(kept) <= min(config.replay_per_class, config.library_images):
        return 0
    loose = [i for i in kept if i.role in ("waiting", "replay") and not catalogue.is_open(i)]
    placed = [pair for cell in by_worth(catalogue, loose).values() for pair in enumerate(cell)]
    within = [pair for pair in placed if pair[0] < config.replay_per_class]
    within.sort(key=lambda pair: (not catalogue.read(pair[1]).by_person, pair[0]))
    room = max(config.library_images - (len(kept) - len(loose)), 0)
    staying = {item.key for _, item in within[:room]}
    going = [item for item in loose if item.key not in staying]
    catalogue.update((item.key for item in going), has_pixels=False)
    _forget_oldest(catalogue, max(config.library_images, Memory().library_images))
    return sum(catalogue.read(item).by_person for item in going)


def _forget_oldest(catalogue: Catalogue, most: int) -> None:
    """An image with no pixels and no person's label is remembered only if it was trained on."""
    bare = [i for i in catalogue if not i.has_pixels and not catalogue.read(i).by_person]
    remembered = {item.key for item in [item for item in bare if item.trained][-most:]}
    for item in bare:
        if item.key not in remembered and item.role != "guard":
            del catalogue.items[item.key]
