"""The Newton step of a Poisson regression, against a general-purpose optimiser."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from workbench.inference.newton import RateMoments, search_step_sizes, update_poisson_weights


def test_step_sizes_shrink_separately_and_end_at_zero():
    limits = np.array([2, 0.6, 0.01, -1])
    step_sizes, last_evaluated = search_step_sizes(lambda sizes: (limits - sizes, sizes), np.zeros(4))
    assert step_sizes.tolist() == last_evaluated.tolist() == [1, 0.5, 2**-7, 0]


def test_newton_steps_reach_the_posterior_mode_from_a_distant_start():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((300, 2)), np.array([[0.0, 0.0], [5.0, -5.0]])
    y = rng.poisson(np.exp(x @ [[1, -0.5], [0.3, 2]] - 1))
    for _ in range(30):
        shares = softmax(weights @ x.T, axis=1)
        cov = np.array([np.cov(x.T, aweights=row, bias=True) for row in shares])
        rates = RateMoments(logsumexp(weights @ x.T, axis=1), shares @ x, cov)
        weights, offsets = update_poisson_weights(
            weights, y.sum(axis=0), y.T @ x, 2.0, rates, lambda w: logsumexp(w @ x.T, axis=1)
        )

    def compute_loss(parameters, counts):
        log_rates = parameters[0] + x @ parameters[1:]
        return np.exp(log_rates).sum() - counts @ log_rates + parameters[1:] @ parameters[1:]

    for unit, counts in enumerate(y.T):
        expected = minimize(compute_loss, np.zeros(3), (counts,)).x
        assert [offsets[unit], *weights[unit]] == pytest.approx(expected, abs=1e-4)
