import pytest
import torch

from edgecdl.config import Training
from edgecdl.methods.training import Trainer, replay_batches
from edgecdl.model.backbone import fetch
from edgecdl.model.student import Model
from tests.support import SIZE, write_weights


@pytest.mark.parametrize(("size", "factor"), [(0.015, 0.25), (0.056, 1), (0.24, 4)])
def test_the_backbone_rate_follows_the_size_of_its_weights(tmp_path, size, factor):
    spec, weights = fetch("test_vit", SIZE, write_weights(tmp_path / "w.safetensors", "test_vit"))
    model = Model(spec, {name: torch.full_like(part, size) for name, part in weights.items()})
    assert Trainer(model, Training()).backbone_group(1.0)[1] == factor
    assert Trainer(model, Training(relative_rates=False)).backbone_group(1.0)[1] == 1


def test_half_of_a_replay_batch_is_trusted_however_few_those_are():
    trusted = torch.arange(104) < 8
    batch = next(replay_batches(trusted, 16))
    assert (len(batch), int(trusted[batch].sum())) == (16, 8)
