"""The hidden Markov models, against enumeration, closed forms and planted states."""

from itertools import product

import numpy as np
import pytest
from scipy import signal, stats
from scipy.special import logsumexp

from tests.switching.planted import compute_accuracy, draw_states, simulate_hmm, start_em
from workbench.switching import HMM
from workbench.switching.kernels import compute_log_densities, sum_weighted_moments
from workbench.switching.likelihood import StatePosterior
from workbench.switching.model import to_masked_sequences

KINDS = ["gaussian", "poisson", "autoregressive"]


def build_model(kind, states=3, **options):
    observations = "poisson" if kind == "poisson" else "gaussian"
    return HMM(states, observations, lags=int(kind == "autoregressive"), **options)


def build_irregular_trials(kind, input_count):
    """Return trials of unequal lengths with missing values, and their inputs."""
    rng = np.random.default_rng(1)
    y = simulate_hmm(kind, 0, step_count=600).y * (1 if kind == "poisson" else 7)
    y[rng.random(y.shape) < 0.15] = y[2] = np.nan
    splits = [6, 7, 12, 300]
    return np.split(y, splits), np.split(
        rng.normal(3, 2, (600, input_count)), splits
    ) if input_count else None


def compute_reference_densities(model, y, u):
    """Return log p(y[t] | state) in the data's units, with SciPy's densities of the observed entries."""
    stored = model.to_dataset()
    mean, scale = stored["channel_mean"].values, stored["channel_scale"].values
    u = (
        np.zeros((len(y), 0))
        if u is None
        else (u - stored["model_input_mean"].values) / stored["model_input_scale"].values
    )
    densities, latest = np.zeros((len(y), model.states)), np.zeros(y.shape[1])
    for t, row in enumerate(y):
        is_scored = ~np.isnan(row) & (t > 0 and ~np.isnan(y[t - 1]) if model.lags else True)
        for state in range(model.states if is_scored.any() else 0):
            linear = model.emission.weights[state] @ np.concatenate([[1], u[t], latest if model.lags else []])
            if model.is_poisson:
                densities[t, state] = stats.poisson.logpmf(row, np.exp(linear))[is_scored].sum()
            else:
                cov = (model.emission.covariance[state] * np.outer(scale, scale))[
                    np.ix_(is_scored, is_scored)
                ]
                densities[t, state] = stats.multivariate_normal(
                    (mean + scale * linear)[is_scored], cov
                ).logpdf(row[is_scored])
        latest = np.where(np.isnan(row), latest, (row - mean) / scale)
    return densities


