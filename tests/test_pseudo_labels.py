"""The labelling, on embeddings whose classes, conditions and strays are known."""

import pytest
import torch
from torch.nn.functional import normalize, one_hot

from edgecdl.config import LdaucidPlus
from edgecdl.methods.neighbours import Graph
from edgecdl.methods.opinions import Knowledge
from edgecdl.methods.pseudo_labels import UNANSWERED, Stream, balance, pseudo_labels

AXES = torch.eye(32)
COMMON, LIGHT, JUNK = AXES[29:]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def embeddings(labels, shift=0):
    return normalize(AXES[labels] + COMMON + shift + 0.08 * torch.randn(len(labels), 32))


def knowledge(classes=3, names=None):
    labels = torch.arange(20 * classes) % classes
    meaningless = normalize(COMMON + 0.2 * torch.randn(24, 32))
    return Knowledge(embeddings(labels), labels, names, meaningless)


def label(logits, seen, known, answers=None, weights=None):
    given = torch.full((len(seen),), UNANSWERED)
    for index, name in (answers or {}).items():
        given[index] = name
    stream = Stream(
        logits, seen, seen, given, torch.ones(len(seen)) if weights is None else weights
    )
    return pseudo_labels(stream, known, LdaucidPlus())


def test_smoothing_matches_the_closed_form_across_chunks():
    features, start = embeddings(torch.arange(600) % 3), torch.rand(600, 3).softmax(1)
    others = (features @ features.T).fill_diagonal_(-1).topk(5).indices
    graph = torch.zeros(600, 600).scatter(1, others, 1)
    graph = graph + graph.T
    scales = graph.sum(1).rsqrt()
    expected = torch.linalg.solve(torch.eye(600) - 0.8 * scales[:, None] * graph * scales, start)
    found = Graph(features, 5).smooth(start)
    torch.testing.assert_close(found, normalize(expected, p=1), atol=3e-3, rtol=0)


def test_balance_runs_from_no_change_to_equal_classes_in_the_fields_mix():
    vote = (torch.randn(200, 4) + torch.tensor([2.0, 1, 0, 0])).log_softmax(1)
    weights = torch.rand(200)
    torch.testing.assert_close(balance(vote, weights, 0), vote.exp())
    mix = weights @ balance(vote, weights, 1) / weights.sum()
    torch.testing.assert_close(mix, torch.full((4,), 0.25))


def test_neighbours_outvote_stray_mistakes_with_nothing_else_to_go_by():
    truth, nothing = torch.arange(90) % 3, torch.empty(0, 32)
    guessed = torch.cat([(truth[:15] + 1) % 3, truth[15:]])
    unaided = Knowledge(nothing, truth[:0], None, nothing)
    assert torch.equal(label(4.0 * one_hot(guessed), embeddings(truth), unaided).labels, truth)


def test_the_teacher_mends_a_class_that_the_student_misses():
    truth = torch.arange(90) % 3
    logits = 2.0 * one_hot(truth.clamp(max=1), 3)
    found = label(logits, embeddings(truth, LIGHT / 2), knowledge())
    assert torch.equal(found.labels, truth)
    assert (found.contested, found.foreign.any()) == (0, False)


def test_names_vote_only_as_far_as_they_find_the_labelled_classes():
    assert knowledge(names=AXES[:3]).names_weight == 2
    assert knowledge(names=AXES[[0, 2, 1]]).names_weight == pytest.approx(0, abs=1e-9)
    assert knowledge(classes=4, names=AXES[[0, 1, 3, 2]]).names_weight < 0.05


@pytest.mark.parametrize("sizes", [(180, 10, 10), (100, 100, 0), (200, 0, 0)])
def test_a_skewed_stream_is_not_shared_out_though_its_lighting_varies(sizes):
    truth = torch.arange(3).repeat_interleave(torch.tensor(sizes))
    lit = (torch.arange(200) % 2)[:, None] * LIGHT / 2
    found = label(
        5.0 * one_hot(truth, 3) + torch.randn(200, 3), embeddings(truth, lit), knowledge()
    )
    assert torch.equal(found.labels, truth)
    assert found.contested == 0 or sizes[1] == 0


def biased():
    """A stream of both classes, which a shift makes both models call by one name."""
    truth = torch.arange(200) % 2
    seen = normalize(AXES[truth] / 2 + 2 * AXES[0] + 2 * COMMON + 0.08 * torch.randn(200, 32))
    return truth, torch.tensor([8.0, 0]) + one_hot(truth), seen


def test_a_bias_that_both_models_share_is_contested_until_four_answers_mend_it():
    truth, logits, seen = biased()
    alone = label(logits, seen, knowledge(2))
    assert not alone.labels.any()
    assert alone.contested == pytest.approx(0.5, abs=0.05)
    helped = label(logits, seen, knowledge(2), answers={0: 0, 1: 1, 2: 0, 3: 1})
    assert (helped.labels == truth).float().mean() > 0.9
    assert helped.contested < 0.1
    assert helped.confidence[:4].tolist() == [1] * 4


def test_images_of_no_class_are_foreign_unless_a_person_has_labelled_their_like():
    truth, strays = torch.arange(120) % 3, torch.arange(120) >= 90
    seen = embeddings(truth, LIGHT / 2)
    seen[strays] = normalize(COMMON + 2 * JUNK + 0.08 * torch.randn(30, 32))
    logits = 4.0 * one_hot(truth)
    found = label(logits, seen, knowledge())
    assert torch.equal(found.foreign, strays)
    assert not found.confidence[strays].any()
    assert not label(logits, seen, knowledge(), answers={119: 2}).foreign.any()
