import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from tests.devices import count_operations
from workbench.core.backend import Backend, to_numpy
from workbench.inference.batched_hmm import smooth_hidden_states
from workbench.inference.batched_smoother import smooth_chains
from workbench.inference.dense import invert_positive_definite
from workbench.inference.smoother import GaussianChain


@pytest.fixture(params=["host", "device"])
def backend(request):
    return Backend("cpu" if request.param == "host" else request.getfixturevalue("device"), "float64")


def make_gaussian_problem(model_count, lengths, is_shared=False, n=3):
    """Return time-varying chains, and evidence of rank 2 with a gap at the second step."""
    rng, trial_count, step_count = np.random.default_rng(0), len(lengths), max(lengths)
    roots = rng.normal(size=(model_count, step_count + 1, n, n))
    covariances = roots @ roots.mT + np.eye(n) / 10
    chain = GaussianChain(
        A=rng.normal(size=(model_count, step_count, n, n)) / 2,
        Q=covariances[:, 1:],
        drift=rng.normal(size=(model_count, trial_count, step_count, n)),
        m0=rng.normal(size=(model_count, 1, n)),
        P0=covariances[:, 0],
    )
    W = rng.normal(size=(model_count, 1 if is_shared else trial_count, step_count, 2, n))
    W[:, :, 1:2] = 0
    h = (W.mT @ rng.normal(size=(model_count, trial_count, step_count, 2, 1)))[..., 0]
    is_valid = np.arange(step_count) < np.array(lengths)[: 1 if is_shared else None, None]
    return chain, W.mT @ W, h, is_valid


def smooth_on(backend, chain, *arrays):
    return smooth_chains(GaussianChain(*map(backend.to_device, chain)), *map(backend.to_device, arrays))


def solve_densely(A, Q, drift, m0, P0, J, h):
    step_count, n = h.shape
    difference = np.eye(step_count * n)
    difference[n:, :-n] -= block_diag(*A[: step_count - 1], np.zeros((0, 0)))
    mixing = np.linalg.inv(difference)
    prior_mean = mixing @ np.concatenate([m0, *drift[: step_count - 1]])
    prior_cov = mixing @ block_diag(P0, *Q[: step_count - 1]) @ mixing.T
    prior_precision = np.linalg.inv(prior_cov)
    cov, shift = np.linalg.inv(prior_precision + block_diag(*J)), prior_precision @ prior_mean + h.ravel()
    log_evidence = shift @ cov @ shift - prior_mean @ prior_precision @ prior_mean
    log_evidence += np.linalg.slogdet(cov)[1] - np.linalg.slogdet(prior_cov)[1]
    blocks = cov.reshape(step_count, n, step_count, n)
    diagonal, cross = (np.moveaxis(blocks.diagonal(offset, 0, 2), 2, 0) for offset in (0, -1))
    return (cov @ shift).reshape(-1, n), diagonal, cross, log_evidence / 2


@pytest.mark.parametrize(
    ("lengths", "is_shared"), [([1], False), ([2, 1], False), ([13, 6, 0, 3], False), ([6, 6, 6], True)]
)
def test_smoothed_moments_match_a_dense_solve(backend, lengths, is_shared):
    chain, J, h, is_valid = make_gaussian_problem(2, lengths, is_shared)
    moments = [to_numpy(array) for array in smooth_on(backend, chain, J, h, is_valid)]
    for model, (trial, length) in itertools.product(range(2), enumerate(lengths)):
        mean, cov, cross, log_evidence = (array[model, trial % array.shape[1]] for array in moments)
        assert not (mean[length:].any() or cov[length:].any() or cross[max(length - 1, 0) :].any())
        if not length:
            assert log_evidence == 0
            continue
        A, Q, drift, m0, P0 = (array[model] for array in chain)
        evidence = J[model, trial % J.shape[1], :length], h[model, trial, :length]
        expected = solve_densely(A, Q, drift[trial], m0[0], P0, *evidence)
        actual = mean[:length], cov[:length], cross[: length - 1], log_evidence
        for actual_array, expected_array in zip(actual, expected, strict=True):
            assert_allclose(actual_array, expected_array, atol=1e-8)


