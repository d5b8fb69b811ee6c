"""`StateSpace`, `Decoder` and `OnlineFilter` as models that match channels by name."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.base import clone

import workbench as wb
from tests.kalman.reference import compute_dense_posterior, make_random_model
from workbench.kalman import Decoder, OnlineFilter, StateSpace, identify

STORED_RESULT = Path(__file__).parents[1] / "stored" / "format1" / "kalman.nc"
SOURCES = [
    "result",
    "saved",
    "format 1",
    "identify",
    "identify poisson",
    "fit",
    "replace",
    "dataset",
    "clone",
]
DECODER_SOURCES = ["decoder fit", "decoder result", "decoder format 1", "decoder dataset", "decoder clone"]


@pytest.fixture(scope="module")
def recording():
    return wb.load("reaching").isel(trial=slice(12), channel=slice(5))


@pytest.fixture(scope="module")
def result(recording):
    return wb.run("kalman", recording, states=2, iterations=3)


@pytest.fixture(scope="module")
def models(recording, result, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")

    def round_trip(model):
        path = wb.save(model.to_dataset(), directory / f"{type(model).__name__}.nc")
        return type(model).from_dataset(xr.load_dataset(path))

    model = wb.load_model(result)
    decoder = Decoder.fit(recording, dynamics=model)
    return {
        "result": model,
        "saved": wb.load_model(wb.save(result, directory / "result.nc")),
        "format 1": wb.load_model(STORED_RESULT),
        "identify": identify(recording, states=2, iterations=3),
        "identify poisson": identify(recording, states=2, iterations=3, observations="poisson"),
        "fit": StateSpace.random(2, 5).fit(recording, iterations=2),
        "replace": model.replace(Q=1),
        "dataset": round_trip(model),
        "clone": clone(model),
        "decoder fit": decoder,
        "decoder result": Decoder.from_dataset(result),
        "decoder format 1": Decoder.from_dataset(wb.load(STORED_RESULT)),
        "decoder dataset": round_trip(decoder),
        "decoder clone": clone(decoder),
    }


@pytest.mark.parametrize("source", SOURCES + DECODER_SOURCES)
def test_channels_are_matched_by_name(models, recording, source):
    model, shuffled = models[source], recording.isel(channel=[3, 0, 4, 2, 1])
    expected = model.predict(recording)
    xr.testing.assert_identical(model.predict(shuffled), expected)
    assert model.score(shuffled) == model.score(recording)
    assert_allclose(model.predict(wb.load("reaching").isel(trial=slice(12))), expected)
    masked = recording.assign(signal=recording.signal.where(recording.channel != "unit 2"))
    assert_allclose(model.predict(recording.drop_sel(channel="unit 2")), model.predict(masked))
    with pytest.raises(wb.WorkbenchError, match="no channel in common"):
        model.predict(recording.assign_coords(channel=list("abcde")))
    with pytest.raises(wb.WorkbenchError, match="sampling interval"):
        model.predict(recording.isel(time=slice(None, None, 2)).drop_vars("length"))


def test_stored_and_cloned_models_predict_the_same(models, recording):
    for source in ("saved", "dataset", "clone"):
        assert_allclose(models[source].predict(recording), models["result"].predict(recording))
    gaussian = wb.load_model(
        wb.run("kalman", recording[["signal"]], states=2, iterations=3, observations="gaussian")
    )
    assert_allclose(models["identify"].predict(recording), gaussian.predict(recording))
    for source in ("decoder result", "decoder dataset", "decoder clone"):
        xr.testing.assert_allclose(
            models[source].predict(recording), models["decoder fit"].predict(recording)
        )


def test_reach_decoding_is_invariant_to_channel_order(recordings):
    recording = wb.load(recordings / "reach.nc")
    recording = recording.assign_coords(channel=[f"unit {i}" for i in range(recording.sizes["channel"])])
    training, test = recording.isel(trial=slice(0, None, 2)), recording.isel(trial=slice(1, None, 2))
    decoder = Decoder.fit(training, training.behaviour)
    assert decoder.score(test.sortby("channel")) == decoder.score(test) > 0.7
    with pytest.raises(wb.WorkbenchError, match=r"sampling interval is 0\.05"):
        decoder.decode(test.assign_coords(time=test.time.copy(data=test.time.values / 2)))


def test_decoder_matches_behaviour_by_name(models, recording):
    decoder = models["decoder fit"]
    assert decoder.score(recording.isel(variable=[2, 3, 0, 1])) == decoder.score(recording)
    with pytest.raises(wb.WorkbenchError, match="lacks the decoder's variables vy"):
        decoder.score(recording.isel(variable=slice(3)))
    with pytest.raises(wb.WorkbenchError, match="not fitted"):
        Decoder().predict(recording)


def test_online_filter_matches_channels_by_name(models, recording):
    observation = recording.signal[1, 10].copy(data=np.arange(5.0))
    expected = OnlineFilter(models["result"]).update(observation.values).mean
    for reordered in (observation[::-1], observation.to_series()[::-1]):
        assert_allclose(OnlineFilter(models["result"]).update(reordered).mean, expected)


def test_inputs_are_matched_by_name():
    recording = wb.load("tethered-puck").isel(time=slice(200))
    model, swapped = identify(recording, states=2, iterations=2), recording.isel(input=[1, 0])
    expected = model.loglik(recording)
    assert model.loglik(swapped) == expected
    assert model.loglik(recording.signal.values, swapped.inputs[0].to_pandas()) == expected
    actual, reference = (model.rollout([0, 0], 1, data.inputs[0, :9]) for data in (swapped, recording))
    assert_allclose(actual.mean, reference.mean)
    with pytest.raises(wb.WorkbenchError, match="inputs are missing"):
        model.loglik(recording.isel(input=[0]))


def test_features_are_matched_by_name():
    values = StateSpace.random(2, 6).sample(80).signal.values.reshape(80, 3, 2)
    signal = xr.DataArray(
        values, {"channel": list("abc"), "feature": ["x", "y"]}, ("time", "channel", "feature")
    )
    model = wb.load_model(wb.run("kalman", signal, states=2, iterations=2))
    expected = model.predict(signal)
    xr.testing.assert_identical(model.predict(signal[:, ::-1, ::-1]), expected)
    assert model.score(expected[..., ::-1]) == model.score(expected)


@pytest.mark.parametrize("steps", [None, 6])
def test_predict_and_score_match_the_dense_gaussian(steps):
    rng = np.random.default_rng(0)
    model, y = make_random_model(rng, 2, 3, steps=steps), rng.standard_normal((6, 3))
    y[2, 0] = y[4, 0] = np.nan
    mean, _, loglik = compute_dense_posterior(model, y)
    expected = (model.C @ mean[..., None])[..., 0] + model.d
    for t in (2, 4):
        # A Gaussian's conditional mean maximises its density, which is quadratic in the missing value.
        completed = (np.where((np.arange(6) == t)[:, None] & np.isnan(y), v, y) for v in (-1, 0, 1))
        a, b, _ = np.polyfit([-1, 0, 1], [compute_dense_posterior(model, c)[2] for c in completed], 2)
        expected[t, 0] = -b / (2 * a)
    assert_allclose(model.predict(y)[0], expected)
    assert model.score(y) == pytest.approx(loglik / 16)


def test_score_omits_channels_that_were_constant_in_training():
    y = StateSpace.random(2, 4).sample(100).signal.values[0]
    model = identify(y * [1, 1, 1, 0], states=2, iterations=2)
    assert model.score(y) == pytest.approx(identify(y[:, :3], states=2, iterations=2).score(y[:, :3]))


def test_scores_and_conclusion_follow_the_backtest(result):
    for stored, limit, baseline_count in ((result, 3, 4), (wb.load(STORED_RESULT), 5, 2)):
        scores = wb.get_scores(stored).query("metric == 'one-step error'")
        assert scores.kind.tolist() == ["model"] + ["baseline"] * baseline_count
        assert_allclose(scores.value, stored.backtest_error.sel(horizon=1))
        assert f"EM stopped at its limit of {limit} iterations." in wb.summary(stored)


def test_conclusion_reports_a_loss_to_autoregression():
    conclusion = wb.run("kalman", "resting-fmri", states=4).attrs["conclusion"]
    assert "worse than the best baseline (AR" in conclusion.split("One-step error")[1]
    assert "limit" not in wb.run("kalman", "nile", states=1, tolerance=0.1).attrs["conclusion"]
