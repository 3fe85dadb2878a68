"""Tent (Wang et al., ICLR 2021): lower the entropy of predictions, through normalisation alone.

Only the scales and shifts of normalisation layers are trained. BatchNorm statistics stay frozen,
as for every method here, since one exported model must serve all domains.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from edgecdl.methods.jobs import AdaptJob
from edgecdl.methods.training import Trainer, batches, steps_per_epoch
from edgecdl.model.student import Model

_NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


@contextmanager
def normalisation_alone(model: Model) -> Iterator[list[nn.Parameter]]:
    """Yield the normalisation layers' parameters, with all others frozen meanwhile."""
    norms = [layer for layer in model.backbone.modules() if isinstance(layer, _NORMS)]
    parameters = [parameter for layer in norms for parameter in layer.parameters()]
    model.requires_grad_(False)
    for parameter in parameters:
        parameter.requires_grad_(True)
    yield parameters
    model.requires_grad_(True)


def adapt(job: AdaptJob) -> None:
    model, config = job.model, job.config.adapt
    trainer = Trainer(model, job.config.training)
    order = batches(len(job.images), config.batch_size)

    def loss_at(_: int) -> Tensor:
        pixels = job.images[next(order)].pixels().to(model.device)
        return entropy(model.head(trainer.embed(pixels)))

    steps = config.epochs * steps_per_epoch(len(job.images), config.batch_size)
    with normalisation_alone(model) as parameters:
        trainer.minimise("tent", loss_at, [(parameters, config.rate)], steps)
