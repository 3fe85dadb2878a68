"""The images that come to a round, with where each is from. Needs no torch."""

from dataclasses import dataclass, field

from edgecdl.data.pictures import Pictures, fingerprint
from edgecdl_runtime.statistics.summary import Statistics

NO_GROUP = -1

Feed = tuple[str, str]  # a device, and a camera of it


@dataclass(frozen=True)
class Origin:
    """What is known of an image beside its pixels. Empty text is for what is not."""

    device: str = ""
    camera: str = ""
    group: int = NO_GROUP
    label: str = ""  # a person's

    @property
    def feed(self) -> Feed:
        return self.device, self.camera


@dataclass(frozen=True)
class Arrivals:
    pictures: Pictures
    origins: dict[int, Origin] = field(default_factory=dict)  # by key
    unreadable: int = 0
    statistics: dict[Feed, Statistics] = field(default_factory=dict)

    @property
    def keys(self) -> list[int]:
        """In an order that owes nothing to file names or folders, so it can carry no label."""
        return sorted(self.origins)

    def by_feed(self) -> dict[Feed, list[int]]:
        """Return each camera's keys, in the order in which they came."""
        found: dict[Feed, list[int]] = {}
        for key, origin in self.origins.items():
            found.setdefault(origin.feed, []).append(key)
        return found


def group_in(owner: str, name: int) -> int:
    """Return a group's number, from the fingerprint of a name that a domain or a device gave."""
    return fingerprint(owner.encode()) ^ name
