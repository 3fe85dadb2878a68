import pytest
import torch

from edgecdl.config import Training
from edgecdl.data.sets import Labelled
from edgecdl.methods.augment import Draws, bend
from edgecdl.methods.training import ClassLoss, Trainer, weighted_batches
from edgecdl.model.backbone import fetch
from edgecdl.model.head import Head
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
    batch = next(weighted_batches(replay.weights(), 20_000))
    shares = torch.bucketize(batch, torch.tensor([4, 20]), right=True).bincount() / len(batch)
    assert shares.tolist() == pytest.approx([1 / 6, 2 / 6, 1 / 2], abs=0.01)


def test_a_class_of_few_images_must_be_learnt_with_room_to_spare():
    head, labels = Head(2, ["common", "rare"]), torch.tensor([0] * 80 + [1] * 8)
    head.set_rows("", torch.arange(2), torch.eye(2))
    loss, between = ClassLoss(head, labels), torch.full((1, 2), 0.5**0.5)
    common, rare = (loss(between, torch.tensor([label]), torch.ones(1)) for label in (0, 1))
    assert (rare - common).item() == pytest.approx(0.95 * (12 / 8 - 12 / 80))


@pytest.mark.parametrize("corner", [(0, 0), (0, 58), (58, 0), (58, 58), (0, 29)])
def test_no_strong_view_loses_a_small_object_at_the_edge(corner):
    images, (top, left) = torch.zeros(300, 64, 64, 3), corner
    images[:, top : top + 6, left : left + 6] = 255
    torch.manual_seed(0)
    numbers = torch.rand(len(images), Draws.COLUMNS)
    assert bend(images, Draws(numbers, numbers), Training()).amax((1, 2, 3)).min() > 200