@pytest.mark.parametrize("input_count", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_likelihood_marginals_and_path_match_enumeration(kind, input_count):
    trials, inputs = build_irregular_trials(kind, input_count)
    model = build_model(kind, iterations=3).fit(trials, inputs)
    trials, inputs, expected_total = trials[:3], inputs and inputs[:3], 0
    inferred = model.infer(trials, inputs)
    for trial, y in enumerate(trials):
        densities = compute_reference_densities(model, y, inputs and inputs[trial])
        paths = np.array(list(product(range(3), repeat=len(y))))
        weights = np.log(model.chain.initial[paths[:, 0]]) + densities[np.arange(len(y)), paths].sum(axis=1)
        weights += np.log(model.chain.transition[paths[:, :-1], paths[:, 1:]]).sum(axis=1)
        expected_total += logsumexp(weights)
        marginals = np.tensordot(np.exp(weights - logsumexp(weights)), np.eye(3)[paths], 1)
        np.testing.assert_allclose(inferred["state_probability"][trial, : len(y)], marginals, atol=1e-10)
        assert inferred["state"][trial].values.tolist() == [*paths[weights.argmax()], *[-1] * (6 - len(y))]
    assert model.compute_log_likelihood(trials, inputs)[0] == pytest.approx(expected_total, rel=1e-10)


@pytest.mark.parametrize("input_count", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_every_iteration_raises_the_objective_towards_a_stationary_point(kind, input_count):
    data = to_masked_sequences(*build_irregular_trials(kind, input_count))
    model = build_model(kind, 2, iterations=0).fit(data)
    (likelihood, fit), em = start_em(model, data), model._em
    history = [fit.objective[0]]
    for _ in range(80):
        fit = em.run_iteration(likelihood, fit)
        history.append(fit.objective[0])
    assert np.diff(history).min() > -1e-8 and history[-1] > history[0] + 1
    for field, sign in product(fit.emission._fields, (-1, 1)):
        emission = fit.emission._replace(**{field: getattr(fit.emission, field) * (1 + sign * 1e-3)})
        assert em.run_e_step(likelihood, fit._replace(emission=emission)).objective < fit.objective


@pytest.mark.parametrize("seed", range(200, 205))
@pytest.mark.parametrize("kind", KINDS)
def test_accuracy_is_near_that_of_the_true_model(kind, seed):
    planted = simulate_hmm(kind, seed)
    probability = build_model(kind).fit(planted.y).infer(planted.y)["state_probability"].values
    assert (
        compute_accuracy(probability, planted.states)
        > compute_accuracy(planted.true_probability, planted.states) - 0.02
    )
    assert (np.diff(probability.sum(axis=(0, 1))) <= 0).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["gaussian", "poisson"])
def test_states_that_differ_only_in_their_response_to_inputs_are_found(kind, seed):
    rng = np.random.default_rng(seed)
    states, u = draw_states(rng, 2, 2000, 0.98), rng.standard_normal((2000, 1))
    drive = np.array([0.8, -0.8])[states, None] * u * np.ones(3)
    y = rng.poisson(np.exp(drive)) if kind == "poisson" else rng.normal(drive)
    model = build_model(kind, 2).fit(y, u)
    assert compute_accuracy(model.infer(y, u)["state_probability"].values, states) > 0.95
    expected = np.exp(drive) if kind == "poisson" else drive
    assert np.corrcoef(model.predict(y, u).values.ravel(), expected.ravel())[0, 1] > 0.95


@pytest.mark.parametrize("width", [2, 8, 21, 70])
def test_compiled_moments_and_densities_match_einsum(width):
    rng = np.random.default_rng(0)
    rows, whitening = rng.standard_normal((2, 700, width)), rng.standard_normal((2, 3, width // 2, width))
    is_used, weights, constants = (
        rng.random((2, 700)) < 0.8,
        rng.random((2, 700, 3)) ** 40,
        rng.random((2, 3)),
    )
    weights[weights < 1e-6] = 0
    expected = np.einsum("mtk,mti,mtj->mkij", weights * is_used[..., None], rows, rows)
    np.testing.assert_allclose(sum_weighted_moments(rows, is_used, weights), expected, atol=1e-10)
    whitening = np.tril(whitening, width - width // 2)
    expected = constants[:, None] - (np.einsum("mkij,mtj->mtki", whitening, rows) ** 2).sum(axis=3) / 2
    actual = compute_log_densities(rows, is_used, whitening, constants)
    np.testing.assert_allclose(actual, expected * is_used[..., None], atol=1e-10)


def test_the_prior_does_not_inflate_a_small_variance_when_data_are_ample():
    rng = np.random.default_rng(0)
    states, y = draw_states(rng, 2, 4000, 0.98), rng.standard_normal((4000, 6))
    y[states == 0, 0] *= 0.1
    variances = HMM(2).fit(y).emission.covariance[:, 0, 0] * y[:, 0].var()
    assert variances.min() == pytest.approx(y[states == 0, 0].var(), rel=0.03)


def test_stickiness_lengthens_visits():
    y = simulate_hmm("gaussian", 0, step_count=10_000, stay=0.7).y
    weak, strong = (HMM(3, stickiness=value).fit(y).chain.transition.diagonal() for value in (0, 50_000))
    assert weak == pytest.approx(0.7, abs=0.03) and strong.min() > 0.95


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_state_keeps_finite_parameters(kind):
    data = to_masked_sequences(simulate_hmm(kind, 0, step_count=200).y)
    model = build_model(kind, stickiness=0).fit(data)
    likelihood, fit = start_em(model, data)
    posterior = StatePosterior(np.tile([1.0, 0, 0], (1, 1, 200, 1)), np.diag([199.0, 0, 0])[None])
    fit = model._em.run_iteration(likelihood, fit._replace(posterior=posterior))
    assert all(np.isfinite(values).all() for values in (*fit.chain, *fit.emission, fit.objective))


def test_an_average_reference_does_not_penalise_states():
    planted = simulate_hmm("gaussian", 3)
    dependent = np.column_stack([planted.y, -planted.y.sum(axis=1)])
    gains = [
        HMM(3).fit(y).compute_log_likelihood(y)[0] - HMM(1).fit(y).compute_log_likelihood(y)[0]
        for y in (planted.y, dependent)
    ]
    assert gains[1] == pytest.approx(gains[0], rel=0.02)


def test_the_forecast_matches_enumeration_of_future_states():
    y = simulate_hmm("autoregressive", 0).y
    model = HMM(3, lags=2).fit(y)
    forecast = model.forecast(y[:50], 3, samples=40_000).isel(trial=0)
    mean, scale = y.mean(axis=0), y.std(axis=0)
    P, first = (
        model.chain.transition,
        model.infer(y[:50])["state_probability"].values[0, -1] @ model.chain.transition,
    )
    expected = np.zeros((3, 4))
    for path in product(range(3), repeat=3):
        rows = list((y[48:50] - mean) / scale)
        for state in path:
            rows.append(model.emission.weights[state] @ np.concatenate([[1], rows[-1], rows[-2]]))
        expected += first[path[0]] * P[path[0], path[1]] * P[path[1], path[2]] * (mean + scale * rows[2:])
    np.testing.assert_allclose(forecast["mean"], expected, atol=0.04)
    np.testing.assert_allclose(forecast["state_probability"][2], first @ P @ P)


@pytest.mark.parametrize("kind", ["gaussian", "autoregressive"])
def test_forecast_intervals_cover_nine_values_in_ten(kind):
    y = simulate_hmm(kind, 0, step_count=8000).y
    trials = y[2000:].reshape(300, 20, -1)
    forecast = build_model(kind).fit(y[:2000]).forecast(trials[:, :15], 5, samples=200)
    is_covered = (forecast["low"] <= trials[:, 15:]) & (trials[:, 15:] <= forecast["high"])
    assert is_covered.mean() == pytest.approx(0.9, abs=0.03)


def test_the_spectrum_matches_welch_s_estimate():
    y = 3 * signal.lfilter([1], [1, -1.2, 0.6], np.random.default_rng(0).standard_normal(100_000))
    spectrum = HMM(1, lags=2).fit(y).compute_spectra()
    frequencies, expected = signal.welch(y, nperseg=256, detrend=False)
    np.testing.assert_allclose(spectrum["frequency"], frequencies[1:])
    np.testing.assert_allclose(spectrum[0, :-1, 0], expected[1:-1], rtol=0.15)
