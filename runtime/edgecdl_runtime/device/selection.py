"""Which samples the buffer keeps. No I/O.

Invariants:

- It is within its caps, and holds no two near-duplicates.
- Room is made from samples that a pack already holds, oldest first, and then from the largest
  predicted class. So no class loses a sample while another has more.
- A class is shared equally by three roles, and in each the lowest scores stay.
"""

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from edgecdl_runtime.device.settings import MIB, Settings
from edgecdl_runtime.frames.thumbnails import Gallery, Thumbnail

ROLES = ("typical", "uncertain", "random")
OVERHEAD = 6 * 1024  # bytes beside each image: its thumbnail, and the rest of its last page


@dataclass(frozen=True)
class Claim:
    """What a frame competes with."""

    label: str  # as predicted
    role: str
    score: float

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise ValueError(f"there is no role {self.role!r}")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A sample, with what it competes by."""

    key: bytes  # the image's SHA-256
    claim: Claim
    model: str
    cells: Thumbnail = field(repr=False)
    size: int  # with the overhead
    visit: str | None = None
    packed: bool = False
    image: bytes | None = field(default=None, repr=False)  # until it is written


class Selection:
    def __init__(self, settings: Settings, samples: Iterable[Candidate] = ()) -> None:
        """Start from `samples`, oldest first, which are not near-duplicates of each other."""
        self._max_samples, self._max_bytes = settings.max_samples, settings.max_mib * MIB
        self._gallery = Gallery(settings.max_samples + 1)
        self._places: dict[Candidate, int] = {}
        self._packed: deque[Candidate] = deque()
        self._pools: dict[str, dict[str, list[Candidate]]] = defaultdict(
            lambda: {role: [] for role in ROLES}
        )
        self._counts: dict[str, int] = defaultdict(int)
        self.bytes = 0
        for sample in samples:
            self._add(sample)

    @property
    def samples(self) -> list[Candidate]:
        return list(self._places)

    def wants(self, claim: Claim, cells: Thumbnail) -> bool:
        """Whether a frame would be kept, if it were of the usual size."""
        count = len(self._places)
        full = count >= self._max_samples or self.bytes * (1 + 1 / max(count, 1)) > self._max_bytes
        if full and not self._packed:
            pools = self._pools[claim.label]
            pool = pools[claim.role]
            in_largest_class = self._counts[claim.label] + 1 >= max(self._counts.values())
            in_largest_role = len(pool) + 1 >= max(map(len, pools.values()))
            is_worst = not pool or claim.score >= pool[-1].claim.score
            if in_largest_class and in_largest_role and is_worst:
                return False
        return not self._gallery.has(cells, claim.label)

    def offer(self, sample: Candidate) -> None:
        if sample.size <= self._max_bytes and self.wants(sample.claim, sample.cells):
            self._add(sample)

    def unwritten(self) -> list[Candidate]:
        """Return the samples that still have their images, with the classes taking turns."""
        classes: dict[str, list[Candidate]] = defaultdict(list)
        for sample in self._places:
            if sample.image is not None:
                classes[sample.claim.label].append(sample)
        return [sample for sample in chain(*zip_longest(*classes.values())) if sample]

    def _add(self, sample: Candidate) -> None:
        claim = sample.claim
        self._places[sample] = self._gallery.add(sample.cells, claim.label)
        self.bytes += sample.size
        if sample.packed:
            self._packed.append(sample)
        else:
            insort(self._pools[claim.label][claim.role], sample, key=lambda kept: kept.claim.score)
            self._counts[claim.label] += 1
        while len(self._places) > self._max_samples or self.bytes > self._max_bytes:
            gone = self._packed.popleft() if self._packed else self._pop_worst(claim)
            self._gallery.remove(self._places.pop(gone))
            self.bytes -= gone.size

    def _pop_worst(self, newest: Claim) -> Candidate:
        """Ties go against the newest sample's class and role, or others would swap without end."""
        label = max(self._counts, key=lambda name: (self._counts[name], name == newest.label))
        pools = self._pools[label]
        self._counts[label] -= 1
        return pools[max(pools, key=lambda role: (len(pools[role]), role == newest.role))].pop()
