"""Which samples the buffer keeps. No I/O.

Invariants:

- It is within its caps, and holds no two near-duplicates from one camera.
- Room is made from samples that a pack already holds, oldest first, and then from the largest
  predicted class of the largest camera. So no camera loses a sample while another has more, and
  no class while another of its camera has.
- A class is shared equally by three roles, and in each the lowest scores stay.
"""

from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from edgecdl_runtime.device.settings import MIB, Settings
from edgecdl_runtime.formats.pack import MAIN_CAMERA
from edgecdl_runtime.frames.thumbnails import Gallery, Thumbnail

ROLES = ("typical", "uncertain", "random")
OVERHEAD = 6 * 1024  # bytes beside each image: its thumbnail, and the rest of its last page


@dataclass(frozen=True)
class Claim:
    """What a frame competes with."""

    label: str  # as predicted
    role: str
    score: float
    camera: str = MAIN_CAMERA

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise ValueError(f"there is no role {self.role!r}")

    @property
    def pool(self) -> tuple[str, str]:
        return self.camera, self.label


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
        self._pools: dict[tuple[str, str], dict[str, list[Candidate]]] = defaultdict(
            lambda: {role: [] for role in ROLES}
        )
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)  # by camera and class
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
            pools, counts = self._pools[claim.pool], self._counts[claim.camera]
            pool = pools[claim.role]
            in_largest_camera = counts.total() + 1 >= max(map(Counter.total, self._counts.values()))
            in_largest_class = counts[claim.label] + 1 >= max(counts.values(), default=0)
            in_largest_role = len(pool) + 1 >= max(map(len, pools.values()))
            is_worst = not pool or claim.score >= pool[-1].claim.score
            if in_largest_camera and in_largest_class and in_largest_role and is_worst:
                return False
        return not self._gallery.has(cells, claim.pool)

    def offer(self, sample: Candidate) -> None:
        if sample.size <= self._max_bytes and self.wants(sample.claim, sample.cells):
            self._add(sample)

    def unwritten(self) -> list[Candidate]:
        """Return the samples that still have their images. Cameras and classes take turns."""
        cameras: dict[str, dict[str, list[Candidate]]] = defaultdict(lambda: defaultdict(list))
        for sample in self._places:
            if sample.image is not None:
                cameras[sample.claim.camera][sample.claim.label].append(sample)
        return _in_turn(_in_turn(classes.values()) for classes in cameras.values())

    def _add(self, sample: Candidate) -> None:
        claim = sample.claim
        self._places[sample] = self._gallery.add(sample.cells, claim.pool)
        self.bytes += sample.size
        if sample.packed:
            self._packed.append(sample)
        else:
            insort(self._pools[claim.pool][claim.role], sample, key=lambda kept: kept.claim.score)
            self._counts[claim.camera][claim.label] += 1
        while len(self._places) > self._max_samples or self.bytes > self._max_bytes:
            gone = self._packed.popleft() if self._packed else self._pop_worst(claim)
            self._gallery.remove(self._places.pop(gone))
            self.bytes -= gone.size

    def _pop_worst(self, newest: Claim) -> Candidate:
        """Ties go against the newest sample's own, or others would swap without end."""
        every = self._counts
        camera = max(every, key=lambda name: (every[name].total(), name == newest.camera))
        label = max(every[camera], key=lambda name: (every[camera][name], name == newest.label))
        pools = self._pools[camera, label]
        every[camera][label] -= 1
        return pools[max(pools, key=lambda role: (len(pools[role]), role == newest.role))].pop()


def _in_turn(queues: Iterable[list[Candidate]]) -> list[Candidate]:
    return [sample for sample in chain(*zip_longest(*queues)) if sample]
