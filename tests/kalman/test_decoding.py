"""The decoding methods, their nested cross-validation and the time-shift control."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn.linear_model import Ridge

import workbench as wb
from workbench.kalman import Decoder
from workbench.kalman.decoding import bayesian, ridge
from workbench.kalman.decoding.data import Behaviour, Steps
from workbench.kalman.decoding.validation import (
    combine_methods,
    evaluate_methods,
    run_shift_control,
    split_contiguous_folds,
)


def simulate_ar1(rng, tau, shape):
    a = 1 - 1 / tau
    return lfilter([np.sqrt(1 - a * a)], [1, -a], rng.standard_normal(shape), axis=0)


def simulate_head_direction(step_count=2000):
    rng = np.random.default_rng(0)
    degrees = 12 * simulate_ar1(rng, 5, step_count).cumsum() % 360
    counts = rng.poisson(
        0.05 + 4 * np.exp(4 * (np.cos(np.radians(degrees[:, None] - np.arange(0, 360, 24))) - 1))
    )
    behaviour = ("time", "variable"), degrees[:, None], {"units": "degrees"}
    return wb.load(xr.Dataset({"signal": (("time", "channel"), counts), "behaviour": behaviour}))


def prepare_single_trial(signal, values, period=0.0):
    steps, behaviour = (
        Steps(signal, np.zeros(len(signal), int)),
        Behaviour(values, np.full(values.shape[1], period)),
    )
    return steps, behaviour, split_contiguous_folds(steps, behaviour, 5)


def test_the_wiener_filter_is_ridge_regression_on_windows_within_each_trial():
    rng = np.random.default_rng(0)
    signal, values = rng.normal(size=(300, 3)), rng.normal(5, 1, (300, 2))
    steps, behaviour = Steps(signal, np.repeat([0, 100, 200], 100)), Behaviour(values, np.zeros(2))
    z = pd.DataFrame((signal - signal.mean(0)) / signal.std(0)).groupby(steps.trial_start)
    windows = [range(*edges) for edges in itertools.pairwise(ridge.WINDOW_EDGES)]
    design = np.hstack([sum(z.shift(lag).fillna(0) for lag in lags) / len(lags) ** 0.5 for lags in windows])
    expected = Ridge(200 * ridge.PENALTIES[8]).fit(design[:200], values[:200]).predict(design[200:])
    folds = np.split(np.arange(300), 3)
    trainer = ridge.RidgeTrainer(ridge.HistoryFeatures.from_steps(steps), steps, behaviour, folds)
    assert_allclose(trainer.decode_held_out([0, 1], folds[2])[8], expected, atol=1e-4)


def test_the_grid_filter_matches_enumeration():
    rng = np.random.default_rng(0)
    likelihood, prior, transition = (
        rng.random((3, 4)),
        rng.dirichlet(np.ones(4)),
        rng.dirichlet(np.ones(4), 4),
    )
    expected = np.einsum(
        "i,i,ij,j,jk,k->k", prior, likelihood[0], transition, likelihood[1], transition, likelihood[2]
    )
    arrays = [array.astype(np.float32) for array in (likelihood, prior, transition)]
    bayesian._filter_states(arrays[0], np.arange(3) == 0, *arrays[1:])
    assert_allclose(arrays[0][2], expected / expected.sum(), rtol=1e-5)


def test_an_angle_is_decoded_across_its_wrap_and_causally(tmp_path):
    recording = simulate_head_direction()
    result = wb.run("kalman", recording, states=2, iterations=2, progress=False)
    assert result["decoder_median_error"].item() < 8
    assert result["decoder_r2"].item() > 0.97
    assert "Decoding beats time-shifted behaviour for 0 (R² 0.9" in result.attrs["conclusion"]
    assert {"bayesian decoder", "wiener decoder", "time-shifted behaviour"} <= set(
        wb.get_scores(result)["name"]
    )
    decoder = Decoder.from_dataset(wb.load(wb.save(result, tmp_path / "fit.nc")))
    assert decoder.score(recording) > 0.97
    assert_allclose(
        decoder.predict(recording.isel(time=slice(500))), decoder.predict(recording)[:, :500], atol=0.01
    )


def test_a_fold_is_decoded_without_its_own_behaviour():
    recording = simulate_head_direction(600)
    signal, values = recording["signal"].values[0], recording["behaviour"].values[0]
    corrupted = values.copy()
    corrupted[240:360] = corrupted[240:360][::-1]
    decoded = []
    for targets in (values, corrupted):
        steps, behaviour, folds = prepare_single_trial(signal, targets, 360.0)
        decoded.append(combine_methods(evaluate_methods(steps, behaviour, folds), behaviour, folds)[240:360])
    assert_allclose(*decoded, atol=0.05)


@pytest.mark.parametrize("tau", [10, 1000])
def test_unrelated_drift_is_not_decoded(tau):
    p_values = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        counts = rng.poisson(2 * np.exp(0.3 * simulate_ar1(rng, 2 * tau, (4000, 20))))
        p_values.extend(
            run_shift_control(*prepare_single_trial(counts, simulate_ar1(rng, tau, (4000, 1))))[0]
        )
    assert np.count_nonzero(np.array(p_values) <= 0.05) <= 2
    assert (tau == 1000) == (np.median(p_values) == 1)


def test_constant_behaviour_has_no_score():
    recording = simulate_head_direction(300)
    recording["behaviour"] = recording["behaviour"].copy(data=np.full((1, 300, 1), 3.0)).drop_attrs()
    result = wb.run("kalman", recording, states=1, iterations=1, progress=False)
    assert_array_equal([result["decoder_r2"].item(), result["decoder_p_value"].item()], [np.nan, 1])
    assert "no evidence that the signal decodes" in result.attrs["conclusion"]


def test_real_head_direction_is_decoded(recordings):
    recording = wb.load(recordings / "head-direction.nwb", bin_width=0.1).sel(variable=["ry"])
    known_steps = np.flatnonzero(recording["behaviour"].notnull())
    recording = recording.isel(time=slice(known_steps[0], known_steps[-1] + 1))
    result = wb.run("kalman", recording, states=2, iterations=2, progress=False)
    assert np.degrees(result["decoder_median_error"].item()) < 7
