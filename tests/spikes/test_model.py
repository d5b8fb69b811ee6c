from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit
from scipy.stats import bernoulli
from sklearn.base import clone

import workbench as wb
from tests.spikes.reference import compute_reference_probabilities
from workbench.core.errors import WorkbenchError
from workbench.spikes import SpikePredictor, predict_and_xor, xor_and_recover
from workbench.spikes.examples import simulate_population


def generate_raster(step_count, channels, density):
    return np.random.default_rng(0).random((step_count, channels)) < density


@pytest.mark.parametrize(
    ("channels", "history", "rate", "density"),
    [(1, 1, 0.01, 0.3), (37, 8, 0.01, 0.02), (5, 3, 0.2, 0.5), (9, 8, 10, 1), (4, 8, 0, 0.1), (3, 2, 0.1, 0)],
)
def test_predictor_matches_the_dense_reference(channels, history, rate, density):
    spikes, predictor = generate_raster(300, channels, density), SpikePredictor(channels, history, rate)
    p, weights, bias = compute_reference_probabilities(spikes, predictor.weights, rate)
    np.testing.assert_allclose(predictor.run(spikes), p, rtol=1e-11)
    np.testing.assert_allclose(predictor.weights, weights, atol=1e-11)
    np.testing.assert_allclose(predictor.bias, bias, atol=1e-11)


def test_the_sigmoid_is_exact_and_clipped():
    predictor = SpikePredictor(241, history=1)
    predictor.bias[:] = logits = np.linspace(-30, 30, 241)
    np.testing.assert_allclose(predictor.probabilities(), 1 / (1 + np.exp(-logits.clip(-20, 20))), rtol=1e-13)


def test_single_steps_equal_a_run_and_reset_starts_again():
    spikes, predictor = generate_raster(60, 6, 0.3), SpikePredictor(6, threshold=0.45, seed=3)
    assert predictor.weights.std() == pytest.approx(0.01, rel=0.15)
    assert (predictor.weights != SpikePredictor(6, seed=4).weights).all()
    expected = predictor.run(spikes)
    predictor.reset()
    for step, p in zip(spikes, expected, strict=True):
        assert (predictor.probabilities() == p).all()
        assert (predictor.predict() == (p > 0.45)).all()
        assert (predictor.update(3 * step) == p).all()


@given(arrays(bool, st.tuples(st.integers(0, 60), st.integers(1, 6))), st.sampled_from([0, 0.3, 0.5, 1]))
def test_xor_recovers_the_spikes(spikes, threshold):
    settings = {"history": 3, "learning_rate": 0.3, "threshold": threshold}
    errors, correct = predict_and_xor(spikes, **settings)
    assert correct == ((SpikePredictor(spikes.shape[1], **settings).run(spikes) > threshold) == spikes).sum()
    assert np.array_equal(xor_and_recover(errors, **settings), spikes)


def test_periodic_spikes_are_predicted_without_error():
    spikes = np.arange(30_000)[:, None] % [3, 5, 7] == 0
    errors, _ = predict_and_xor(spikes)
    assert not errors[5000:].any()
    assert np.array_equal(xor_and_recover(errors), spikes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SpikePredictor(0), "channels=0"),
        (lambda: SpikePredictor(2, history=0), "history=0"),
        (lambda: SpikePredictor(2, learning_rate=np.nan), "learning_rate=nan"),
        (lambda: SpikePredictor(2, learning_rate=None), "learning_rate=None"),
        (lambda: SpikePredictor(10**6), "the array of weights"),
        (lambda: SpikePredictor(2).update([1, 0, 0]), r"not \(time, 2\)"),
        (lambda: SpikePredictor(2).run([[0, np.nan]]), "step 0, channel 1 is missing"),
        (lambda: SpikePredictor(2).run([[0, -1]]), "negative"),
        (lambda: predict_and_xor([[0, 2]]), "a count of 2"),
    ],
)
def test_invalid_arguments_are_named_in_errors(call, message):
    with pytest.raises(WorkbenchError, match=message):
        call()


@pytest.fixture(scope="module")
def recording():
    return simulate_population(3000, lags=(2,), chain_length=4, seed=1)


