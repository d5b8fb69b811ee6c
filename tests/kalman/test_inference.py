import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.kalman.reference import compute_dense_posterior, make_random_covariance, make_random_model
from workbench.inference.smoother import Evidence, GaussianChain, infer_states
from workbench.kalman import OnlineFilter, StateSpace
from workbench.kalman.sequences import to_sequences


def assert_matches_dense(model, y, u, tolerance=1e-7):
    tolerances = {"rtol": tolerance, "atol": tolerance}
    smoothed, filtered = model.smooth(y, u), model.filter(y, u)
    posterior, _ = model.infer_posterior(to_sequences(y, u), smooth=True, cross=True)
    total = 0
    for trial in range(len(y)):
        inputs = None if u is None else u[trial]
        mean, cov, loglik = compute_dense_posterior(model, y[trial], inputs)
        total += loglik
        assert_allclose(smoothed.state_mean[trial], mean, **tolerances)
        assert_allclose(smoothed.state_cov[trial], np.einsum("titj->tij", cov), **tolerances)
        lagged = np.einsum("titj->tij", cov[1:, :, :-1])
        assert_allclose(posterior.cross[posterior.cov_index[trial, 1:]], lagged, **tolerances)
        t = 3 * y.shape[1] // 4
        mean, cov, _ = compute_dense_posterior(model, y[trial, : t + 1], inputs)
        assert_allclose(filtered.state_mean[trial, t], mean[t], **tolerances)
        assert_allclose(filtered.state_cov[trial, t], cov[t, :, t], **tolerances)
    assert_allclose([smoothed.loglik, filtered.loglik], total, **tolerances)


