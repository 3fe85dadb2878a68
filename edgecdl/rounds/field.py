"""What the devices saw. A buffer keeps varied frames of all classes, so its samples cannot tell."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgecdl.data.arrivals import Arrivals
from edgecdl.data.sets import Images
from edgecdl.model.inference import embed_all, logits_from
from edgecdl.model.student import Model
from edgecdl_runtime.statistics.gmm import Floats, Gmm
from edgecdl_runtime.statistics.summary import Statistics


@dataclass(frozen=True)
class Field:
    """With no statistics, the samples stand for the field as they are."""

    mix: Tensor | None = None  # (C,) how often it had each predicted class
    recent: tuple[Gmm, ...] = ()  # each camera's latest distinct frames
    spread: Floats | None = None  # (C,) their variance within each class, over the samples'
    observer: Model | None = None  # that the devices ran, unless the round starts from that one

    @classmethod
    def of(cls, arrivals: Arrivals, gmms: Sequence[Gmm], observer: Model | None = None) -> "Field":
        """Each camera is weighted by its images. Statistics count if they cover half of all."""
        images = Counter({feed: len(keys) for feed, keys in arrivals.by_feed().items()})
        counts, covered, recent = torch.zeros(len(gmms[0].counts)), 0, []
        for feed, sent in arrivals.statistics.items():
            if (mix := device_mix(sent, gmms, images[feed])) is not None:
                counts += images[feed] * mix / mix.sum()
                covered += images[feed]
                recent.append(sent.recent)
        if 2 * covered < len(arrivals.origins):
            return cls()
        return cls(counts, tuple(recent), observer=observer)

    def observe(self, images: Images, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Take how the round's model sees the images, and return how the devices' did."""
        if self.observer is None:
            return embeddings, labels
        embeddings = embed_all(self.observer, images).cpu()
        return embeddings, logits_from(self.observer, embeddings).argmax(1)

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


def device_mix(sent: Statistics, gmms: Sequence[Gmm], images: int) -> Tensor | None:
    """Return the distinct frames of each predicted class, if they can speak for so many `images`.

    Only statistics that go with one of the `gmms` count.
    """
    usable = any(map(sent.frames.is_like, gmms)) and sent.distinct.sum() >= max(images / 2, 1)
    return torch.tensor(sent.distinct, dtype=torch.float64) if usable else None
