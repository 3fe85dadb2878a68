import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgecdl_export.rounding import balanced


@given(st.integers(0, 99), st.integers(1, 40), st.sampled_from([1, 3, 7]))
def test_weights_move_to_a_next_step_and_their_errors_cancel(seed, inputs, side):
    weights = np.random.default_rng(seed).normal(size=(5, inputs, side, side)).astype(np.float32)
    steps = np.abs(weights).max((1, 2, 3), keepdims=True) / 64
    whole, errors = (found := balanced(weights, 64)) / steps, (found - weights) / steps
    np.testing.assert_allclose(whole, whole.round(), atol=1e-3)
    np.testing.assert_allclose(np.abs(whole).max((1, 2, 3)), 64, atol=1e-3)
    assert max(np.abs(errors).max(), np.abs(errors.sum((2, 3))).max()) < 1
    assert np.abs(errors.sum((1, 2, 3))).max() <= 0.501


def test_an_output_of_zeros_stays_so():
    assert not balanced(np.zeros((2, 3, 3, 3), np.float32), 64).any()