@given(
    seed=st.integers(0, 2**16),
    n=st.sampled_from([1, 2, 3, 4, 8, 9, 14, 17]),
    p=st.sampled_from([1, 2, 5, 11]),
    m=st.integers(0, 2),
    steps=st.integers(1, 9),
    varying=st.booleans(),
    full_R=st.booleans(),
    missing=st.sampled_from([0, 0.3, 0.9]),
    singular=st.booleans(),
)
def test_any_model_matches_the_dense_gaussian(seed, n, p, m, steps, varying, full_R, missing, singular):
    rng = np.random.default_rng(seed)
    singular_parameters = {"Q_rank": n // 2, "P0": 0} if singular else {}
    model = make_random_model(rng, n, p, m, steps if varying else None, full_R, **singular_parameters)
    y = rng.standard_normal((3, steps, p))
    y[rng.random(y.shape) < missing] = np.nan
    assert_matches_dense(model, y, rng.standard_normal((3, steps, m)) if m else None)


@pytest.mark.parametrize("full_R", [False, True])
@pytest.mark.parametrize("p", [2, 5])
def test_steady_state_recursion_restarts_at_a_gap(p, full_R):
    rng = np.random.default_rng(p)
    model = make_random_model(rng, 3, p, full_R=full_R, A=StateSpace.random(3).A)
    y = rng.standard_normal((2, 260, p))
    y[:, 100], y[:, 180:, 0] = np.nan, np.nan
    assert_matches_dense(model, y, None, 1e-9)
    assert (
        model.infer_posterior(to_sequences(y), smooth=False)[0].cov_index.max() < y.shape[1] - 20
    )  # the recursion reached its steady state


def test_many_trials_of_a_time_varying_model():
    rng = np.random.default_rng(0)
    assert_matches_dense(make_random_model(rng, 2, 3, steps=4), rng.standard_normal((70, 4, 3)), None)


@pytest.mark.parametrize(("n", "p", "trials", "missing"), [(6, 9, 7, 0), (13, 13, 5, 0), (37, 6, 1, 0.3)])
def test_sizes_that_are_not_multiples_of_the_block_size(n, p, trials, missing):
    rng = np.random.default_rng(n)
    y = rng.standard_normal((trials, 5, p))
    y[rng.random(y.shape) < missing] = np.nan
    assert_matches_dense(make_random_model(rng, n, p), y, None, 1e-9)


@pytest.mark.parametrize("full_R", [False, True])
@pytest.mark.parametrize("noise", [1, 1e-9])
def test_shared_rotation_equals_per_step_rotation(full_R, noise):
    model = make_random_model(np.random.default_rng(0), 3, 11, full_R=full_R, A=StateSpace.random(3).A)
    model = model.replace(R=noise * model.R)
    y = model.sample(1500).signal.values
    y[0, ::2, 4:9] = y[0, 1::10, 2:] = np.nan
    shared, per_step = model.smooth(y), model.replace(C=np.tile(model.C, (1500, 1, 1))).smooth(y)
    assert_allclose(shared.state_mean, per_step.state_mean, atol=1e-8)
    assert shared.loglik.item() == pytest.approx(per_step.loglik.item(), rel=1e-9)


def test_results_of_one_shape_share_no_state():
    model = StateSpace.random(2, 2)
    first = model.filter(np.ones((5, 2)))
    first.attrs["note"] = first.state_mean.attrs["units"] = "m"
    first["extra"], before = 1, first.state_mean.values.copy()
    second = model.filter(np.zeros((5, 2)))
    xr.testing.assert_identical(second, xr.Dataset(dict(second.variables)))
    assert list(second) == ["state_mean", "state_cov", "loglik"]
    assert second.attrs == second.state_mean.attrs == {}
    assert np.array_equal(first.state_mean, before)


@pytest.mark.parametrize(("p", "steps", "Q_rank"), [(1, 14, None), (4, 10, 1), (2, 300, None)])
def test_diffuse_start_matches_generalised_least_squares(p, steps, Q_rank):
    rng = np.random.default_rng(steps)
    model = make_random_model(rng, 3, p, 1, Q_rank=Q_rank, P0="diffuse")
    y = rng.standard_normal((3, steps, p))
    y[1:, 1] = np.nan
    assert_matches_dense(model, y, rng.standard_normal((3, steps, 1)), 1e-6)


def test_an_undetermined_diffuse_state_has_infinite_variance():
    trend = StateSpace(A=[[1, 1], [0, 1]], C=[1, 0], Q=0.1, R=2, P0="diffuse")
    cov = trend.filter([3.0, 4.0, 6.0]).state_cov.values[0]
    assert cov[0, 0, 0] == pytest.approx(2)
    assert cov[0, 1, 1] == np.inf
    assert np.isfinite(cov[1:]).all()


def test_evidence_in_information_form():
    rng = np.random.default_rng(0)
    model = make_random_model(rng, 4, 2, steps=6, R=1, d=None, b=None)
    y = rng.standard_normal((6, 2))
    J, h = model.C.swapaxes(1, 2) @ model.C, np.einsum("tij,ti->tj", model.C, y)
    chain = GaussianChain(model.A, model.Q, np.zeros((1, 1, 4)), model.m0[None], model.P0)
    posterior = infer_states(chain, Evidence.from_information(J[None], h[None], np.array([6])), smooth=True)
    mean, _, loglik = compute_dense_posterior(model, y)
    assert_allclose(posterior.mean[0], mean, atol=1e-7)
    assert_allclose(posterior.log_evidence - 6 * np.log(2 * np.pi), loglik, atol=1e-7)


@pytest.mark.parametrize("varying", [False, True])
def test_forecast_is_the_dense_gaussian_with_the_future_missing(varying):
    rng = np.random.default_rng(1)
    model = make_random_model(rng, 3, 2, 1, steps=10 if varying else None)
    y, u = rng.standard_normal((7, 2)), rng.standard_normal((10, 1))
    forecast = model.forecast([y, y[:5]], [u[:7], u[:5]], steps=3, future_u=[u[7:], u[5:8]])
    for trial, end in enumerate([7, 5]):
        mean, cov, _ = compute_dense_posterior(model, np.vstack([y[:end], np.full((3, 2), np.nan)]), u)
        t, last = end + 2, forecast.isel(trial=trial, horizon=-1)
        C, D, d, R = (model.get_at_step(name, t) for name in "CDdR")
        assert_allclose(last.state_mean, mean[t])
        assert_allclose(last.observation_mean, C @ mean[t] + D @ u[t] + d)
        assert_allclose(last.observation_cov, C @ cov[t, :, t] @ C.T + R)


@pytest.mark.parametrize("steps", [None, 6])
def test_rollout_is_the_prior(steps):
    rng = np.random.default_rng(2)
    model, u = make_random_model(rng, 3, 2, 2, steps), rng.standard_normal((6, 2))
    mean, cov, _ = compute_dense_posterior(model, np.full((6, 2), np.nan), u)
    path = model.rollout(model.m0, model.P0, u[:5])
    assert_allclose(path.mean, mean[1:])
    assert_allclose(path.cov, np.einsum("titj->tij", cov)[1:])
    later = model.step(path.mean[2], path.cov[2], u[3], t=3)
    assert_allclose(later.mean, mean[4])
    assert_allclose(later.cov, cov[4, :, 4])


@pytest.mark.parametrize("diffuse", [False, True])
def test_online_filter_equals_the_batch_filter(diffuse):
    rng = np.random.default_rng(3)
    model = make_random_model(
        rng, 3, 2, 1, steps=12, P0="diffuse" if diffuse else make_random_covariance(rng, 3)
    )
    y, u = rng.standard_normal((12, 2)), rng.standard_normal((12, 1))
    y[0, 1] = y[5] = np.nan
    batch, online = model.filter(y, u), OnlineFilter(model)
    for t in range(12):
        mean, cov = online.update(y[t], u[t])
        assert_allclose(mean, batch.state_mean[0, t], atol=1e-8)
        assert_allclose(cov, batch.state_cov[0, t], atol=1e-8)
        online.predict(u[t])
    assert online.loglik == pytest.approx(float(batch.loglik))


def test_samples_have_the_moments_of_the_model():
    rng = np.random.default_rng(4)
    model, u = make_random_model(rng, 2, 2, 1, Q_rank=1), rng.standard_normal((4, 1))
    mean, cov, _ = compute_dense_posterior(model, np.full((4, 2), np.nan), u)
    samples = model.sample(4, u, trials=100_000, seed=1)
    assert_allclose(samples.latent.mean("trial"), mean, atol=0.03)
    assert_allclose(np.cov(samples.latent.values.reshape(-1, 8).T), cov.reshape(8, 8), atol=0.08)
    noise = samples.signal.values[:, 2] - samples.latent.values[:, 2] @ model.C.T
    assert_allclose(noise.mean(axis=0), model.D @ u[2] + model.d, atol=0.03)
    assert_allclose(np.cov(noise.T), model.R, atol=0.05)


def test_online_filter_is_precise_under_a_vague_prior():
    model = StateSpace(A=[[1, 1], [0, 1]], C=[1, 0], P0=1e10, R=1e-10, Q=1e-12)
    online = OnlineFilter(model)
    online.update(0)
    online.predict()
    # The slope is the difference of two observations, plus a step of noise in each state.
    assert online.update(1).cov[1, 1] == pytest.approx(2.02e-10, rel=1e-4, abs=0)


def test_online_filter_predicts_through_a_variance_of_zero():
    start = np.outer([0.1, 0.7], [0.1, 0.7])
    model = StateSpace(A=[[0.7, -0.1], [0.3, 1]], C=[1, 0], Q=0, R=1, P0=start)
    online, A_squared = OnlineFilter(model), model.A @ model.A
    online.predict()
    assert_allclose(online.predict().cov, A_squared @ start @ A_squared.T)
