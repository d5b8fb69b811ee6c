"""The switching LDS, against dense Gaussian algebra, enumeration and planted states."""

from itertools import product

import numpy as np
import pytest
from scipy import linalg, stats
from scipy.special import logsumexp, xlogy

from tests.switching.planted import compute_accuracy, simulate_autoregression, simulate_slds, start_em
from workbench.switching import SwitchingLDS
from workbench.switching.model import to_masked_sequences


def prepare_model(kind, states, iterations=5):
    """Return a model that was fitted with inputs and missing values, and its data."""
    rng = np.random.default_rng(0)
    y = simulate_slds(kind, 0, step_count=500, channel_count=3, size=2, infer=False).y
    y[rng.random(y.shape) < 0.1] = y[2] = np.nan
    data = to_masked_sequences(*(np.split(x, [5, 9, 200]) for x in (y, rng.standard_normal((500, 1)))))
    model = SwitchingLDS(states, kind, latents=2, iterations=iterations).fit(data)
    return model, data


def build_dense_prior(emission, path, u):
    """Return the mean and the precision of one trial's stacked latents, given its states."""
    n, step_count = emission.weights.shape[1], len(path)
    difference, offsets = np.eye(n * step_count), np.zeros((step_count, n))
    for t in range(1, step_count):
        difference[t * n : (t + 1) * n, (t - 1) * n : t * n] = -emission.weights[path[t], :, -n:]
        offsets[t] = emission.weights[path[t], :, :-n] @ [1, *u[t]]
    noise = linalg.block_diag(np.eye(n), *emission.covariance[list(path[1:])])
    return np.linalg.solve(difference, offsets.ravel()), difference.T @ np.linalg.inv(noise) @ difference


