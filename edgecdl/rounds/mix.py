"""How often the field had each class. A buffer evens them out, so its samples cannot tell."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from edgecdl.data.arrivals import Arrivals
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import Statistics


def field_mix(arrivals: Arrivals, gmms: Sequence[Gmm]) -> Tensor | None:
    """Return the class mix (C,), each device weighted by its images, if it is known for half."""
    images = Counter({device: len(keys) for device, keys in arrivals.by_device().items()})
    counts, covered = torch.zeros(len(gmms[0].counts)), 0
    for device, sent in arrivals.statistics.items():
        if (mix := device_mix(sent, gmms, images[device])) is not None:
            counts, covered = counts + images[device] * mix / mix.sum(), covered + images[device]
    return counts if 2 * covered >= len(arrivals.origins) else None


def device_mix(sent: Iterable[Statistics], gmms: Sequence[Gmm], images: int) -> Tensor | None:
    """Return the distinct frames of each predicted class, if they can speak for so many `images`.

    Only statistics that go with one of the current version's `gmms` count.
    """
    usable = [part.distinct for part in sent if any(map(part.frames.is_like, gmms))]
    counts = np.sum(usable, axis=0, dtype=np.float64)
    return torch.from_numpy(counts) if counts.sum() >= max(images / 2, 1) else None