@pytest.fixture(scope="module", params=["new", "saved", "format 1", "dataset"])
def model(request, recording, tmp_path_factory):
    if request.param == "format 1":
        return wb.load_model(Path(__file__).parents[1] / "stored/format1/spikes.nc")
    result, path = wb.run("spikes", recording, history=3), tmp_path_factory.mktemp("model") / "model.nc"
    if request.param == "dataset":
        wb.save(SpikePredictor(4, history=3).fit(recording).to_dataset(), path)
        return SpikePredictor.from_dataset(xr.load_dataset(path))
    return wb.load_model(result if request.param == "new" else wb.save(result, path))


def test_predict_and_score_match_a_convolution_with_fixed_weights(model, recording, monkeypatch):
    monkeypatch.setattr("workbench.spikes.model.CHUNK_BINS", 1000)
    spikes, before = recording["signal"].values[0], model.to_dataset()
    logits = np.tile(model.bias, (len(spikes), 1))
    for lag, weights in enumerate(model.weights_by_lag, 1):
        logits[lag:] += spikes[:-lag] @ weights
    np.testing.assert_allclose(model.predict(recording)[0], expit(logits), rtol=1e-11)
    gain = bernoulli.logpmf(spikes, expit(logits)) - bernoulli.logpmf(spikes, spikes.mean(axis=0))
    assert model.score(recording) == pytest.approx(gain.sum() / np.log(2) / spikes.sum())
    assert model.score(spikes) == model.score(recording)
    xr.testing.assert_identical(model.to_dataset(), before)


def test_channels_are_matched_by_name(model, recording):
    shuffled = recording.reindex(channel=["unit 3", "extra", "unit 1", "unit 4", "unit 2"], fill_value=1)
    xr.testing.assert_identical(model.predict(shuffled), model.predict(recording))
    assert model.score(shuffled) == model.score(recording)
    first, second = (SpikePredictor.from_dataset(model.to_dataset()) for _ in range(2))
    spikes = recording["signal"].values[0]
    np.testing.assert_array_equal(first.run(shuffled["signal"][0]), second.run(spikes))
    for step in (shuffled["signal"][0, 7], shuffled["signal"][0, 7].to_series()):
        np.testing.assert_array_equal(first.update(step), second.update(spikes[7]))
    np.testing.assert_array_equal(first.weights, second.weights)


def test_an_absent_channel_is_missing(model, recording):
    subset, is_present = recording.drop_sel(channel="unit 1"), recording["channel"] != "unit 1"
    p = model.predict(subset)
    np.testing.assert_array_equal(p, model.predict(recording.where(is_present, 0)))
    spikes = subset["signal"].values[0]
    gain = bernoulli.logpmf(spikes, p.values[0, :, 1:]) - bernoulli.logpmf(spikes, spikes.mean(axis=0))
    assert model.score(subset) == pytest.approx(gain.sum() / np.log(2) / spikes.sum())
    with pytest.raises(WorkbenchError, match="channel unit 1 is missing"):
        model.run(subset["signal"][0])


def test_incompatible_recordings_are_rejected(model, recording):
    slower = recording.assign_coords(time=("time", 2 * recording["time"].values, {"units": "s"}))
    for data, message in [
        (recording.assign_coords(channel=list("abcd")), "no channel in common"),
        (slower, "sampling interval"),
        (np.ones((5, 3)), "3 channels"),
        (-np.ones((5, 4)), "negative"),
    ]:
        for method in (model.predict, model.score):
            with pytest.raises(WorkbenchError, match=message):
                method(data)


def test_fit_matches_the_study_on_ragged_trials_and_a_clone_is_unfitted():
    trials = np.split(generate_raster(200, 3, 0.2), [50, 120])
    model = SpikePredictor(3, history=2).fit(trials[0]).fit(trials)
    with pytest.raises(WorkbenchError, match="missing"):
        model.fit(np.full((5, 3), np.nan))
    result = wb.run("spikes", trials, history=2, learning_rate=0.01)
    np.testing.assert_array_equal(model.weights_by_lag, result["weights"])
    p = model.predict(trials)
    assert p.count(["time", "channel"]).values.tolist() == [150, 210, 240]
    np.testing.assert_array_equal(p[2], model.predict(trials[2])[0])
    np.testing.assert_array_equal(clone(model).weights, SpikePredictor(3, history=2).weights)


def test_a_format_1_result_of_short_trials_has_no_sampling_interval(recording):
    trials = xr.concat([recording.isel(time=slice(100))] * 3, "trial")
    result = wb.run("spikes", trials)
    expected = wb.load_model(result).score(trials)
    del result.attrs["recording_schema"]
    assert wb.load_model(result).score(trials) == expected