def test_constant_parameters_without_a_model_axis_are_broadcast(backend):
    chain, J, h, is_valid = make_gaussian_problem(2, [7, 4])
    constant = GaussianChain(chain.A[0, :1], chain.Q[0, :1], chain.drift[0, :1, :1], chain.m0[0], chain.P0[0])
    repeated = GaussianChain(
        *(np.broadcast_to(a, b.shape).copy() for a, b in zip(constant, chain, strict=True))
    )
    actual, expected = (smooth_on(backend, prior, J, h, is_valid) for prior in (constant, repeated))
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(to_numpy(actual_array), to_numpy(expected_array), atol=1e-10)


def make_hmm_problem(model_count, lengths, transition_chain_count, chain_count=2, state_count=3):
    rng = np.random.default_rng(0)
    is_valid = (np.arange(max(lengths)) < np.array(lengths)[:, None])[None]
    log_likelihood = rng.normal(size=(model_count, *is_valid.shape[1:], chain_count, state_count))
    log_transition = rng.normal(size=(model_count, transition_chain_count, state_count, state_count))
    # The likelihoods favour a forbidden transition, by more than float64 can hold as a probability.
    log_transition[:, :, 0, 2] = log_transition[:, :, 2, 0] = -np.inf
    log_likelihood[:, 0, 0, 0, 0] += 900
    log_likelihood[:, 0, 1:2, 0, 2] += 901
    log_likelihood *= is_valid[..., None, None]
    return log_likelihood, is_valid, rng.normal(size=(model_count, state_count)), log_transition


def enumerate_paths(log_likelihood, log_initial, log_transition):
    step_count, state_count = log_likelihood.shape
    paths = np.array(list(itertools.product(range(state_count), repeat=step_count)))
    scores = log_initial[paths[:, 0]] + log_likelihood[range(step_count), paths].sum(axis=1)
    scores += log_transition[paths[:, :-1], paths[:, 1:]].sum(axis=1)
    log_normaliser, states = np.logaddexp.reduce(scores), np.eye(state_count)[paths]
    weights = np.exp(scores - log_normaliser)
    counts = np.einsum("p,ptj,ptk->jk", weights, states[:, :-1], states[:, 1:])
    return np.tensordot(weights, states, 1), counts, log_normaliser


@pytest.mark.parametrize(("lengths", "transition_chain_count"), [([1], 1), ([6, 3, 0], 1), ([7, 1], 2)])
def test_hidden_states_match_enumeration(backend, lengths, transition_chain_count):
    problem = log_likelihood, _, log_initial, log_transition = make_hmm_problem(
        2, lengths, transition_chain_count
    )
    expected = np.zeros_like(log_likelihood), np.zeros_like(log_transition), np.zeros(2)
    for model, trial, chain in itertools.product(range(2), np.flatnonzero(lengths), range(2)):
        sequence, matrix = (
            (model, trial, slice(lengths[trial]), chain),
            (model, chain % transition_chain_count),
        )
        terms = enumerate_paths(log_likelihood[sequence], log_initial[model], log_transition[matrix])
        for total, index, term in zip(expected, (sequence, matrix, model), terms, strict=True):
            total[index] += term
    for actual, total in zip(smooth_hidden_states(*map(backend.to_device, problem)), expected, strict=True):
        assert_allclose(to_numpy(actual), total, atol=1e-10)


def test_both_primitives_stay_on_the_device_with_a_fixed_operation_count():
    backend = Backend("meta", "float64")

    def count_both(model_count, trial_count):
        lengths = [20] * trial_count
        problem = make_hmm_problem(model_count, lengths, 1, chain_count=trial_count)
        return (
            count_operations(lambda: smooth_on(backend, *make_gaussian_problem(model_count, lengths))),
            count_operations(lambda: smooth_hidden_states(*map(backend.to_device, problem))),
        )

    assert count_both(2, 2) == count_both(5, 9)


def test_an_indefinite_matrix_on_the_device_gives_nan_for_that_matrix_alone(device):
    matrices = Backend(device, "float64").array([np.eye(2), [[1, 2], [2, 1]]])
    assert_allclose(to_numpy(invert_positive_definite(matrices)[1]), [0, np.nan])


def test_batches_halve_after_an_out_of_memory_error():
    def list_items(batch):
        if batch.stop - batch.start > 3:
            raise RuntimeError("CUDA out of memory")
        return list(range(batch.start, batch.stop))

    assert Backend().map_batches(list_items, 7, item_bytes=8) == [[0, 1, 2], [3, 4, 5], [6]]
    with pytest.raises(RuntimeError, match="out of memory"):
        Backend().map_batches(lambda _batch: list_items(slice(0, 9)), 7, item_bytes=8)
