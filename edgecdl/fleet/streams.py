"""A domain's waiting samples as one stream: its images, and whether it has drifted."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from edgecdl.data.arrivals import Arrivals, Feed
from edgecdl.data.duplicates import one_of_each
from edgecdl.data.sets import Images
from edgecdl.model.inference import classify, embed_all, logits_from
from edgecdl.model.student import Model
from edgecdl.project import Project
from edgecdl.rounds.field import device_mix
from edgecdl.rounds.state import State
from edgecdl.store.inputs import read_samples
from edgecdl_runtime.statistics.drift import drift
from edgecdl_runtime.statistics.gmm import Gmm
from edgecdl_runtime.statistics.summary import WINDOW


def waiting_stream(project: Project, shares: Mapping[Feed, int], model: Model) -> Arrivals:
    """Return each camera's newest samples. A scene that recurs across packs comes once."""
    inbox = project.inbox
    samples = {feed: inbox.samples(feed[0], 2 * count, feed[1]) for feed, count in shares.items()}
    every = read_samples(project, {feed: own for feed, own in samples.items() if own})
    images = Images.at(every.pictures, every.origins)
    room, origins = dict(shares), {}
    for key in images[one_of_each(images, partial(classify, model))].keys.tolist():
        if room[(origin := every.origins[key]).feed]:
            room[origin.feed] -= 1
            origins[key] = origin
    return replace(every, origins=origins)


def highest_drift(
    project: Project, version: int, state: State, stream: Arrivals, refused: Collection[str | None]
) -> float:
    """Return the highest drift on any one camera, or on all of them together.

    A camera's `recent` statistics stand for a bounded number of frames, so none outweighs the
    rest. Those of another model are never merged in: that camera's images are embedded afresh.
    """
    current, covariance = state.known()
    gmms = project.releases.gmms(version, current)
    known, scores = {gmm.model: gmm for gmm in (*gmms, current)}, [0.0]
    pooled: dict[str, Gmm] = {}
    for feed, keys in stream.by_feed().items():
        own = Images.at(stream.pictures, keys)
        sent = stream.statistics.get(feed)
        if sent and device_mix(sent, gmms, len(own)) is not None:
            recent = sent.recent.weighted(WINDOW / max(sent.recent.counts.sum(), WINDOW))
            scores.append(project.inbox.peak(feed, sent.model, refused))
        else:
            recent = _afresh(state, own[: 2 * WINDOW])
        scores.append(drift(recent, known[recent.model], covariance))
        earlier = pooled.get(recent.model)
        pooled[recent.model] = earlier.merge(recent) if earlier else recent
    return max(scores + [drift(gmm, known[model], covariance) for model, gmm in pooled.items()])


def _afresh(state: State, images: Images) -> Gmm:
    embeddings, known = embed_all(state.model, images).cpu(), state.known()[0]
    labels = logits_from(state.model, embeddings).argmax(1)
    return Gmm.fit(known.model, embeddings.numpy(), labels.numpy(), len(known.counts))


def waiting_in(project: Project, domain: str) -> dict[Feed, dict[str | None, int]]:
    """Count the unused samples of a domain's cameras, by the batch that last tried them."""
    members = project.devices.admitted()
    return {
        (device, camera): counts
        for (device, camera), counts in project.inbox.waiting().items()
        if device in members and members[device].domain_of(camera) == domain
    }
