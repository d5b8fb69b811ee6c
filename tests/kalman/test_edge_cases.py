"""Cases that state-space libraries commonly get wrong."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.kalman.reference import compute_dense_posterior, make_random_model
from workbench import WorkbenchError
from workbench.kalman import OnlineFilter, StateSpace

NILE = json.loads((Path(__file__).parents[1] / "reference" / "nile.json").read_text())
LOCAL_LEVEL = StateSpace(A=1, C=1, Q=1469.1, R=15099, P0="diffuse")


def test_partial_observation_updates_the_state():
    model = StateSpace(A=1, C=[[1], [1]], Q=1, R=np.eye(2), m0=0, P0=1)
    assert model.filter([[2, np.nan]]).state_mean.item() == pytest.approx(1.0)


def test_unobserved_channel_with_correlated_noise_is_marginalized():
    y = np.random.default_rng(0).normal(5, 1, 30)
    two = StateSpace(A=0.9, C=[[1], [2]], Q=1, R=[[1, 0.5], [0.5, 1]], d=[5, 5], P0=1)
    actual = two.smooth(np.column_stack([y, np.full(30, np.nan)]))
    for name, expected in StateSpace(A=0.9, C=1, Q=1, R=1, d=5, P0=1).smooth(y).items():
        assert_allclose(actual[name], expected)


def test_fully_missing_step():
    rng = np.random.default_rng(0)
    model, y = make_random_model(rng, 2, 2), rng.standard_normal((20, 2))
    y[7] = np.nan
    assert model.loglik(y) == pytest.approx(compute_dense_posterior(model, y)[2])


@pytest.mark.parametrize("full_R", [False, True])
def test_silent_units_and_short_unequal_trials(full_R):
    rng = np.random.default_rng(0)
    rates = np.concatenate([np.zeros(4), [0.003], rng.uniform(0.2, 3, 15)])
    trials = [rng.poisson(rates, (rng.integers(9, 15), 20)) for _ in range(40)]
    history = make_random_model(rng, 3, 20, full_R=full_R).fit(trials, iterations=60, tolerance=0).history
    assert len(history) == 61
    assert np.isfinite(history).all()
    assert (np.diff(history) > -1e-7).all()


@pytest.mark.parametrize("angle", [0, 0.7])
def test_smoothed_variances_stay_positive_across_twenty_orders_of_magnitude(angle):
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    A, C = rotation @ [[1, 1], [0, 1]] @ rotation.T, np.array([1, 0]) @ rotation.T
    model = StateSpace(A=A, C=C, P0=1e10, R=1e-10, Q=1e-12)
    smoothed, limit = model.smooth(np.arange(50)), model.replace(P0="diffuse").smooth(np.arange(50))
    assert (np.linalg.eigvalsh(smoothed.state_cov.values) > 0).all()
    assert_allclose(smoothed.state_cov, limit.state_cov, rtol=1e-3, atol=1e-15)
    assert_allclose(
        smoothed.state_mean[0].values @ rotation, np.column_stack([np.arange(50), np.ones(50)]), atol=1e-6
    )


def test_loglik_is_invariant_to_trial_order():
    rng = np.random.default_rng(0)
    model, trials = make_random_model(rng, 3, 2), [rng.standard_normal((steps, 2)) for steps in (1, 7, 50)]
    expected = sum(compute_dense_posterior(model, trial)[2] for trial in trials)
    for order in itertools.permutations(trials):
        assert model.smooth(list(order)).loglik == pytest.approx(expected)
    assert model.smooth(trials).state_mean[1, 7:].isnull().all()


def test_the_smoother_uses_the_inputs():
    y = np.arange(1, 21)
    smoothed = StateSpace(A=1, B=1, C=1, Q=1, R=1, P0=1, m0=1).smooth(y, np.ones(20))
    assert_allclose(smoothed.state_mean.values.ravel(), y)


def test_skipped_times_are_gaps():
    timed = LOCAL_LEVEL.smooth(pd.Series([3.0, 1, 4, 1, 5], index=[0, 1, 2, 7, 8]))
    padded = LOCAL_LEVEL.smooth([3, 1, 4, *[np.nan] * 4, 1, 5])
    assert timed.time.values.tolist() == list(range(9))
    assert_allclose(timed.state_mean, padded.state_mean)
    with pytest.raises(WorkbenchError, match="no regular grid"):
        LOCAL_LEVEL.smooth(pd.Series([3.0, 1, 4, 1], index=[0, 1, 2.4, 7]))


def test_fixed_emission_matrix():
    start = StateSpace.random(3, 5, seed=1)
    fitted = start.fit(StateSpace.random(3, 5, seed=2).sample(300), iterations=20, fixed=["C"])
    assert np.array_equal(fitted.C, start.C)
    assert len(fitted.history) == 21
    assert (np.diff(fitted.history) > 0).all()


@pytest.mark.parametrize(
    "case", ["exact_diffuse", "known_prior_mean0_var1e7", "missing_1891_1910_and_1931_1950"]
)
def test_nile_matches_reference(case):
    y, expected = np.array(NILE["volume"]), NILE[case]
    if case.startswith("missing"):
        y[20:40] = y[60:80] = np.nan
    model = LOCAL_LEVEL.replace(P0=1e7) if case.startswith("known") else LOCAL_LEVEL
    for name, actual in (("filtered", model.filter(y)), ("smoothed", model.smooth(y))):
        assert_allclose(actual.state_mean.values.ravel(), expected[f"{name}_level"], rtol=1e-9)
        assert_allclose(actual.state_cov.values.ravel(), expected[f"{name}_var"], rtol=1e-9)
        assert actual.loglik == pytest.approx(expected["loglik"], abs=1e-7)


def test_nile_forecast_and_mle_match_reference():
    forecast = LOCAL_LEVEL.forecast(NILE["volume"], steps=10)
    assert_allclose(forecast.observation_mean.values.ravel(), NILE["forecast"]["mean"])
    assert_allclose(forecast.observation_cov.values.ravel(), NILE["forecast"]["obs_var"])
    fitted = LOCAL_LEVEL.replace(Q=5000, R=5000).fit(
        NILE["volume"], fixed=["A", "C"], iterations=600, tolerance=1e-13
    )
    assert_allclose(
        [fitted.R.item(), fitted.Q.item()], [NILE["mle"]["obs_var"], NILE["mle"]["level_var"]], 1e-3
    )


def test_smoother_is_invariant_to_units_and_offset():
    model = StateSpace.random(3, 4, seed=0)
    y, scale = model.sample(400).signal.values, np.array([1e-9, 1, 1e6, 1e-3])
    unit = np.array([1e-8, 1, 1e5])
    rescaled = StateSpace(
        A=unit[:, None] * model.A / unit, Q=model.Q * np.outer(unit, unit), P0=unit**2,
        C=scale[:, None] * model.C / unit, R=model.R * np.outer(scale, scale), d=1e4 * scale,
    )  # fmt: skip
    reference, scaled = model.smooth(y), rescaled.smooth((y + 1e4) * scale)
    assert_allclose(scaled.state_mean / unit, reference.state_mean, atol=1e-9)
    assert_allclose(scaled.state_cov / np.outer(unit, unit), reference.state_cov, atol=1e-11)


VALID_PARAMETERS = {"A": np.eye(2), "C": np.ones((3, 2)), "Q": 1, "R": 1, "P0": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"A": np.ones((3, 2))}, r"A has shape \(3, 2\)"),
        ({"C": np.ones((3, 4))}, r"C has shape \(3, 4\)"),
        ({"Q": [[1, 2], [2, 1]]}, "Q is not a covariance: it has a negative eigenvalue"),
        ({"Q": [[1, 0.5], [0, 1]]}, "not symmetric"),
        ({"R": [1, -1, 1]}, "negative variance -1"),
        ({"R": 0}, "R is singular"),
        ({"m0": [0, np.inf]}, "m0 holds NaN or infinity"),
        ({"P0": "big"}, "'diffuse'"),
        ({"A": np.ones((5, 2, 2)), "d": np.ones((4, 3))}, "time axes differ"),
    ],
)
def test_invalid_parameters_raise(change, message):
    with pytest.raises(WorkbenchError, match=message):
        StateSpace(**(VALID_PARAMETERS | change))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.filter(np.ones((5, 2))), "2 channels but C has 3 rows"),
        (lambda model: model.filter(np.ones((0, 3))), "no data"),
        (lambda model: model.filter([[1, np.inf, 0]]), "infinite at trial 0, time 0, channel 1"),
        (lambda model: model.filter([["a", "b", "c"]]), "not real numbers"),
        (lambda model: model.filter(np.ones((5, 3)), np.ones(5)), "takes 0 inputs"),
        (lambda model: model.fit(np.full((5, 3), np.nan)), "every value is missing"),
        (lambda model: model.fit(np.ones((5, 3)), fixed=["Z"]), "no parameter 'Z'"),
        (lambda model: model.forecast(np.ones((5, 3)), steps=0), "steps=0"),
        (lambda model: model.forecast(np.ones((5, 3)), steps=10**11), "limit.*; forecast fewer steps"),
        (lambda model: model.sample(10**11), "limit.*; draw fewer steps"),
        (lambda model: model.rollout([0, 0], 1, 2.5), "actions=2.5 must be a whole number"),
        (lambda model: model.replace(A=np.ones((4, 2, 2))).step([0, 0], 1, t=-1), "t=-1"),
        (lambda model: OnlineFilter(model).update([1, [2, 3]]), "not a rectangular array"),
        (lambda model: model.replace(A=np.ones((4, 2, 2))).filter(np.ones((5, 3))), "varies over 4 steps"),
        (lambda model: model.replace(B=[1, 1]).forecast(np.ones((5, 3)), np.ones(5)), "needs future_u"),
    ],
)
def test_invalid_data_raise(call, message):
    with pytest.raises(WorkbenchError, match=message):
        call(StateSpace(**VALID_PARAMETERS))
