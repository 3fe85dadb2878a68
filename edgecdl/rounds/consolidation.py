"""Keep what a state remembers in step with its model and with the user's labels."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from edgecdl.config import Memory
from edgecdl.data.sets import Labelled
from edgecdl.methods.consolidation import select_replay, update_gmm
from edgecdl.model.inference import embed_all, logits_from
from edgecdl.rounds.state import Domain, State
from edgecdl_runtime.statistics.drift import ResidualCovariance
from edgecdl_runtime.statistics.gmm import Floats


def take_labels(state: State, data: Labelled) -> None:
    """Give stored images that come again their latest label, so that mistakes can be mended."""
    for name, domain in state.domains.items():
        state.domains[name] = replace(
            domain,
            guard=domain.guard.corrected(data),
            replay=domain.replay.corrected(data),
            trusted=domain.trusted | domain.replay.images.among(data.images),
            held_back=domain.held_back[~domain.held_back.among(data.images)],
        )


def consolidate(
    state: State, name: str, data: Labelled, fresh: Tensor, config: Memory, *, given: bool
) -> None:
    """Refit the GMM and all that rests on it to the new model, and choose replay images.

    `fresh` holds the embeddings of `data`, whose labels are `given` by the user, or else predicted.
    """
    model, domain, images, labels = state.model, state.domain(name), data.images, data.labels

    # An image that comes again is labelled afresh, unless the user gave its label.
    stays = ~domain.replay.images.among(images) | domain.trusted
    old, old_trusted = domain.replay[stays], domain.trusted[stays]
    new = ~images.among(old.images)
    others = [known for other, known in state.domains.items() if other != name]
    remembered = Labelled.join([old, *(known.replay for known in others)])
    all_embeddings = torch.cat([fresh.cpu()[new], embed_all(model, remembered.images).cpu()])
    all_labels = torch.cat([labels[new], remembered.labels])
    classes = len(model.head.classes)
    state.gmm = update_gmm(state.gmm, model.digest(), all_embeddings, all_labels, classes)
    sizes = [int(new.sum()) + len(old), *(len(known.replay) for known in others)]
    _fit_to_held_out(state, [domain, *others], all_embeddings.split(sizes))

    trusted = torch.cat([torch.full((int(new.sum()),), given), old_trusted])
    own = slice(len(trusted))
    kept = select_replay(
        all_embeddings[own], all_labels[own], trusted, state.gmm, config.replay_per_class
    )
    from_new, from_old = kept.split([int(new.sum()), len(old)])
    state.domains[name] = replace(
        domain,
        replay=Labelled.join([data[new][from_new], old[from_old]]),
        trusted=trusted[kept],
        trained=torch.cat([domain.trained, images.fingerprints]).unique(),
    )


def _fit_to_held_out(state: State, domains: list[Domain], trained: Sequence[Tensor]) -> None:
    """Set what `unknown` and drift are judged by. The GMM was fitted to `trained`."""
    model, gmm = state.model, state.gmm
    assert gmm is not None
    unseen = [
        torch.cat([embed_all(model, known.guard.images), embed_all(model, known.held_back)]).cpu()
        for known in domains
    ]
    state.unknown_above = gmm.unknown_threshold(
        part.numpy() for part in (torch.cat(list(trained)), *unseen)
    )

    def residuals(embeddings: Tensor) -> Floats:
        predicted = logits_from(model, embeddings).argmax(1)
        found: Floats = embeddings.numpy() - gmm.means[predicted.numpy()]
        return found

    state.covariance = ResidualCovariance.fit(
        list(map(residuals, trained)), list(map(residuals, unseen))
    )
