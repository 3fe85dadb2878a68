"""A domain's waiting samples as one stream: whether it has drifted, and its images."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from edgecdl.data.sets import Images
from edgecdl.model.inference import embed_all, logits_from
from edgecdl.project import Project
from edgecdl.rounds.mix import class_mix
from edgecdl.rounds.state import State
from edgecdl_runtime.errors import ImageError
from edgecdl_runtime.frames.images import Pixels, prepare
from edgecdl_runtime.frames.thumbnails import Gallery, thumbnail
from edgecdl_runtime.statistics.drift import drift
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import WINDOW


def usable(samples: Iterable[bytes], size: int, seen: Gallery) -> Iterator[tuple[bytes, Pixels]]:
    """Yield those that are readable, not blank, and like none that has been `seen`."""
    for sample in samples:
        with suppress(ImageError):
            if seen.admit(thumbnail(pixels := prepare(sample, size))):
                yield sample, pixels


def distinct_images(
    project: Project, shares: Mapping[str, int], *, used_too: bool = False
) -> dict[str, Images]:
    """Return each device's newest samples. A scene that recurs across packs comes once."""
    seen, found = Gallery(sum(shares.values()) + 1), {}
    for device, count in shares.items():
        samples = project.inbox.samples(device, 2 * count, used_too=used_too)
        if kept := list(islice(usable(samples, project.image_size, seen), count)):
            found[device] = Images.of(torch.from_numpy(np.stack([pixels for _, pixels in kept])))
    return found


def highest_drift(
    project: Project, state: State, images: Mapping[str, Images], refused: Collection[str | None]
) -> float:
    """Return the highest drift on any one device, or on all of them together.

    A device's `recent` statistics stand for a bounded number of frames, so none outweighs the
    rest. Those of another model are never merged in: that device's images are embedded afresh.
    """
    current, covariance = state.known()
    gmms = project.releases.gmms(project.existing(), current)
    known, scores = {gmm.model: gmm for gmm in (*gmms, current)}, [0.0]
    pooled: dict[str, Gmm] = {}
    for device, own in images.items():
        sent = project.inbox.statistics(device)
        if sent and class_mix([sent], gmms, len(own)) is not None:
            recent = sent.recent.weighted(WINDOW / max(sent.recent.counts.sum(), WINDOW))
            scores.append(project.inbox.peak(device, sent.model, refused))
        else:
            recent = _afresh(state, own[: 2 * WINDOW])
        scores.append(drift(recent, known[recent.model], covariance))
        earlier = pooled.get(recent.model)
        pooled[recent.model] = earlier.merge(recent) if earlier else recent
    return max(scores + [drift(gmm, known[model], covariance) for model, gmm in pooled.items()])


def field_mix(project: Project, state: State, images: Mapping[str, Images]) -> Tensor | None:
    """Return the class mix of the distinct frames, with each device weighted by its images."""
    gmms = project.releases.gmms(project.existing(), state.known()[0])
    counts, covered = torch.zeros(len(state.model.head.classes)), 0
    for device, own in images.items():
        sent = project.inbox.statistics(device)
        if sent and (mix := class_mix([sent], gmms, len(own))) is not None:
            counts, covered = counts + len(own) * mix / mix.sum(), covered + len(own)
    return counts if 2 * covered >= sum(map(len, images.values())) else None


def _afresh(state: State, images: Images) -> Gmm:
    embeddings, known = embed_all(state.model, images).cpu(), state.known()[0]
    labels = logits_from(state.model, embeddings).argmax(1)
    return Gmm.fit(known.model, embeddings.numpy(), labels.numpy(), len(known.counts))
