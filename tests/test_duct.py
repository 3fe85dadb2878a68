import numpy as np
import ot
import pytest
import torch
from torch.nn.functional import normalize

from edgecdl.config import Config
from edgecdl.methods import duct
from edgecdl.methods.jobs import Expert, LearnJob
from edgecdl.model.backbone import fetch
from edgecdl.model.head import Head
from edgecdl.model.inference import classify
from edgecdl.model.student import Model
from edgecdl_runtime.errors import NumericalError
from tests.support import CLASSES, QUICK, SIZE, labelled, write_weights


@pytest.fixture(params=["test_resnet", "test_vit"])
def start(request, tmp_path):
    """A fresh model, its pretrained weights and no experts."""
    file = write_weights(tmp_path / "weights.safetensors", request.param)
    spec, pretrained = fetch(request.param, SIZE, file)
    model = Model(spec, pretrained)
    model.head.add_classes(CLASSES)
    return model, pretrained, {}


def job_for(start, domain, data, **settings):
    model, pretrained, experts = start
    config = Config().override(**QUICK).override(duct=settings)
    return LearnJob(
        model,
        domain,
        data,
        data[:0],
        torch.empty(0),
        pretrained,
        experts,
        config,
    )


def test_class_centres_and_similarity_match_a_hand_computed_case():
    embeddings = torch.tensor([[2.0, 0], [4, 0], [0, 1]])
    before = duct.class_centres(embeddings, torch.tensor([0, 0, 1]))
    assert before.tolist() == [[3, 0], [0, 1]]
    after = torch.tensor([[3.0, 4], [0, 7]])
    assert duct.similarity(before, after) == pytest.approx((0.6 + 1) / 2)


def test_incremental_merging_equals_one_shot_merging(start):
    """Each expert, trained alone and unscaled, gives φ_t − φ₀; Sim is computed afresh."""
    model, pretrained, _ = start
    expected = {name: pretrained[name].clone() for name, _ in model.backbone.named_parameters()}
    for seed, light in enumerate((1.0, 0.5, 0.2)):
        data = labelled(seed, per_class=6, light=light)
        torch.manual_seed(seed)
        alone = job_for(start, "alone", data, merge=1, similarity=False)
        raw, _ = duct.train_expert(alone, torch.arange(3), data)
        tuned = Model(model.spec, pretrained)
        duct.add_task_vector(tuned.backbone, raw.task_vector, 1)
        with torch.no_grad():
            centres = [
                torch.stack([net.embed(data.images.pixels()[c::3]).mean(0) for c in range(3)])
                for net in (Model(model.spec, pretrained), tuned)
            ]
        sim = float((normalize(centres[0]) * normalize(centres[1])).sum(1).mean())
        for name in expected:
            expected[name] += 0.3 * sim * raw.task_vector[name]

        torch.manual_seed(seed)
        duct.learn(job_for(start, f"domain {seed}", data, merge=0.3))
    assert any(not torch.equal(expected[name], pretrained[name]) for name in expected)
    for name, parameter in model.backbone.named_parameters():
        torch.testing.assert_close(parameter, expected[name], atol=2e-4, rtol=0)


def test_duct_learns_with_no_replay_and_leaves_batch_norm_statistics_alone(start):
    model, pretrained, _ = start
    torch.manual_seed(0)
    duct.learn(job_for(start, "day", labelled(0, per_class=60), merge=1, similarity=False))
    held_out = labelled(1)
    assert (classify(model, held_out.images) == held_out.labels).float().mean() > 0.6
    for name, buffer in model.backbone.named_buffers():
        assert torch.equal(buffer, pretrained[name])


def test_a_domain_learnt_again_keeps_one_block_and_the_mean_task_vector(start):
    model, pretrained, experts = start
    names = [name for name, _ in model.backbone.named_parameters()]
    for value, images in ((1.0, 30), (5.0, 10)):
        vector = {name: torch.full_like(pretrained[name], value) for name in names}
        expert = Expert(vector, torch.arange(3), torch.eye(3), images)
        duct.merge(job_for(start, "day", labelled(0, 1)), expert)
    assert list(experts) == ["day"]
    for name, parameter in model.backbone.named_parameters():
        torch.testing.assert_close(parameter, pretrained[name] + 2)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_transport_recovers_a_permuted_set_of_classes_at_any_scale(scale):
    torch.manual_seed(0)
    centres, rows, order = scale * torch.randn(12, 16), torch.randn(12, 16), torch.randperm(12)
    old_centres = centres[order] + 0.05 * scale * torch.randn(12, 16)
    moved = duct.transport(rows, centres, old_centres, entropy=0.01)
    torch.testing.assert_close(moved, rows[order], atol=1e-3, rtol=0)


def test_the_plan_approaches_pots_exact_solver():
    random = np.random.default_rng(0)
    new, old = random.normal(size=(2, 6, 4))
    uniform, cost = np.full(6, 1 / 6), ot.dist(new, old)
    plan = duct.transport_plan(torch.tensor(new), torch.tensor(old), entropy=0.004).numpy()
    assert (plan * cost).sum() == pytest.approx(ot.emd2(uniform, uniform, cost), rel=0.01)
    np.testing.assert_allclose([plan.sum(0), plan.sum(1)], 1 / 6, rtol=duct.MARGINAL_TOLERANCE)


def test_a_plan_that_has_not_converged_stops_the_round():
    torch.manual_seed(0)
    with pytest.raises(NumericalError, match=r"raise duct\.entropy"):
        duct.transport_plan(torch.randn(30, 4), torch.randn(30, 4), entropy=1e-7)


def test_transport_moves_only_the_classes_that_two_domains_share():
    head, axes = Head(4, ["a", "b", "c"]), torch.eye(4)
    head.set_rows("old", torch.arange(3), axes[:3])
    old = Expert({}, torch.arange(3), axes[:3], 1)
    new = Expert({}, torch.tensor([1]), axes[1:2], 1)
    duct.transport_block(
        head, "old", old, new, axes[3:], Config().override(duct={"transport": 0.5})
    )
    expected = torch.stack([axes[0], (axes[1] + axes[3]) / 2**0.5, axes[2]])
    torch.testing.assert_close(head.get_rows("old", torch.arange(3)), expected)


def test_a_class_takes_its_best_row_of_any_block():
    head = Head(2, ["a", "b"])
    head.set_rows("first", torch.tensor([0, 1]), torch.tensor([[1.0, 0], [-1, 0]]))
    head.set_rows("second", torch.tensor([0]), torch.tensor([[0.0, 5]]))
    logits = head(torch.tensor([[0.6, 0.8]]))
    torch.testing.assert_close(logits, 16 * torch.tensor([[0.8, -0.6]]))
