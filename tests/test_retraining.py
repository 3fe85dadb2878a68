import pytest
import torch

from edgecdl.config import Config
from edgecdl.methods.jobs import LearnJob
from edgecdl.methods.retraining import retrain_head
from edgecdl.methods.training import classify, embed_all
from tests.support import labelled


@pytest.mark.parametrize(("share", "mended"), [(0, False), (1, True)])
def test_retraining_mends_a_head_from_new_and_replayed_images(project, share, mended):
    model = project.versions.load(1).model
    rows = model.head.rows.data
    rows[0, 1:] = rows[0, 0] + 0.1 * rows[0, [2, 1]]  # two classes have lost their places
    images, unseen = labelled(5), labelled(6)
    data, replay = images[images.labels < 2], images[images.labels == 2]
    config = Config().override(training={"retraining": share})
    job = LearnJob(model, "day", data, replay, torch.ones(len(replay), dtype=bool), {}, {}, config)
    backbone = [parameter.clone() for parameter in model.backbone.parameters()]
    torch.manual_seed(0)
    retrain_head(job, embed_all(model, data.images), data.labels)
    accuracy = (classify(model, unseen.images) == unseen.labels).float().mean()
    assert bool(accuracy > 0.9) == mended
    assert all(map(torch.equal, backbone, model.backbone.parameters()))
