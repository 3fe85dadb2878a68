from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgecdl_runtime.errors import InputError
from edgecdl_runtime.statistics.gmm import Gmm


def test_fit_matches_a_hand_computed_case():
    gmm = Gmm.fit("m", np.array([[1.0, 0], [3, 4], [5, 5]]), np.array([0, 0, 2]), classes=3)
    assert gmm.counts.tolist() == [2, 0, 1]
    assert gmm.means.tolist() == [[2, 2], [0, 0], [5, 5]]
    assert gmm.variances.tolist() == [[1, 4], [0, 0], [0, 0]]


@given(seed=st.integers(0, 999), cuts=st.lists(st.integers(0, 60), max_size=6))
def test_streaming_statistics_match_numpy_however_the_stream_is_cut(seed, cuts):
    random = np.random.default_rng(seed)
    embeddings, labels = random.normal(1000, 1, (60, 5)), np.arange(60) % 3
    parts = np.split(random.permutation(60), sorted(cuts))
    merged = reduce(Gmm.merge, [Gmm.fit("m", embeddings[part], labels[part], 3) for part in parts])
    for label in range(3):
        members = embeddings[labels == label]
        assert merged.counts[label] == len(members)
        np.testing.assert_allclose(merged.means[label], members.mean(0), rtol=1e-12)
        np.testing.assert_allclose(merged.variances[label], members.var(0), rtol=1e-9)


def test_statistics_of_another_model_are_never_merged():
    first, second = (Gmm.fit(model, np.eye(2), np.arange(2), 2) for model in "ab")
    with pytest.raises(InputError, match="cannot merge"):
        first.merge(second)


def test_a_class_of_one_image_borrows_the_pooled_variance():
    gmm = Gmm.fit("m", np.array([[0.0], [2], [0], [2], [9]]), np.array([0, 0, 0, 0, 1]), 2)
    pooled = 4 / 5
    assert gmm.smoothed_variances()[1, 0] == pytest.approx(10 * pooled / 11)


def test_statistics_survive_json_exactly():
    gmm = Gmm.fit("m", np.random.default_rng(0).normal(size=(9, 4)), np.arange(9) % 2, 2)
    read = Gmm.from_json(gmm.to_json(), "test")
    assert np.array_equal(read.means, gmm.means)
    assert np.array_equal(read.variances, gmm.variances)
