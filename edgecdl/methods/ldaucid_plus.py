"""The default unlabelled round: LDAuCID with its alignment made class by class.

LDAuCID pulls a stream towards the whole GMM, so it assumes equal classes and may match the wrong
ones. Here each image is pulled towards one class, by cross-entropy of a strong view against its
pseudo-label. The replay term is LDAuCID's own. At first only each class's surest half is used.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from edgecdl.data.sets import Images, Labelled, rank_within_class
from edgecdl.methods import ranks
from edgecdl.methods.conditions import find_conditions
from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.pseudo_labels import Recipe, choose_recipe, pseudo_labels
from edgecdl.methods.retraining import retrain_head
from edgecdl.methods.training import SMOOTHING, Trainer, batches, replay_batches, steps_per_epoch
from edgecdl_runtime.statistics.drift import drift
from edgecdl_runtime.statistics.gmm import Gmm

_KEPT = (0.5, 0.95)  # share of each class that is trained on, in the first and last epochs
_SETTLING_STEPS = 100


def adapt(job: AdaptJob) -> Images:
    """Return the images that it has trained on."""
    model, config, own = job.model, job.config.adapt, job.config.ldaucid_plus
    trainer = Trainer(model, job.config.training)
    size = max(2, config.batch_size // 2)
    guesser = _Guesser(trainer, job)
    epoch = steps_per_epoch(len(guesser.images), size)
    guessed = guesser.batches(size, epoch)
    replay_order = replay_batches(job.replay_weights, size)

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
    rate = own.rate_boost * config.rate * damping(steps)
    groups = [trainer.backbone_group(rate), ([model.head.rows], config.head_rate)]
    trainer.minimise("adapting", loss_at, groups, steps)
    if guesser.broad:
        guesser.refresh()
        retrain_head(job, guesser.embeddings, guesser.guesses.argmax(1))
    return guesser.images


def damping(steps: int) -> float:
    """A short round moves less, as replay has no time to undo its harm."""
    return math.sqrt(min(1, steps / _SETTLING_STEPS))


class _Guesser:
    """The stream's pseudo-labels, made for each of its conditions apart.

    A condition that holds most classes is balanced, and labelled afresh in every epoch. A narrow
    one keeps its first, gentle labels: balancing it would split one class into several.
    """

    def __init__(self, trainer: Trainer, job: AdaptJob) -> None:
        self._trainer, self._job = trainer, job
        by_teacher = Trainer(job.teacher, job.config.training).embed_all(job.images)
        embeddings = trainer.embed_all(job.images)
        conditions = _new_conditions(job, by_teacher, embeddings)
        new = conditions >= 0
        self.images, self.embeddings = job.images[new], embeddings[new]
        self._by_teacher, self._conditions = by_teacher[new], conditions[new]
        self.guesses = torch.empty(len(self.images), len(job.model.head.classes))
        self._recipes = []
        for members in self._conditions == self._conditions.unique()[:, None]:
            recipe = choose_recipe(partial(self._guess, members), job.weights[new][members])
            self.guesses[members] = self._guess(members, recipe)
            self._recipes.append((members, recipe))
        self.broad = any(recipe.broad for _, recipe in self._recipes)

    def refresh(self) -> None:
        self.embeddings = self._trainer.embed_all(self.images)
        for members, recipe in self._recipes:
            if recipe.broad:
                self.guesses[members] = self._guess(members, recipe)

    def batches(self, size: int, epoch: int) -> Iterator[Labelled]:
        """Yield pseudo-labelled batches, `epoch` of them for each epoch."""
        for number, share in enumerate(torch.linspace(*_KEPT, self._job.config.adapt.epochs)):
            if number and self.broad:
                self.refresh()
            confidence, labels = self.guesses.max(1)
            cells = labels + self.guesses.shape[1] * self._conditions
            surest = rank_within_class(cells, -confidence) < share * cells.bincount()[cells]
            chosen = Labelled(self.images, labels)[surest]
            for batch in islice(batches(len(chosen), size), epoch):
                yield chosen[batch]

    @torch.no_grad()
    def _guess(self, members: Tensor, recipe: Recipe) -> Tensor:
        embeddings, config = self.embeddings[members], self._job.config.ldaucid_plus
        logits = self._job.model.head(embeddings)
        guesses = pseudo_labels(logits, embeddings, self._by_teacher[members], recipe, config)
        return ranks.agreed(guesses).cpu()


@torch.no_grad()
def _new_conditions(job: AdaptJob, by_teacher: Tensor, embeddings: Tensor) -> Tensor:
    """Return each image's condition; −1 for a condition that shows no drift, if another does."""
    predicted, classes = job.model.head(embeddings).argmax(1).cpu(), len(job.model.head.classes)
    conditions = find_conditions(by_teacher.cpu(), predicted, classes)
    known = torch.zeros(len(conditions), dtype=torch.bool)
    for members in conditions == conditions.unique()[:, None]:
        own = Gmm.fit("", embeddings.cpu()[members].numpy(), predicted[members].numpy(), classes)
        known[members] = drift(own, job.gmm, job.covariance) <= 1
    return ranks.agreed(conditions if known.all() else conditions.masked_fill(known, -1))
