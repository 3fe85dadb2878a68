"""How often the field had each class. A buffer evens them out, so its samples cannot tell."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import Statistics


def class_mix(sent: Iterable[Statistics], gmms: Sequence[Gmm], images: int) -> Tensor | None:
    """Return the distinct frames of each predicted class, if they can speak for so many `images`.

    Only statistics that go with one of the current version's `gmms` count.
    """
    usable = [part.distinct for part in sent if any(map(part.frames.is_like, gmms))]
    counts = np.sum(usable, axis=0, dtype=np.float64)
    return torch.from_numpy(counts) if counts.sum() >= max(images / 2, 1) else None
