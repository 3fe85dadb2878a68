"""What follows every accepted round: the GMM's update, and the ranking of replay images.

These are lines 4 to 7 and 18 to 21 of LDAuCID's Algorithm 1.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from edgecdl.data.sets import Images, Labelled, rank_within_class
from edgecdl.model.inference import embed_all, logits_from, logits_of
from edgecdl.model.student import Model
from edgecdl.rounds.calibration import fit_temperature
from edgecdl.rounds.catalogue import TYPICAL
from edgecdl.rounds.sets import Replay, Sets
from edgecdl.rounds.state import State
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Floats, Gmm

_ENOUGH = 8192  # images of a domain for a covariance; all of a large one would fill the memory


def consolidate(
    state: State,
    sets: Sets,
    domain: str,
    data: Labelled,
    fresh: Tensor,
    replay: Replay,
    held_back: Labelled | None = None,
    as_seen: Callable[[Gmm], Gmm] = lambda samples: samples,
) -> None:
    """Refit the GMM, and all that rests on it, to the new model.

    `data` holds the images of `domain` that the round trained on, and `fresh` their embeddings.
    `as_seen` turns their Gaussians into those of the frames that they were sampled from.
    """
    model, new = state.model, ~data.images.among(replay.data.images)
    known = Labelled.join([data[new], replay.data])
    replayed = embed_all(model, replay.data.images).cpu()
    embeddings = torch.cat([fresh.cpu()[new], replayed])
    fit = partial(Gmm.fit, model.digest(), classes=len(model.head.classes))
    own_gmm = as_seen(fit(fresh.cpu().numpy(), data.labels.numpy()))
    earlier = ~replay.data.images.among(data.images)
    others = fit(replayed[earlier].numpy(), replay.data.labels[earlier].numpy())
    state.gmm = update_gmm(state.gmm, own_gmm.merge(others))
    _calibrate(model, Labelled.join([sets.guard(), held_back or data[:0]]))
    members = [
        torch.cat([torch.full((int(new.sum()),), name == domain), replay.of(name)])
        for name in state.domains
    ]
    held_out = list(sets.held_out(state.domains).values())
    _fit_to_held_out(state, [embeddings[_some(own)] for own in members], held_out)
    for own in members:
        ranks = typicality(embeddings[own], known.labels[own], state.gmm)
        for item, rank in zip(sets.items(known.images[own]), ranks.tolist(), strict=True):
            if item.rank != rank:
                sets.catalogue.update([item.key], rank=rank)


def update_gmm(old: Gmm | None, new: Gmm) -> Gmm:
    """A class with no image at all keeps its old Gaussian."""
    if old is not None:
        lacking = np.flatnonzero(new.counts[: len(old.counts)] == 0)
        new.counts[lacking] = old.counts[lacking]
        new.means[lacking] = old.means[lacking]
        new.variances[lacking] = old.variances[lacking]
    return new


def typicality(embeddings: Tensor, labels: Tensor, gmm: Gmm) -> Tensor:
    """Mean of features: return each image's place by distance from its class's mean.

    Past the nearest few they all rank alike: typical images alone do not hold a boundary in place.
    """
    distances = torch.from_numpy(gmm.means).float()[labels].sub_(embeddings).norm(dim=1)
    return rank_within_class(labels, distances).clamp(max=TYPICAL)


def _calibrate(model: Model, held_out: Labelled) -> None:
    model.head.temperature = 1.0
    model.head.temperature = fit_temperature(logits_of(model, held_out.images), held_out)


def _some(members: Tensor) -> Tensor:
    """Return the indices of a mask's members, thinned evenly if they are many."""
    indices = members.nonzero()[:, 0]
    return indices[:: 1 + len(indices) // _ENOUGH]


def _fit_to_held_out(state: State, trained: Sequence[Tensor], held_out: Sequence[Images]) -> None:
    """Set what `unknown` and drift are judged by, from each domain's two sets."""
    model, gmm = state.model, state.gmm
    assert gmm is not None
    unseen = [embed_all(model, images).cpu() for images in held_out]

    def residuals(embeddings: Tensor) -> Floats:
        predicted = logits_from(model, embeddings).argmax(1)
        found: Floats = embeddings.numpy() - gmm.means[predicted.numpy()]
        return found

    if any(map(len, [*trained, *unseen])):  # an edit of the classes may have no image to go by
        parts = (torch.cat(list(trained)), *unseen)
        state.unknown_above = gmm.unknown_threshold(part.numpy() for part in parts)
    if any(map(len, trained)):
        state.covariance = ResidualCovariance.fit(
            list(map(residuals, trained)), list(map(residuals, unseen))
        )
