"""The default unlabelled round: LDAuCID with its alignment made class by class.

LDAuCID pulls a stream towards the whole GMM, so it assumes equal classes and may match the wrong
ones. Here each image is pulled towards one class, by cross-entropy of a strong view against its
pseudo-label. The replay term is LDAuCID's own. At first only each class's surest half is used.
"""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from edgecdl.data.sets import Labelled, rank_within_class
from edgecdl.methods import ranks
from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.pseudo_labels import Recipe, choose_recipe, pseudo_labels
from edgecdl.methods.retraining import retrain_head
from edgecdl.methods.training import SMOOTHING, Trainer, batches, replay_batches, steps_per_epoch

_KEPT = (0.5, 0.95)  # share of each class that is trained on, in the first and last epochs
_SETTLING_STEPS = 100  # a shorter round moves less, as replay has no time to undo its harm


def adapt(job: AdaptJob) -> None:
    model, config, own = job.model, job.config.adapt, job.config.ldaucid_plus
    trainer = Trainer(model, job.config.training)
    size = max(2, config.batch_size // 2)
    epoch = steps_per_epoch(len(job.images), size)
    guesser = _Guesser(trainer, job)
    guessed = guesser.batches(size, epoch)
    replay_order = replay_batches(job.trusted, size)

    def loss_at(_: int) -> Tensor:
        parts = [(next(guessed), own.styles), (job.replay[next(replay_order)], own.replay_styles)]
        parts = [(part, strength) for part, strength in parts if len(part)]
        views = [trainer.strong_view(part.images, strength) for part, strength in parts]
        logits = model.head(trainer.embed_sparsely(torch.cat(views))).split(list(map(len, views)))
        losses = [
            cross_entropy(found, part.labels.to(model.device), label_smoothing=SMOOTHING)
            for found, (part, _) in zip(logits, parts, strict=True)
        ]
        return torch.stack(losses).sum()

    steps = config.epochs * epoch
    rate = own.rate_boost * config.rate * min(1, steps / _SETTLING_STEPS) ** 0.5
    groups = [trainer.backbone_group(rate), ([model.head.rows], config.head_rate)]
    trainer.minimise("adapting", loss_at, groups, steps)
    if guesser.recipe.broad:
        guesser.refresh()
        retrain_head(job, guesser.embeddings, guesser.guesses.argmax(1))


class _Guesser:
    """The stream's pseudo-labels.

    A stream that holds most classes is balanced, and labelled afresh in every epoch. A narrow one
    keeps its first, gentle labels: balancing it would split one class into several.
    """

    def __init__(self, trainer: Trainer, job: AdaptJob) -> None:
        self._trainer, self._job = trainer, job
        self._witnessed = Trainer(job.witness, job.config.training).embed_all(job.images)
        self.embeddings = trainer.embed_all(job.images)
        self.recipe = choose_recipe(self._guess, job.weights)
        self.guesses = self._guess(self.recipe)

    def refresh(self) -> None:
        self.embeddings = self._trainer.embed_all(self._job.images)
        self.guesses = self._guess(self.recipe)

    def batches(self, size: int, epoch: int) -> Iterator[Labelled]:
        """Yield pseudo-labelled batches, `epoch` of them for each epoch."""
        for number, share in enumerate(torch.linspace(*_KEPT, self._job.config.adapt.epochs)):
            if number and self.recipe.broad:
                self.refresh()
            confidence, labels = self.guesses.max(1)
            surest = rank_within_class(labels, -confidence) < share * labels.bincount()[labels]
            chosen = Labelled(self._job.images, labels)[surest]
            for batch in islice(batches(len(chosen), size), epoch):
                yield chosen[batch]

    @torch.no_grad()
    def _guess(self, recipe: Recipe) -> Tensor:
        logits, config = self._job.model.head(self.embeddings), self._job.config.ldaucid_plus
        guesses = pseudo_labels(logits, self.embeddings, self._witnessed, recipe, config)
        return ranks.agreed(guesses).cpu()
