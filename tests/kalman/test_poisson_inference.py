"""The Poisson model's inference, against dense optimisation, quadrature and sampling."""

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from scipy import linalg, stats

import workbench as wb
from workbench.kalman import OnlineFilter, PoissonStateSpace, StateSpace, compute_bits_per_spike
from workbench.kalman.poisson.distribution import CountDistribution


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    base = PoissonStateSpace.random(2, 5, inputs=1)
    return base.replace(D=rng.normal(0, 0.3, (5, 1)), b=[0.1, -0.1], m0=[0.5, 0], d=rng.normal(0, 0.3, 5))


def simulate_with_gaps(model, step_count=7, seed=0):
    u = np.random.default_rng(seed).standard_normal((step_count, 1))
    y = model.sample(step_count, u, seed=seed).signal.values[0]
    y[2, :2] = y[4] = np.nan
    return y, u


def solve_densely(model, y, u, pooled):
    """Return the mean, covariance and ELBO of a Gaussian over all steps, optimised by L-BFGS."""
    T, n = len(y), model.states
    difference = np.eye(T * n) - np.kron(np.eye(T, k=-1), model.A)
    prior_mean = np.linalg.solve(difference, np.r_[model.m0, (u[:-1] @ model.B.T + model.b).ravel()])
    precision = difference.T @ np.linalg.inv(linalg.block_diag(model.P0, *[model.Q] * (T - 1))) @ difference
    is_observed = ~np.isnan(y.ravel())
    C, offset = np.kron(np.eye(T), model.C)[is_observed], (u @ model.D.T + model.d).ravel()[is_observed]
    site_precision = C.T * np.tile(model.R.diagonal(), T)[is_observed] @ C
    mean = torch.tensor(prior_mean, requires_grad=True)
    root = torch.tensor(
        np.linalg.cholesky(np.linalg.inv(precision + site_precision)), requires_grad=not pooled
    )
    prior = torch.distributions.MultivariateNormal(
        torch.tensor(prior_mean), precision_matrix=torch.tensor(precision)
    )
    counts, C, offset = map(torch.tensor, (y.ravel()[is_observed], C, offset))
    optimizer = torch.optim.LBFGS([mean, root], max_iter=300, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        log_rate, posterior = C @ mean + offset, torch.distributions.MultivariateNormal(mean, root @ root.T)
        rate = (log_rate + (C @ root).square().sum(1) / 2).exp()
        loss = torch.distributions.kl_divergence(posterior, prior)
        loss = loss - (counts * log_rate - rate - (counts + 1).lgamma()).sum()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    cov = (root @ root.T).detach().numpy().reshape(T, n, T, n)
    return mean.detach().numpy().reshape(T, n), np.einsum("titj->tij", cov), -float(compute_loss())


@pytest.mark.parametrize("pooled", [True, False])
def test_smoother_matches_dense_optimum(model, pooled):
    y, u = simulate_with_gaps(model)
    mean, cov, elbo = solve_densely(model, y, u, pooled)
    actual = model.smooth(y, u, pooled=pooled)
    assert_allclose(actual.state_mean[0], mean, atol=5e-3)
    assert_allclose(actual.state_cov[0], cov, atol=1e-3)
    assert float(actual.loglik) == pytest.approx(elbo, abs=1e-3)


def test_filter_matches_dense_optimum_at_each_step(model):
    y, u = simulate_with_gaps(model)
    actual, prior, total = model.filter(y, u), model, 0
    for t in range(len(y)):
        mean, cov, elbo = solve_densely(prior, y[t : t + 1], u[t : t + 1], pooled=True)
        assert_allclose(actual.state_mean[0, t], mean[0], atol=1e-2)
        assert_allclose(actual.state_cov[0, t], cov[0], atol=1e-7)
        prediction, total = model.step(mean[0], cov[0], u[t]), total + elbo
        prior = model.replace(m0=prediction.mean, P0=prediction.cov)
    assert float(actual.loglik) == pytest.approx(total, abs=2e-2)


def test_online_filter_matches_batch_filter(model):
    y, u = simulate_with_gaps(model, 30)
    expected, online = model.filter(y, u), OnlineFilter(model)
    for t in range(len(y)):
        assert_allclose(online.update(y[t], u[t]).mean, expected.state_mean[0, t], atol=1e-5)
        online.predict(u[t])
    assert online.loglik == pytest.approx(float(expected.loglik))


@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_unequal_trials_match_separate_trials(model, method):
    trials = [simulate_with_gaps(model, length, seed=length) for length in (6, 5000, 9)]
    joint = getattr(model, method)(*map(list, zip(*trials, strict=True)))
    separate = [getattr(model, method)(*trial) for trial in trials]
    for index, expected in enumerate(separate):
        length = expected.sizes["time"]
        assert_allclose(joint.state_mean[index, :length], expected.state_mean[0], atol=1e-4)
        assert_allclose(joint.state_cov[index, :length], expected.state_cov[0], atol=1e-9)
        assert joint.state_mean[index, length:].isnull().all()
    assert float(joint.loglik) == pytest.approx(sum(float(states.loglik) for states in separate))


def test_state_intervals_cover_simulated_states():
    model = PoissonStateSpace.random(3, 30)
    recording = model.sample(100, trials=30)
    for states in (model.smooth(recording), model.filter(recording)):
        z_scores = (states.state_mean - recording.latent) / np.sqrt(np.einsum("btii->bti", states.state_cov))
        assert float((abs(z_scores) < 1.645).mean()) == pytest.approx(0.9, abs=0.03)


def test_forecast_matches_sampled_futures(model):
    y, u = simulate_with_gaps(model)
    future_u = np.ones((3, 1))
    forecast = model.forecast(y, u, steps=3, future_u=future_u).isel(trial=0)
    start = model.replace(m0=forecast.state_mean[0].values, P0=forecast.state_cov[0].values)
    counts = start.sample(3, future_u, trials=200_000).signal.values
    assert_allclose(forecast.observation_mean, counts.mean(axis=0), rtol=0.02)
    assert_allclose(forecast.observation_sd, counts.std(axis=0), rtol=0.02)
    assert_allclose(forecast.observation_cov[2], np.cov(counts[:, 2].T), rtol=0.04, atol=0.02)
    for side, probability in (("low", 0.05), ("high", 0.95)):
        expected = np.quantile(counts, probability, axis=0, method="inverted_cdf")
        assert_allclose(forecast[f"observation_{side}"].sel(level=0.9), expected, atol=1)


def test_count_distribution_matches_scipy_and_has_uniform_transform():
    rng = np.random.default_rng(0)
    distribution = CountDistribution(10 ** rng.uniform(-3, 3, 20_000), 10 ** rng.uniform(-5, 1, 20_000))
    expected = stats.nbinom(
        1 / distribution.dispersion, 1 / (1 + distribution.dispersion * distribution.mean)
    )
    counts, levels = expected.rvs(random_state=0).astype(float), np.array([0.5, 0.9])
    assert_allclose(distribution.compute_cdf(counts), expected.cdf(counts), atol=1e-8)
    for probability in (0.05, 0.995):
        assert_allclose(distribution.compute_quantile(probability), expected.ppf(probability))
    assert_allclose(distribution.compute_coverage(counts, levels) / len(counts), levels, atol=0.01)


def test_bits_per_spike_matches_scipy():
    rng = np.random.default_rng(0)
    rates = rng.gamma(2, 0.3, (4, 20, 3))
    counts = rng.poisson(rates).astype(float)
    counts[0, 5:, 1] = np.nan
    gain = stats.poisson.logpmf(counts, rates) - stats.poisson.logpmf(counts, np.nanmean(counts, (0, 1)))
    assert compute_bits_per_spike(rates, counts) == pytest.approx(
        np.nansum(gain) / np.nansum(counts) / np.log(2)
    )


def test_em_recovers_dynamics_and_input_weights():
    rng = np.random.default_rng(0)
    truth = PoissonStateSpace.random(2, 20, inputs=1).replace(D=rng.normal(0, 0.3, (20, 1)))
    recording = truth.sample(60, rng.standard_normal((60, 60, 1)))
    recording.signal.values[::3, 10:30, :4] = np.nan
    fitted = PoissonStateSpace.random(2, 20, inputs=1, seed=5).fit(recording)
    assert (np.diff(fitted.history) > 0).all()
    assert_allclose(np.sort(np.linalg.eigvals(fitted.A)), np.sort(np.linalg.eigvals(truth.A)), atol=0.03)
    assert_allclose(fitted.D, truth.D, atol=0.1)
    assert fitted.score(recording) > truth.score(recording) - 1e-3


def test_fixed_parameters_are_unchanged(model):
    fitted = model.fit(*simulate_with_gaps(model, 200), iterations=3, fixed=["C", "Q"])
    for name in "CDdQ":
        assert_allclose(getattr(fitted, name), getattr(model, name))
    assert not np.allclose(fitted.A, model.A)
    with pytest.raises(wb.WorkbenchError, match="needs C to be fixed"):
        model.fit(*simulate_with_gaps(model), fixed=["d"])


def test_unclipped_burst_gives_finite_states(model):
    y, u = simulate_with_gaps(model)
    y[3, 0] = 200
    assert_allclose(model.smooth(y, u).state_mean[0], solve_densely(model, y, u, True)[0], atol=2e-2)
    assert np.isfinite(model.filter(y, u).state_mean).all()


def test_stored_model_keeps_its_observations(model, tmp_path):
    loaded = StateSpace.from_dataset(xr.load_dataset(wb.save(model.to_dataset(), tmp_path / "model.nc")))
    assert loaded.observations == "poisson"
    assert loaded.loglik(*simulate_with_gaps(model)) == model.loglik(*simulate_with_gaps(model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"Q": 0}, "Q must be"), ({"P0": "diffuse"}, "P0 must be"), ({"d": np.zeros((9, 5))}, "d cannot vary")],
)
def test_unsupported_parameters_raise(model, changes, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        model.replace(**changes)


@pytest.mark.parametrize("value", [-1, 0.5])
def test_invalid_counts_raise(model, value):
    y, u = simulate_with_gaps(model)
    y[0, 3] = value
    for infer in (lambda: model.smooth(y, u), lambda: OnlineFilter(model).update(y[0], u[0])):
        with pytest.raises(wb.WorkbenchError, match=f"channel 3 has {value}"):
            infer()
