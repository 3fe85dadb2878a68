"""Count what crosses between the CPU and a GPU in a step. Torch's `meta` device stands in."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from edgecdl.config import Config
from edgecdl.data.sets import Images, Labelled
from edgecdl.methods import duct_plus, ldaucid_plus, training
from edgecdl.methods.augment import Draws
from edgecdl.methods.jobs import AdaptJob, LearnJob
from edgecdl.model.backbone import fetch
from edgecdl.model.head import SHARED_BLOCK, Head
from edgecdl.model.student import Model
from edgecdl_runtime.errors import NumericalError
from edgecdl_runtime.statistics.gmm import Gmm
from tests.support import SIZE, write_weights

STEPS = 4


class Crossings(TorchDispatchMode):
    """An operation that needs a `meta` tensor's values raises an error by itself."""

    def __init__(self):
        super().__init__()
        self.up = self.down = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        given = [part for part in tree_leaves((args, kwargs)) if isinstance(part, torch.Tensor)]
        if (kwargs or {}).get("device") == torch.device("cpu") and given and given[0].is_meta:
            self.down += 1
            return torch.zeros(given[0].shape)
        result = function(*args, **kwargs or {})
        if any(getattr(part, "is_meta", False) for part in tree_leaves(result)):
            self.up += sum(part.is_cpu and part.dim() > 0 for part in given)
        return result


@pytest.fixture
def model(tmp_path):
    spec, weights = fetch("test_vit", SIZE, write_weights(tmp_path / "w.safetensors", "test_vit"))
    head = Head(spec.width, ["a", "b"])
    head.set_rows(SHARED_BLOCK, torch.arange(2), torch.eye(2, spec.width))
    return Model(spec, weights, head)


@pytest.mark.parametrize("method", ["duct+", "ldaucid+"])
def test_a_step_takes_two_copies_and_never_waits(model, monkeypatch, method):
    crossings, minimise = Crossings(), training.Trainer.minimise

    def counted(trainer, title, loss_at, groups, _):
        with crossings:
            minimise(trainer, title, loss_at, groups, STEPS)

    monkeypatch.setattr(training.Trainer, "minimise", counted)
    monkeypatch.setattr(training, "autocast", lambda *_: nullcontext())
    monkeypatch.setattr(Head, "rowless", lambda _: torch.zeros(2))
    clip = torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *given, **_: clip(*given))
    config = Config().override(training={"relative_rates": False, "optimiser": "sgd", "flip": True})
    images = Images.of(torch.randint(256, (8, SIZE, SIZE, 3), dtype=torch.uint8))
    data, ones, model = Labelled(images, torch.arange(8) % 2), torch.ones(8), model.to("meta")
    if method == "duct+":
        duct_plus.fine_tune(LearnJob(model, "day", data, data, ones, {}, {}, config))
    else:
        gmm = Gmm.fit("", np.eye(8, model.spec.width), data.labels.numpy(), 2)
        ldaucid_plus.adapt(
            AdaptJob(model, images, data.labels, ones, ones, data, ones, gmm, config)
        )
    assert (crossings.up, crossings.down) == (2 * STEPS, 1)


def test_a_batch_keeps_each_images_label_and_confidence(model):
    """Flat pictures look the same in any crop."""
    levels = torch.arange(0, 240, 40, dtype=torch.uint8)
    images = Images.of(levels[:, None, None, None].repeat(1, SIZE, SIZE, 3))
    data = Labelled(images, torch.arange(6), torch.arange(6) / 8)
    trainer, orders = training.Trainer(model, Config().training), [[4, 1, 1], [0, 5], [2], [3]]
    feed = trainer.feed(data[torch.tensor(order)] for order in orders)
    for order, batch in zip(orders[:3], feed, strict=False):
        assert (batch.labels.tolist(), (8 * batch.confidence).tolist()) == (order, order)
        expected = trainer.embed_all(images)[order]
        torch.testing.assert_close(batch.embeddings, expected, atol=0.02, rtol=0)


def test_each_image_is_chosen_by_its_own_number():
    numbers = torch.rand(500, 2, generator=torch.manual_seed(0))
    draws = Draws(numbers, numbers)
    for column, share in enumerate((0.3, 0.8)):
        assert sorted(draws.choose(share)) == list((numbers[:, column] < share).nonzero()[:, 0])


@pytest.mark.parametrize("bad", [0, 24, 25, 29])
def test_a_loss_that_is_not_finite_is_named_by_its_step(model, bad):
    def loss_at(step):
        return model.head.rows.sum() * (torch.nan if step == bad else 1)

    with pytest.raises(NumericalError, match=f"at step {bad + 1} of trying"):
        training.Trainer(model, Config().training).minimise(
            "trying", loss_at, [([model.head.rows], 0.1)], 30
        )
