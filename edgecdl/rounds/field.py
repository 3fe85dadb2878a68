"""What the devices saw. A buffer keeps varied frames of all classes, so its samples cannot tell."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edgecdl.data.arrivals import Arrivals
from edgecdl_runtime.statistics.gmm import Floats, Gmm
from edgecdl_runtime.statistics.summary import Statistics


@dataclass(frozen=True)
class Field:
    """With no statistics, the samples stand for the field as they are."""

    mix: Tensor | None = None  # (C,) how often it had each predicted class
    recent: tuple[Gmm, ...] = ()  # each device's latest distinct frames
    spread: Floats | None = None  # (C,) their variance within each class, over the samples'

    @classmethod
    def of(cls, arrivals: Arrivals, gmms: Sequence[Gmm]) -> "Field":
        """Each device is weighted by its images. Statistics count if they cover half of all."""
        images = Counter({device: len(keys) for device, keys in arrivals.by_device().items()})
        counts, covered, recent = torch.zeros(len(gmms[0].counts)), 0, []
        for device, sent in arrivals.statistics.items():
            if (mix := device_mix(sent, gmms, images[device])) is not None:
                counts += images[device] * mix / mix.sum()
                covered += images[device]
                recent += [part.recent for part in sent if any(map(part.recent.is_like, gmms))]
        return cls(counts, tuple(recent)) if 2 * covered >= len(arrivals.origins) else cls()

    def weights(self, predicted: Tensor) -> Tensor:
        """Return how much of the field's stream each sample stands for; 1 on average."""
        if self.mix is None:
            return torch.ones(len(predicted))
        weights = (self.mix[predicted] + 1) / predicted.bincount()[predicted]
        return weights / weights.mean()

    def beside(self, embeddings: Tensor, predicted: Tensor) -> "Field":
        """Measure `spread`, on the samples as the devices' own model sees them."""
        if not sum(gmm.counts.sum() for gmm in self.recent):
            return self
        classes = len(self.recent[0].counts)
        samples = Gmm.fit("", embeddings.numpy(), predicted.numpy(), classes)
        seen = samples.weighted(0)
        for gmm in self.recent:
            seen = seen.merge(Gmm(**{**dict(gmm), "model": seen.model}))
        spread = seen.smoothed_variances().sum(1) / samples.smoothed_variances().sum(1)
        return replace(self, spread=spread)

    def as_seen(self, samples: Gmm, labels: Tensor, weights: Tensor) -> Gmm:
        """Give the samples' Gaussians, under a new model, the field's class mix and spread."""
        counts = labels.bincount(weights, len(samples.counts)).double().numpy()
        variances = samples.variances * (1 if self.spread is None else self.spread[:, None])
        return Gmm(model=samples.model, counts=counts, means=samples.means, variances=variances)


def device_mix(sent: Iterable[Statistics], gmms: Sequence[Gmm], images: int) -> Tensor | None:
    """Return the distinct frames of each predicted class, if they can speak for so many `images`.

    Only statistics that go with one of the current version's `gmms` count.
    """
    usable = [part.distinct for part in sent if any(map(part.frames.is_like, gmms))]
    counts = np.sum(usable, axis=0, dtype=np.float64)
    return torch.from_numpy(counts) if counts.sum() >= max(images / 2, 1) else None
