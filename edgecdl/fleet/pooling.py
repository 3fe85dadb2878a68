"""Decide, from what a domain's devices have sent, how they make up one stream. No I/O."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from statistics import median_low

from edgecdl.config import Cycle
from edgecdl.data.arrivals import Feed
from edgecdl_runtime.errors import ImageError
from edgecdl_runtime.formats.pack import Sample
from edgecdl_runtime.frames.images import prepare
from edgecdl_runtime.frames.thumbnails import is_blank
from edgecdl_runtime.statistics.summary import Statistics

_FLOOD = 50  # frames, from which a camera can be judged
_FEWEST_CHANGES = 2  # one visitor comes, and goes
_MOST_JUNK = 0.9


def is_usable(sample: Sample, size: int) -> bool:
    """Whether it is readable, and not blank."""
    with suppress(ImageError):
        return not is_blank(prepare(sample.image, size))
    return False


def flag(statistics: Statistics | None, samples: int, usable: int) -> str | None:
    """Return why a pack's camera seems broken. One whose scene is flat or still is not."""
    if usable < (1 - _MOST_JUNK) * samples:
        return "blank, damaged or unreadable samples"
    if statistics is None or statistics.count < _FLOOD:
        return None
    changes = statistics.count - statistics.blank - statistics.frozen
    if changes >= _FEWEST_CHANGES:
        return None
    return "black or blank frames" if statistics.blank > statistics.frozen else "frozen frames"


def shares(waiting: Mapping[Feed, int], config: Cycle) -> dict[Feed, int]:
    """Return how many samples each camera gives.

    Devices give equally many, as far as they have them, and so do the cameras of each.
    """
    devices: dict[str, dict[str, int]] = defaultdict(dict)
    for (device, camera), count in waiting.items():
        devices[device][camera] = count
    if not (totals := {name: n for name, own in devices.items() if (n := sum(own.values()))}):
        return {}
    cap = int(max(config.device_share * median_low(totals.values()), config.min_images))
    capped = {name: min(count, cap) for name, count in totals.items()}
    return {
        (device, camera): count
        for device, room in _evenly(capped, config.max_images).items()
        for camera, count in _evenly(devices[device], room).items()
    }


def _evenly(counts: Mapping[str, int], room: int) -> dict[str, int]:
    taken = {}
    for place, (count, name) in enumerate(sorted((count, name) for name, count in counts.items())):
        taken[name] = min(count, room // (len(counts) - place))
        room -= taken[name]
    return {name: count for name, count in taken.items() if count}
