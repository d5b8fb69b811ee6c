import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import workbench as wb
from tests.pairs.recordings import make_recording, run_debug_study
from workbench.pairs.imputation import compute_autocorrelation, encode_missing, impute_missing


def simulate_censored_autoregression(*shape):
    """Return an AR(1) signal with coefficient 0.9 and unit variance, and 20% of its volumes missing."""
    rng = np.random.default_rng(0)
    signal = lfilter([0.19**0.5], [1, -0.9], rng.standard_normal(shape), axis=1)
    signal[rng.random(shape[:2]) < 0.2] = np.nan
    return signal


def test_the_autocorrelation_is_unbiased_by_missing_values():
    actual = compute_autocorrelation(
        [torch.tensor(simulate_censored_autoregression(4, 50_000, 2)).nan_to_num()]
    )
    np.testing.assert_allclose(actual.T, [0.9 ** np.arange(1, 9)] * 2, atol=0.03)


def test_a_missing_value_is_imputed_from_the_latest_observation_of_its_parcel():
    signal = torch.tensor([[0, 2, 0, 0, 0, 3], [4, 0, 1, 1, 0, 0.0]]).T
    actual = impute_missing(signal[None], torch.tensor([[0.5, -0.5], [0.25, 0.125]]))
    assert actual[0].T.tolist() == [[0, 2, 1, 0.5, 0, 3], [4, -2, 1, 1, -0.5, 0.125]]


def test_an_observed_zero_is_not_imputed():
    signal = torch.tensor(encode_missing(np.array([[2], [0], [np.nan], [2], [np.nan]])))
    np.testing.assert_allclose(
        impute_missing(signal, torch.tensor([[0.5]]))[:, 0], [2, 0, 0, 2, 1], atol=1e-9
    )


def make_encoding_recording():
    """Return 2 features with 20% of their values missing, and the noisy sum that follows 1 step later."""
    rng = np.random.default_rng(0)
    inputs = lfilter([0.19**0.5], [1, -0.9], rng.standard_normal((6, 300, 2)), axis=1)
    signal = np.roll(inputs.sum(axis=2, keepdims=True), 1, axis=1) + 0.1 * rng.standard_normal((6, 300, 4))
    inputs[rng.random(inputs.shape) < 0.2] = np.nan
    recording = make_recording(signal, split=["train"] * 3 + ["validation", "test", "test"])
    return recording.assign(inputs=(("trial", "time", "input"), inputs))


def test_missing_stimulus_features_are_imputed_and_steps_without_any_are_masked():
    data = make_encoding_recording()
    data.inputs[:, 100:200] = np.nan
    result = run_debug_study(data, tasks="stimulus", epochs=0)
    assert result.mse.sel(model="lagged_ridge") < 0.05  # features filled with the mean give 0.4
    model, test_set = wb.load_model(result), data.isel(trial=[4, 5])
    assert model.predict(test_set)[0, 101:201].isnull().all()
    assert -model.score(test_set) == pytest.approx(result.mse.sel(model="pair_operator").item(), 1e-4)


def test_forecasts_across_missing_volumes_reach_the_optimal_error():
    split = ["train"] * 5 + ["validation", "test", "test"]
    data = make_recording(simulate_censored_autoregression(8, 400, 6), split=split)
    result = run_debug_study(data, epochs=0, lags=1)
    mse = result.mse.sel(task="forecast", model=["ar_ridge", "adaptive_var", "no_pair", "pair_operator"])
    assert (mse < 0.27).all()  # the optimum is 0.23, and inputs filled with the mean give 0.35
    assert -wb.load_model(result).score(data.isel(trial=[6, 7])) == pytest.approx(float(mse[-1]), 1e-4)