def enumerate_trial(model, y, u, probability):
    """Return the exact log-likelihood, and q(x) and the ELBO after a sweep from the state `probability`."""
    emission, is_observed = model.emission, ~np.isnan(y.ravel())
    C = np.kron(np.eye(len(y)), emission.loadings[:, 1:])[is_observed]
    residual, noise = (
        (y - emission.loadings[:, 0]).ravel()[is_observed],
        np.tile(emission.noise, len(y))[is_observed],
    )
    paths = np.array(list(product(range(model.states), repeat=len(y))))
    log_prior = np.log(
        model.chain.initial[paths[:, 0]] * model.chain.transition[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    )
    priors = [build_dense_prior(emission, path, u) for path in paths]
    evidence = [
        stats.multivariate_normal(C @ m, C @ np.linalg.solve(J, C.T) + np.diag(noise)).logpdf(residual)
        for m, J in priors
    ]
    weights = probability[np.arange(len(y)), paths].prod(axis=1)
    cov = np.linalg.inv(C.T / noise @ C + sum(w * J for w, (_, J) in zip(weights, priors, strict=True)))
    mean = cov @ (
        C.T @ (residual / noise) + sum(w * J @ m for w, (m, J) in zip(weights, priors, strict=True))
    )
    expected_priors = [
        stats.multivariate_normal(m, np.linalg.inv(J)).logpdf(mean) - np.vdot(J, cov) / 2 for m, J in priors
    ]
    expected_fit = stats.norm.logpdf(residual, C @ mean, noise**0.5).sum() - np.vdot(C.T / noise @ C, cov) / 2
    elbo = (
        logsumexp(log_prior + expected_priors) + expected_fit + stats.multivariate_normal(mean, cov).entropy()
    )
    return logsumexp(log_prior + evidence), mean, elbo


@pytest.mark.parametrize("states", [1, 2])
def test_a_sweep_matches_dense_algebra_and_bounds_the_likelihood(states):
    model, data = prepare_model("gaussian", states)
    data = data.select_trials([0, 1]).truncate_trials(np.array([5, 4]))
    (likelihood, (chain, emission, previous, _), _), data = model._infer_task(data), model._standardize(data)
    probability = np.random.default_rng(0).dirichlet(np.ones(states), (2, 5))
    posterior = likelihood.infer(chain, emission, previous._replace(probability=probability[None]))
    exact, means, elbos = zip(
        *(enumerate_trial(model, data.y[i, :n], data.u[i], probability[i]) for i, n in enumerate([5, 4])),
        strict=True,
    )
    np.testing.assert_allclose(posterior.latents.mean.ravel(), np.concatenate(means), atol=1e-8)
    assert posterior.log_likelihood[0] == pytest.approx(sum(elbos), rel=1e-9)
    if states == 1:
        assert posterior.log_likelihood[0] == pytest.approx(sum(exact), rel=1e-9)
    else:
        assert posterior.log_likelihood < previous.log_likelihood < sum(exact)


def test_the_poisson_bound_is_close_below_the_likelihood():
    model, data = prepare_model("poisson", 1)
    data, rng = data.select_trials([0]).truncate_trials(np.array([5])), np.random.default_rng(0)
    posterior, data = model._infer_task(data).fit.posterior, model._standardize(data)
    mean, precision = build_dense_prior(model.emission, [0] * 5, data.u[0])
    x = rng.multivariate_normal(mean, np.linalg.inv(precision), 200_000).reshape(-1, 5, 2)
    rates = np.exp(x @ model.emission.loadings[:, 1:].T + model.emission.loadings[:, 0])
    densities = np.nansum(xlogy(data.y, rates) - rates + 1 + stats.poisson.logpmf(data.y, 1), axis=(1, 2))
    exact = logsumexp(densities) - np.log(len(x))
    assert exact - 0.2 < posterior.log_likelihood < exact + 0.05


@pytest.mark.parametrize("kind", ["gaussian", "poisson"])
def test_every_iteration_raises_the_bound(kind):
    model, data = prepare_model(kind, 3, iterations=0)
    likelihood, fit = start_em(model, data)
    for _ in range(30):
        previous, fit = fit, model._em.run_iteration(likelihood, fit)
        assert fit.objective > previous.objective


@pytest.mark.parametrize("has_bursts", [False, True])
def test_counts_that_span_orders_of_magnitude_are_fitted_better_than_by_constant_rates(has_bursts):
    rng = np.random.default_rng(0)
    log_rates = simulate_autoregression(0, 600) @ rng.normal(0, 0.45 * (not has_bursts), (2, 12)) - 3
    y = rng.poisson(np.exp(log_rates)).astype(float)
    y[300, :3] += 300 * has_bursts
    y[400] += 40 * has_bursts
    model = SwitchingLDS(2, "poisson", latents=2, iterations=20).fit(y)
    assert model.score(y) > 0.5 * stats.poisson.logpmf(y, y.mean(axis=0)).mean()
    assert model.score(y) > model.history[-1] / y.size - 0.02  # inference from no posterior is as good


@pytest.mark.parametrize("seed", [200, 201])
@pytest.mark.parametrize("kind", ["gaussian", "poisson"])
def test_accuracy_is_near_that_of_the_true_model(kind, seed):
    planted = simulate_slds(kind, seed)
    probability = SwitchingLDS(3, kind).fit(planted.y).infer(planted.y)["state_probability"].values
    assert (
        compute_accuracy(probability, planted.states)
        > compute_accuracy(planted.true_probability, planted.states) - 0.05
    )


def test_forecasts_are_calibrated_and_missing_values_are_imputed():
    y = simulate_slds("gaussian", 0, step_count=6000, infer=False).y
    model, trials = SwitchingLDS(3, iterations=20).fit(y[:2000]), y[2000:].reshape(200, 20, -1)
    forecast = model.forecast(trials[:, :16], 4, samples=200)
    assert (
        (forecast["low"] <= trials[:, 16:]) & (trials[:, 16:] <= forecast["high"])
    ).mean() == pytest.approx(0.9, abs=0.03)
    imputed = model.predict(np.where(np.arange(10) == 0, np.nan, trials))[..., 0]
    assert np.std(imputed - trials[..., 0]) < 0.6  # the observation noise is 0.5


def test_the_spectrum_integrates_to_the_variance():
    y = simulate_slds("gaussian", 0, state_count=1, infer=False).y
    spectrum = SwitchingLDS(1, iterations=20).fit(y).compute_spectra()
    np.testing.assert_allclose(spectrum.mean("frequency")[0] / 2, y.var(axis=0), rtol=0.1)
