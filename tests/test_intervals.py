"""Printed figures: their intervals, the gain of a round, and the meaning of confidence."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch.nn.functional import one_hot

from edgecdl.data.groups import find_groups
from edgecdl.data.sets import Labelled
from edgecdl.model.inference import logits_of
from edgecdl.model.intervals import Estimate, gain, independent_count
from edgecdl.rounds.calibration import fit_temperature
from edgecdl_runtime import Classifier
from tests.support import load, run, run_json, sets_of


@pytest.mark.parametrize(("right", "count"), [(0, 5), (17, 20), (68, 68), (1, 1)])
def test_the_interval_matches_scipy(right, count):
    found = Estimate.of(right / count, count)
    expected = binomtest(right, count).proportion_ci(0.9, "wilson")
    assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_a_group_counts_as_one_image():
    assert independent_count(range(12)) == 12
    assert independent_count("aaaabbbbcccc") == 3
    assert Estimate.of(1, 12, 3).low == Estimate.of(1, 3).low < Estimate.of(1, 12).low


def test_the_gains_interval_holds_the_truth_nine_times_in_ten():
    draws = np.random.default_rng(0).multinomial(20, [0.6, 0.25, 0.15], 1000)
    found = [gain(0.3, wins, losses, 20) for wins, losses, _ in draws]
    assert np.mean([each.low <= 0.3 * 0.35 <= each.high for each in found]) >= 0.9
    assert np.mean([each.value for each in found]) == pytest.approx(0.3 * 0.35, abs=0.005)
    assert (gain(0.3, 0, 0, 0).low, gain(0.3, 0, 0, 0).high) == (-0.3, 0.3)


def test_frames_of_one_scene_are_found_to_be_a_group():
    torch.manual_seed(0)
    scenes = torch.arange(80) % 16
    found = find_groups(one_hot(scenes) + 0.02 * torch.randn(80, 16), scenes % 2)
    assert torch.equal(found, scenes)


@pytest.mark.parametrize("margin", [1.0, 5.0])
def test_calibration_brings_confidence_to_the_share_that_is_right(margin):
    truth = torch.arange(1000) % 2
    logits = margin * one_hot(torch.where(torch.arange(1000) < 150, 1 - truth, truth))
    temperature = fit_temperature(logits, Labelled(None, truth))
    assert (logits / temperature).softmax(1).amax(1).mean() == pytest.approx(0.85, abs=0.01)


def test_an_export_has_its_versions_calibration(project, learnt):
    model, guard = load(project, 1).model, sets_of(project).guard()
    assert model.head.temperature != 1
    classifier = Classifier(learnt / "model.edgecdl")
    found = [classifier.predict(frame).confidence for frame in guard.images.pixels().numpy()]
    assert found == pytest.approx(logits_of(model, guard.images).softmax(1).amax(1), abs=1e-3)


def test_accuracies_are_printed_with_their_counts_and_intervals(project, day):
    where, guard = ("--project", project.folder), project.log()[0].round.guard["day"]
    assert guard.count == len(sets_of(project).guard())
    assert guard.low < Estimate.of(guard.value, guard.count).low  # for its groups
    assert f"day {guard}" in run("log", *where).stdout
    scored = run_json("eval", day, *where)
    expected = Estimate.of(scored["accuracy"], 90)
    assert scored["interval"] == [expected.low, expected.high]
    assert f"Accuracy {expected}." in run("eval", day, *where).stdout
