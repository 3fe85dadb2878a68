import numpy as np
import ot
import pytest
import torch
from torch.nn.functional import normalize

from edgecdl.config import Ldaucid
from edgecdl.methods.ldaucid import PseudoData, sliced_wasserstein, sum_terms
from edgecdl.model.head import Head
from edgecdl.rounds.consolidation import typicality
from edgecdl.rounds.field import Field
from edgecdl_runtime.errors import NumericalError
from edgecdl_runtime.statistics.gmm import Gmm


def two_classes(variance):
    head = Head(2, ["a", "b"])
    head.set_rows("day", torch.arange(2), torch.eye(2))
    counts, variances = np.array([900, 100]), np.full((2, 2), variance)
    return head, Gmm(model="m", counts=counts, means=np.eye(2), variances=variances)


def test_sliced_wasserstein_matches_a_hand_computed_case():
    first, second = torch.tensor([[0.0, 0], [1, 0]]), torch.tensor([[4.0, 1], [2, 1]])
    along_x, along_y = (2**2 + 3**2) / 2, 1
    assert sliced_wasserstein(first, second, torch.eye(2)) == 2 * (along_x + along_y) / 2


def test_sliced_wasserstein_matches_pot():
    torch.manual_seed(0)
    first, second = torch.randn(40, 8).double(), 2 * torch.rand(40, 8).double()
    directions = normalize(torch.randn(8, 50).double(), dim=0)
    theirs = ot.sliced_wasserstein_distance(first, second, projections=directions)
    torch.testing.assert_close(sliced_wasserstein(first, second, directions), 8 * theirs**2)


def test_identical_sets_have_no_distance_and_a_finite_gradient():
    points = torch.randn(10, 3, generator=torch.manual_seed(0), requires_grad=True)
    distance = sliced_wasserstein(points, points.detach().flip(0), torch.eye(3))
    distance.backward()
    assert distance == 0
    assert not points.grad.any()


def test_pseudo_data_is_confident_and_even_over_the_classes():
    torch.manual_seed(0)
    head, gmm = two_classes(variance=0.5)
    pseudo = PseudoData(gmm, head, confidence=0.9)
    assert 500 < len(pseudo.labels) < 1000
    draws, labels = pseudo.sample(200)
    assert labels.bincount().tolist() == [100, 100]
    assert head(draws).softmax(1)[torch.arange(200), labels].min() > 0.9


def test_a_head_that_is_sure_of_no_draw_stops_the_round():
    head, gmm = two_classes(variance=0.1)
    head.set_rows("day", torch.arange(2), torch.ones(2, 2))
    with pytest.raises(NumericalError, match="no draw from the GMM"):
        PseudoData(gmm, head, confidence=0.9)


def test_the_loss_is_the_four_terms_of_equation_4():
    """With point-like Gaussians on the axes, each term has a closed form."""
    torch.manual_seed(0)
    head, gmm = two_classes(variance=0.0)
    pseudo, config = PseudoData(gmm, head, 0.9), Ldaucid(alignment=3, projections=20_000)
    target = torch.eye(2) + torch.tensor([0.3, 0.4])
    replayed = torch.eye(2) + torch.tensor([1.0, 0])
    on_draws = np.log1p(np.exp(-16))
    on_replay = (0 + np.log(2)) / 2  # one is far inside its class, the other on the boundary
    target_shift, replay_shift = 0.3**2 + 0.4**2, 1.0

    loss = sum_terms(head, pseudo, target, replayed, torch.arange(2), config)
    expected = on_draws + on_replay + 3 * target_shift + 3 * replay_shift
    assert loss.item() == pytest.approx(expected, rel=0.02)
    loss = sum_terms(head, pseudo, target, replayed[:0], torch.arange(0), config)
    assert loss.item() == pytest.approx(on_draws + 3 * target_shift, rel=0.02)


def test_images_rank_by_their_distance_from_their_class_mean_up_to_the_nearest_ten():
    embeddings = torch.tensor([[0.0], [0.4], [0.5], [1.0], [-0.2], [-0.9], [-0.3]])
    labels = torch.tensor([0, 0, 0, 0, 1, 1, 1])
    gmm = Gmm.fit("m", embeddings.numpy(), labels.numpy(), 2)
    assert typicality(embeddings, labels, gmm).tolist() == [2, 1, 0, 3, 1, 2, 0]
    embeddings, labels = torch.linspace(0, 1, 20)[:, None], torch.zeros(20, dtype=torch.long)
    ranks = typicality(embeddings, labels, Gmm.fit("m", embeddings.numpy(), labels.numpy(), 1))
    assert (ranks < 10).nonzero()[:, 0].tolist() == list(range(5, 15))
    assert ranks.max() == 10


def test_with_labels_the_distance_is_that_within_each_class_by_its_share():
    torch.manual_seed(0)
    first, second, directions = torch.randn(30, 4), torch.randn(30, 4), torch.eye(4)
    labels = (torch.arange(30) % 3).clamp(max=1)
    parts = [
        sliced_wasserstein(first[own], second[own], directions)
        for own in (labels == 0, labels == 1)
    ]
    found = sliced_wasserstein(first, second, directions, labels)
    torch.testing.assert_close(found, parts[0] / 3 + 2 * parts[1] / 3)


def test_devices_statistics_give_the_samples_gaussians_the_fields_mix_and_spread():
    random, labels = np.random.default_rng(0), torch.arange(4000) % 2
    samples = torch.tensor(random.normal(0, 1, (4000, 8)))
    seen = Gmm.fit("m", random.normal(0, 0.5, (4000, 8)), labels.numpy(), 2)
    field = Field(torch.tensor([899.0, 99]), (seen,)).beside(samples, labels)
    later = Gmm.fit("new", 2 * samples.numpy(), labels.numpy(), 2)
    found = field.as_seen(later, labels, field.weights(labels))
    assert found.counts == pytest.approx([3600, 400], rel=1e-3)
    assert found.variances.mean(1) == pytest.approx([1, 1], rel=0.05)
