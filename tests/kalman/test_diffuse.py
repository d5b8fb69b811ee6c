import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.kalman.reference import compute_dense_posterior, make_random_model
from tests.kalman.test_inference import assert_matches_dense
from workbench.kalman import OnlineFilter, StateSpace

RANDOM_WALK = np.random.default_rng(0).standard_normal(60).cumsum()
TWO_TIMESCALES = StateSpace(A=[[0.9, 0.3], [0, 0.5]], C=[1, 0], Q=1, R=1)


def prepend_gap(y, steps):
    return np.append(np.full(steps, np.nan), y)


def test_diffuse_loglik_is_invariant_to_offset():
    level = StateSpace(A=1, C=1, Q=1, R=1)
    assert level.loglik(RANDOM_WALK + 1e9) == pytest.approx(
        compute_dense_posterior(level, RANDOM_WALK[:, None])[2], abs=1e-4
    )


def test_diffuse_filter_is_invariant_to_state_units():
    model, unit = StateSpace.random(3, 1).replace(P0="diffuse"), np.array([1e-6, 1, 1e6])
    square = np.outer(unit, unit)
    scaled = model.replace(A=unit[:, None] * model.A / unit, C=model.C / unit, Q=model.Q * square)
    reference, rescaled = model.filter(RANDOM_WALK), scaled.filter(RANDOM_WALK)
    assert np.isinf(reference.state_cov[0, :2]).all()
    assert_allclose(rescaled.state_cov / square, reference.state_cov, rtol=1e-6)
    assert_allclose(rescaled.state_mean / unit, reference.state_mean, atol=1e-6)


def test_growth_without_noise_is_a_regression():
    y = np.random.default_rng(1).standard_normal(1000)
    design = np.column_stack([1.05 ** np.arange(-999, 1), np.ones(1000)])
    smoothed = StateSpace(A=[[1.05, 1], [0, 1]], C=[1, 0], Q=0, R=1).smooth(y)
    assert_allclose(smoothed.state_mean[0, :, 0], design @ np.linalg.lstsq(design, y)[0], atol=1e-7)


@pytest.mark.parametrize("varying", [False, True])
def test_leading_gaps_match_generalised_least_squares(varying):
    rng = np.random.default_rng(3)
    A = StateSpace.random(3).A * (rng.uniform(0.7, 1.2, (14, 1, 1)) if varying else 1)
    model = make_random_model(rng, 3, 2, 1, steps=14 if varying else None, A=A, P0="diffuse")
    y = rng.standard_normal((4, 14, 2))
    y[0, :1] = y[2:, :4] = y[3, 6] = np.nan
    assert_matches_dense(model, y, rng.standard_normal((4, 14, 1)), 1e-6)


@pytest.mark.parametrize("gap", [30, 3000])
@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_long_leading_gap_preserves_the_flat_prior(method, gap):
    infer = getattr(TWO_TIMESCALES, method)
    delayed, immediate = (
        infer([prepend_gap(RANDOM_WALK, gap), RANDOM_WALK[:0], RANDOM_WALK]),
        infer(RANDOM_WALK),
    )
    assert_allclose(delayed.state_mean[0, gap:], immediate.state_mean[0], atol=1e-9)
    assert_allclose(delayed.state_cov[0, gap:], immediate.state_cov[0], atol=1e-9)
    assert delayed.loglik == pytest.approx(2 * immediate.loglik.item() - gap * np.log(0.45))


def test_online_filter_handles_a_leading_gap():
    online = OnlineFilter(TWO_TIMESCALES.replace(A=0.6 * TWO_TIMESCALES.A))
    for value in (y := prepend_gap(RANDOM_WALK[:4], 100)):
        mean, _ = online.update(value)
        online.predict()
    assert_allclose(mean, online.model.filter(RANDOM_WALK[:4]).state_mean[0, -1])
    assert online.loglik == pytest.approx(online.model.loglik(y))


def test_undetermined_state_is_the_limit_of_a_broad_prior():
    model = StateSpace(A=np.eye(2), C=[2, 30], Q=0.01, R=1)
    broad_prior_loglik = compute_dense_posterior(model.replace(P0=1e4), RANDOM_WALK[:5, None])[2]
    assert model.loglik(RANDOM_WALK[:5]) == pytest.approx(broad_prior_loglik + 0.5 * np.log(1e4), abs=1e-5)


def test_em_ignores_leading_gaps_and_empty_trials():
    start = StateSpace(A=0.8, C=1, Q=1, R=1)
    reference = start.fit(RANDOM_WALK, fixed="C", iterations=10)
    delayed = start.fit([prepend_gap(RANDOM_WALK, 300), np.full(5, np.nan)], fixed="C", iterations=10)
    assert (np.diff(reference.history) > 0).all()
    assert_allclose([delayed.A, delayed.Q, delayed.R], [reference.A, reference.Q, reference.R])
