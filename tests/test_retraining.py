import pytest
import torch
from torch.nn.utils import parameters_to_vector

from edgecdl.config import Config
from edgecdl.methods.jobs import LearnJob
from edgecdl.methods.retraining import retrain_head
from edgecdl.model.inference import classify
from tests.support import configure, labelled, load


@pytest.mark.parametrize(("share", "mended"), [(0, False), (1, True)])
def test_retraining_mends_a_head_from_new_and_replayed_images(project, share, mended):
    model = load(project, 1).model
    rows = model.head.rows.data
    rows[0, 1:] = rows[0, 0] + 0.1 * rows[0, [2, 1]]  # two classes have lost their places
    images, unseen = labelled(5), labelled(6)
    data, replay = images[images.labels < 2], images[images.labels == 2]
    config = Config().override(training={"retraining": share})
    job = LearnJob(model, "day", data, replay, torch.ones(len(replay)), {}, {}, config)
    backbone = [parameter.clone() for parameter in model.backbone.parameters()]
    torch.manual_seed(0)
    retrain_head(job)
    accuracy = (classify(model, unseen.images) == unseen.labels).float().mean()
    assert bool(accuracy > 0.9) == mended
    assert all(map(torch.equal, backbone, model.backbone.parameters()))


def test_the_row_of_a_class_with_no_image_stays(project):
    model, images = load(project, 1).model, labelled(5)
    data, before = images[images.labels < 2], model.head.get_rows("", torch.arange(3))
    job = LearnJob(model, "day", data, data[:0], torch.ones(0), {}, {}, Config())
    retrain_head(job)
    moved = (model.head.get_rows("", torch.arange(3)) - before).norm(dim=1)
    assert (moved > 1e-4).tolist() == [True, True, False]


def test_the_default_learn_merges_its_share_of_the_task_vector(project, dusk):
    def learnt(merge):
        project.revert(1)
        changed = configure(project, duct_plus={"merge": merge}, gate={"enabled": False})
        return weights(changed.learn(dusk, "dusk", epochs=1).number)

    def weights(version):
        return parameters_to_vector(load(project, version).model.backbone.parameters())

    whole = learnt(1) - weights(1)
    assert whole.abs().max() > 1e-4
    torch.testing.assert_close(learnt(0.25) - weights(1), whole / 4, atol=1e-6, rtol=0)


def test_the_default_learn_ends_by_retraining(project, day):
    rows = []
    for share in (0, 1):
        project.revert(1)
        changed = configure(project, training={"retraining": share}, gate={"enabled": False})
        version = changed.learn(day, "day", epochs=1)
        rows.append(load(project, version.number).model.head.rows)
    assert not torch.allclose(*rows, atol=1e-3)
