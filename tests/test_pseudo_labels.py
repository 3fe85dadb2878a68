import pytest
import torch
from torch.nn.functional import normalize, one_hot

from edgecdl.config import LdaucidPlus
from edgecdl.methods.conditions import find_conditions
from edgecdl.methods.pseudo_labels import (
    Recipe,
    balance,
    choose_recipe,
    propagate,
    pseudo_labels,
    refit_mixture,
)


def clusters(labels):
    torch.manual_seed(0)
    return normalize(one_hot(labels, 8) + 0.1 * torch.randn(len(labels), 8))


def test_propagation_matches_the_dense_iteration_across_chunks():
    features = clusters(torch.arange(600) % 3)
    start = torch.rand(600, 3).softmax(1)
    values, others = (features @ features.T).fill_diagonal_(-1).topk(5)
    graph = torch.zeros(600, 600).scatter(1, others, values**3)
    graph = graph + graph.T
    scales = graph.sum(1).rsqrt()
    expected = start
    for _ in range(20):
        expected = 0.9 * (scales[:, None] * graph * scales) @ expected + 0.1 * start
    found = propagate(start, features, 5)
    torch.testing.assert_close(found, normalize(expected, p=1), atol=1e-3, rtol=0)


def test_balance_runs_from_no_change_to_equal_classes():
    torch.manual_seed(0)
    skewed = (torch.randn(200, 4) + torch.tensor([2.0, 1, 0, 0])).softmax(1)
    torch.testing.assert_close(balance(skewed, 0), skewed)
    torch.testing.assert_close(balance(skewed, 1).mean(0), torch.full((4,), 0.25))


def test_neighbours_outvote_stray_mistakes():
    truth = torch.arange(90) % 3
    guessed = torch.cat([(truth[:15] + 1) % 3, truth[15:]])
    features = clusters(truth)
    found = pseudo_labels(
        4.0 * one_hot(guessed), features, features, Recipe(True, 1), LdaucidPlus()
    )
    assert torch.equal(found.argmax(1), truth)


def test_the_streams_own_means_mend_a_class_that_the_model_half_misses():
    truth = torch.arange(90) % 3
    guessed = torch.where((truth == 2) & (torch.arange(90) < 60), 0, truth)
    found = refit_mixture((4.0 * one_hot(guessed)).softmax(1), clusters(truth))
    assert torch.equal(found.argmax(1), truth)


def test_a_narrow_stream_is_not_shared_out_among_absent_classes():
    truth = torch.arange(90) % 2
    features = clusters(truth)
    logits = 5.0 * one_hot(truth, 7) + torch.randn(90, 7) / 2
    found = pseudo_labels(logits, features, features, Recipe(), LdaucidPlus())
    assert torch.equal(found.argmax(1), truth)


def recipe_for(truth, guessed):
    features = clusters(truth)
    halves = torch.arange(len(truth)) < len(truth) / 2
    features[:, 7] += halves.float() - 0.5  # each class has two parts, with no neighbours in common
    logits = 9.0 * one_hot(guessed)

    def label(recipe):
        return pseudo_labels(logits, features, features, recipe, LdaucidPlus())

    recipe = choose_recipe(label)
    return recipe, label(recipe).argmax(1)


def test_an_even_stream_is_mended_by_its_own_means():
    truth = torch.arange(180) % 6
    guessed = torch.where((truth == 2) & (torch.arange(180) < 90), 0, truth)
    recipe, labels = recipe_for(truth, guessed)
    assert recipe == Recipe(broad=True, mixture=1)
    assert torch.equal(labels, truth)


def test_means_that_would_change_many_labels_are_left_out():
    def label(recipe):
        labels = torch.arange(100) % 4
        labels[:20] = labels[:20].roll(int(recipe.mixture))
        return one_hot(labels).float()

    assert choose_recipe(label) == Recipe(broad=True, mixture=0)


def test_a_narrow_stream_gets_the_careful_recipe():
    truth = 6 * (torch.arange(90) % 2)
    assert recipe_for(truth, truth)[0] == Recipe()


@pytest.mark.parametrize("sizes", [(400,), (100,), (300, 90), (150, 150, 150)])
def test_a_stream_is_split_by_its_conditions_and_never_by_its_classes(sizes):
    torch.manual_seed(0)
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels, axes = torch.arange(len(truth)) % 5, torch.eye(32)
    by_teacher = 3 * axes[labels] + axes[5 + truth] + 0.15 * torch.randn(len(truth), 32)
    found = find_conditions(by_teacher, labels, 5)
    assert ((found[:, None] == found) == (truth[:, None] == truth)).all()
