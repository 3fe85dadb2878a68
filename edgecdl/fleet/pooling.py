"""Decide, from what a domain's devices have sent, how they make up one stream. No I/O."""

from collections.abc import Mapping
from contextlib import suppress
from statistics import median_low

from edgecdl.config import Cycle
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
        return "blank or unreadable samples"
    if statistics is None or statistics.count < _FLOOD:
        return None
    changes = statistics.count - statistics.blank - statistics.frozen
    if changes >= _FEWEST_CHANGES:
        return None
    return "black frames" if statistics.blank > statistics.frozen else "frozen frames"


def shares(waiting: Mapping[str, int], config: Cycle) -> dict[str, int]:
    """Return how many samples each device gives: equally many, as far as it has them."""
    ordered = sorted((count, name) for name, count in waiting.items() if count)
    if not ordered:
        return {}
    cap = max(config.device_share * median_low(count for count, _ in ordered), config.min_images)
    taken, room = {}, config.max_images
    for place, (count, name) in enumerate(ordered):
        taken[name] = int(min(count, cap, room // (len(ordered) - place)))
        room -= taken[name]
    return {name: count for name, count in taken.items() if count}
