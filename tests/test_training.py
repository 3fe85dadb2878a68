import pytest
import torch

from edgecdl.config import Training
from edgecdl.data.sets import Labelled
from edgecdl.methods.training import Trainer, replay_batches
from edgecdl.model.backbone import fetch
from edgecdl.model.student import Model
from edgecdl.rounds.sets import Replay
from tests.support import SIZE, write_weights


@pytest.mark.parametrize(("size", "factor"), [(0.015, 0.25), (0.056, 1), (0.24, 4)])
def test_the_backbone_rate_follows_the_size_of_its_weights(tmp_path, size, factor):
    spec, weights = fetch("test_vit", SIZE, write_weights(tmp_path / "w.safetensors", "test_vit"))
    model = Model(spec, {name: torch.full_like(part, size) for name, part in weights.items()})
    assert Trainer(model, Training()).backbone_group(1.0)[1] == factor
    assert Trainer(model, Training(relative_rates=False)).backbone_group(1.0)[1] == 1


def test_half_of_replay_is_peoples_labels_and_a_class_is_drawn_by_the_root_of_its_size():
    labels, places = torch.tensor([0] * 4 + [1] * 16 + [0] * 900), torch.arange(920)
    replay = Replay(Labelled(None, labels), places < 20, ["day"] * 20 + ["night"] * 900)
    torch.manual_seed(0)
    batch = next(replay_batches(replay.weights(), 20_000))
    shares = torch.bucketize(batch, torch.tensor([4, 20]), right=True).bincount() / len(batch)
    assert shares.tolist() == pytest.approx([1 / 6, 2 / 6, 1 / 2], abs=0.01)
