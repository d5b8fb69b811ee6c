"""The forward-backward pass, against enumeration of every state path."""

from itertools import product

import numpy as np
import pytest
from scipy.special import logsumexp

from workbench.inference.hmm import find_viterbi_paths, forward_backward, sample_paths


def enumerate_paths(log_likelihood, log_initial, log_transition):
    step_count, state_count = log_likelihood.shape
    paths = np.array(list(product(range(state_count), repeat=step_count)))
    weight = log_initial[paths[:, 0]] + log_transition[paths[:, :-1], paths[:, 1:]].sum(1)
    weight += log_likelihood[np.arange(step_count), paths].sum(1)
    return paths, np.exp(weight - logsumexp(weight)), logsumexp(weight)


@pytest.mark.parametrize("initial_state_count", [1, 5])
@pytest.mark.parametrize("matrix_count", [1, 3])
@pytest.mark.parametrize("likelihood_scale", [1, 100, 5000])
def test_forward_backward_matches_enumeration(likelihood_scale, matrix_count, initial_state_count):
    """At large scales, forbidden transitions force paths through states whose probabilities underflow."""
    rng, trial_lengths = np.random.default_rng(likelihood_scale), np.array([5, 3, 1])
    allowed = np.abs(np.subtract.outer(range(5), range(5))) <= 1
    log_transition = np.where(allowed, -rng.exponential(1, (matrix_count, 5, 5)), -np.inf)
    log_initial = -rng.random(5)
    log_likelihood = (
        likelihood_scale
        * rng.standard_normal((3, 5, 3, 5))
        * (np.arange(5) < trial_lengths[:, None])[..., None, None]
    )
    log_initial[initial_state_count:] = -np.inf
    posterior = forward_backward(log_likelihood, trial_lengths, log_initial, log_transition)

    probability, counts, total = np.zeros_like(log_likelihood), np.zeros_like(log_transition), 0
    for trial, chain in product(range(3), range(3)):
        step_count, matrix_index = trial_lengths[trial], chain % matrix_count
        paths, weight, log_normaliser = enumerate_paths(
            log_likelihood[trial, :step_count, chain], log_initial, log_transition[matrix_index]
        )
        probability[trial, :step_count, chain] = np.einsum("p,ptk->tk", weight, np.eye(5)[paths])
        np.add.at(counts[matrix_index], (paths[:, :-1], paths[:, 1:]), weight[:, None])
        total += log_normaliser
    np.testing.assert_allclose(posterior.probability, probability, atol=1e-9)
    np.testing.assert_allclose(posterior.transition_counts, counts, atol=1e-9)
    assert posterior.log_normaliser == pytest.approx(total, rel=1e-12)


@pytest.mark.parametrize(("step_count", "state_count"), [(128, 3), (129, 8), (300, 11)])
def test_a_long_sequence_matches_a_plain_recursion(step_count, state_count):
    rng = np.random.default_rng(0)
    likelihood, P = rng.random((step_count, state_count)), rng.random((state_count, state_count))
    forward, backward = likelihood.copy(), np.ones_like(likelihood)
    for t in range(1, step_count):
        forward[t] *= forward[t - 1] @ P
        backward[-1 - t] = P @ (likelihood[-t] * backward[-t])
    total, counts = forward[-1].sum(), P * (forward[:-1].T @ (likelihood * backward)[1:])
    posterior = forward_backward(
        np.log(likelihood)[None, :, None], np.array([step_count]), np.zeros(state_count), np.log(P)[None]
    )
    np.testing.assert_allclose(posterior.probability[0, :, 0], forward * backward / total, rtol=1e-10)
    np.testing.assert_allclose(posterior.transition_counts[0], counts / total, rtol=1e-10)
    assert posterior.log_normaliser == pytest.approx(np.log(total))


def test_viterbi_paths_match_enumeration():
    rng, trial_lengths = np.random.default_rng(0), np.array([6, 0, 1, 5])
    log_likelihood, log_initial = rng.standard_normal((4, 6, 3)), -rng.random(3)
    log_transition = np.where(np.eye(3, k=1), -np.inf, -rng.exponential(1, (3, 3)))
    expected = np.full((4, 6), -1)
    for trial in np.flatnonzero(trial_lengths):
        steps = trial, slice(trial_lengths[trial])
        paths, weight, _ = enumerate_paths(log_likelihood[steps], log_initial, log_transition)
        expected[steps] = paths[weight.argmax()]
    actual = find_viterbi_paths(log_likelihood, trial_lengths, log_initial, log_transition)
    np.testing.assert_array_equal(actual, expected)


def test_sampled_paths_have_the_frequencies_of_the_chain():
    initial, transition = np.array([0.2, 0, 0.8]), np.array([[0.5, 0.5, 0], [0, 0, 1], [0.1, 0.3, 0.6]])
    paths = sample_paths(initial, transition, np.random.default_rng(0).random((20_000, 2)))
    frequencies = np.bincount(3 * paths[:, 0] + paths[:, 1], minlength=9) / len(paths)
    np.testing.assert_allclose(frequencies, (initial[:, None] * transition).ravel(), rtol=0.08)
