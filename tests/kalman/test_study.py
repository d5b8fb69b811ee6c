import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import workbench as wb
from tests.interrupt import run_interrupted
from workbench.kalman import Decoder, StateSpace, identify
from workbench.kalman.backtest import compute_whiteness, run_backtest
from workbench.kalman.sequences import to_sequences
from workbench.kalman.splits import split_sequences
from workbench.kalman.views import build_sections


def simulate_recording(steps=1500, trials=1, inputs=0, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((trials, steps, inputs)) if inputs else None
    recording = StateSpace.random(3, 8, inputs, seed=seed).sample(steps, u, trials=trials, seed=seed)
    return recording.assign(signal=recording.signal.where(rng.random(recording.signal.shape) >= missing))


@pytest.mark.parametrize(("steps", "trials", "inputs"), [(4000, 1, 0), (60, 60, 2)])
def test_simulation_gives_true_state_count_calibrated_intervals_and_white_errors(steps, trials, inputs):
    result = wb.run("kalman", simulate_recording(steps, trials, inputs, seed=steps))
    assert result.sizes["state"] == 3
    assert 0.87 < result.coverage.sel(level=0.9).min() <= result.coverage.sel(level=0.9).max() < 0.93
    assert (result.backtest_error.sel(model="kalman") < result.backtest_error.sel(model="persistence")).all()
    assert (result.whiteness_p > 0.01).sum() >= 7
    assert (np.diff(result.loglik) > 0).all()
    assert result.forecast_mean.dims == result.forecast_sd.dims == ("trial", "horizon", "channel")


@pytest.mark.parametrize("noise", ["diagonal", "full"])
def test_imputation_is_calibrated(noise):
    complete = simulate_recording().signal
    complete += np.random.default_rng(1).normal(0, 0.5 * (noise == "full"), (1, 1500, 1))
    incomplete = complete.where(np.random.default_rng(2).random(complete.shape) > 0.1)
    result, gaps = (
        wb.run("kalman", incomplete, states=3, noise=noise, iterations=10),
        incomplete.isnull().values,
    )
    z_scores = (result.filled.values - complete.values)[gaps] / result.filled_sd.values[gaps]
    assert z_scores.std() == pytest.approx(1, abs=0.08)
    assert_allclose(result.filled.values[~gaps], complete.values[~gaps])
    assert not result.filled_sd.values[~gaps].any()


def test_the_backtest_equals_one_forecast_from_each_origin():
    model, recording = StateSpace.random(3, 8, 2), simulate_recording(40, inputs=2, missing=0.1)
    y, u = recording.signal.values[0], recording.inputs.values[0]
    scores = run_backtest(model, split_sequences(to_sequences(recording), 0.25), 3, np.ones(8))
    errors = [
        model.forecast(y[:end], u[:end], steps=3, future_u=u[end : end + 3]).observation_mean[0, 2]
        - y[end + 2]
        for end in range(30, 38)
    ]
    assert_allclose(
        scores.backtest_rmse.sel(model="kalman")[2], np.sqrt(np.nanmean(np.square(errors), axis=0))
    )


def test_the_backtest_fits_on_the_past_only():
    y = simulate_recording(400).signal.values
    y[:, 300:] += 50
    expected = run_backtest(
        identify(y[:, :300], states=2), split_sequences(to_sequences(y), 0.25), 10, y[0].std(axis=0)
    )
    assert_allclose(wb.run("kalman", y, states=2).backtest_error, expected.backtest_error, rtol=1e-6)


def test_whiteness_detects_autocorrelation():
    noise = np.random.default_rng(0).standard_normal((1, 3001, 1))
    correlation, p_value = compute_whiteness(
        np.concatenate([noise[:, 1:], noise[:, 1:] + noise[:, :-1]], axis=2)
    )
    assert_allclose(correlation[0], [0, 0.5], atol=0.05)
    assert p_value[1] < 1e-9 < 0.01 < p_value[0]


def test_results_are_equivariant_to_units():
    recording = simulate_recording(300, inputs=1, missing=0.05)
    scale = xr.DataArray(np.logspace(-9, 9, 8), dims="channel")
    rescaled = recording.assign(
        signal=(recording.signal + 1e4) * scale, inputs=recording.inputs * 1e-6 + 1e-3
    )
    reference, scaled = (wb.run("kalman", data, iterations=8) for data in (recording, rescaled))
    assert_allclose(scaled.forecast_mean / scale - 1e4, reference.forecast_mean, atol=1e-6)
    assert_allclose(scaled.forecast_sd / scale, reference.forecast_sd, rtol=1e-6)
    assert_allclose(scaled.state_mean, reference.state_mean, atol=1e-6)


def test_constant_and_empty_channels_change_nothing_else():
    y = simulate_recording(300).signal.values[0]
    reference = wb.run("kalman", y, states=3)
    padded = wb.run("kalman", np.column_stack([y, np.full(300, 0.1), np.full(300, np.nan)]), states=3)
    assert_allclose(padded.forecast_mean[..., :8], reference.forecast_mean, atol=1e-8)
    assert_allclose(padded.forecast_mean[..., 8], 0.1)
    assert padded.forecast_mean[..., 9].isnull().all()


def test_a_stored_result_rebuilds_its_model_and_decoder(tmp_path):
    recording = wb.load("reaching").isel(trial=slice(40))
    result = wb.run("kalman", recording, states=3, iterations=5, observations="gaussian")
    result = wb.load(wb.save(result, tmp_path / "fit.nc"))
    smoothed = StateSpace.from_dataset(result).smooth(recording)
    assert_allclose(smoothed.state_mean, result.state_mean, atol=1e-9)
    assert smoothed.loglik == pytest.approx(float(result.loglik[-1]))
    decoded = Decoder.from_dataset(result).predict(recording).values
    assert np.nanmean((decoded - result.decoded.values) ** 2) < 0.02 * float(recording.behaviour.var())
    assert (result.decoder_r2 > 0.8).all()


def test_decoder_scores_zero_on_independent_behaviour():
    recording = simulate_recording(20, trials=30)
    walks = np.random.default_rng(1).standard_normal((30, 20, 2)).cumsum(axis=1)
    recording["behaviour"] = ("trial", "time", "variable"), walks
    assert (wb.run("kalman", recording, states=1, iterations=1).decoder_r2 < 0.05).all()


def test_one_long_trial_is_decoded_in_blocks():
    recording = simulate_recording(1003, missing=0.1)
    recording["behaviour"] = recording.latent.rename(state="variable").where(recording.time % 50 > 0)
    assert (wb.run("kalman", recording, states=1, iterations=1).decoder_r2 > 0.6).all()


def test_resumed_fit_equals_uninterrupted_fit():
    recording = simulate_recording(200)
    resumed, uninterrupted = (
        run_interrupted("kalman", recording, 37, iterations=8),
        wb.run("kalman", recording, iterations=8),
    )
    assert resumed.equals(uninterrupted)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones((50, 3)), "constant or missing"),
        (np.arange(3.0), "too few steps"),
        (np.eye(2, 6000), "dims="),
    ],
)
def test_unfittable_data_raise(data, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.run("kalman", data)


def test_reach_recording_is_decoded(recordings):
    result = wb.run("kalman", recordings / "reach.nc", states=8, iterations=10)
    assert (result.decoder_r2.sel(variable=["x", "y"]) >= 0.85).all()
    assert (result.decoder_r2.sel(variable=["vx", "vy"]) >= 0.55).all()
    assert (np.diff(result.loglik) > 0).all()


def test_one_channel_can_oscillate():
    y = np.sin(0.5 * np.arange(400)) + np.random.default_rng(0).normal(0, 0.1, 400)
    for states in (None, 2):
        result = wb.run("kalman", y, states=states, iterations=20)
        assert_allclose(result.forecast_mean[0, :, 0], np.sin(0.5 * np.arange(400, 410)), atol=0.15)


def test_trials_of_two_steps_can_be_viewed():
    result = wb.run("kalman", simulate_recording(2, trials=40), states=1, iterations=2)
    assert result.innovation_autocorrelation.isnull().all()
    assert all(draw(result) is not None for draw in build_sections(result).values())
