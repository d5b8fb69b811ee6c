"""The pass in SIMD lanes, against the pass of one sequence at a time."""

import numpy as np
import pytest

from workbench.inference.hmm import forward_backward


@pytest.mark.parametrize(("state_count", "likelihood_scale"), [(2, 1), (9, 10), (12, 300)])
def test_long_unequal_sequences_match_separate_transition_matrices(state_count, likelihood_scale):
    rng, trial_lengths = np.random.default_rng(0), np.array([300, 0, 1, 37, 299])
    is_allowed = np.abs(np.subtract.outer(range(state_count), range(state_count))) <= 1
    log_transition = np.where(is_allowed, rng.standard_normal(is_allowed.shape), -np.inf)
    log_likelihood = likelihood_scale * rng.standard_normal((5, 300, 3, state_count))
    log_likelihood[np.arange(300) >= trial_lengths[:, None]] = 0
    actual, expected = (
        forward_backward(log_likelihood, trial_lengths, np.zeros(state_count), np.stack([log_transition] * n))
        for n in (1, 3)
    )
    np.testing.assert_allclose(actual.probability, expected.probability, atol=1e-10)
    np.testing.assert_allclose(actual.transition_counts[0], expected.transition_counts.sum(axis=0), atol=1e-9)
    assert actual.log_normaliser == pytest.approx(expected.log_normaliser, rel=1e-12)
