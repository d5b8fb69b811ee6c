"""What every switching model promises: storage, labels, and clear errors for bad input."""

import numpy as np
import pytest
import xarray as xr
from sklearn.base import clone

import workbench as wb
from workbench.switching import HMM, SwitchingLDS
from workbench.switching.examples import simulate_foraging, simulate_rhythms

MODELS = {
    "gaussian": (HMM(2, iterations=10), simulate_rhythms),
    "autoregressive": (HMM(2, lags=2, iterations=10), simulate_rhythms),
    "poisson": (HMM(2, iterations=10), simulate_foraging),
    "gaussian SLDS": (SwitchingLDS(2, latents=2, iterations=5), simulate_rhythms),
    "poisson SLDS": (SwitchingLDS(2, latents=2, iterations=5), simulate_foraging),
}
NOISE = np.random.default_rng(0).standard_normal((60, 3))


@pytest.fixture(params=MODELS)
def model_and_recording(request):
    model, simulate = MODELS[request.param]
    return clone(model), simulate(400, 4)


def test_a_stored_model_gives_the_same_answers(model_and_recording, tmp_path):
    model, recording = model_and_recording
    model.fit(recording).to_dataset().to_netcdf(tmp_path / "model.nc", engine="h5netcdf")
    restored = type(model).from_dataset(xr.load_dataset(tmp_path / "model.nc", engine="h5netcdf"))
    assert restored.is_poisson == (recording["signal"].attrs["units"] == "spikes per bin")
    assert restored.score(recording) == pytest.approx(model.score(recording))
    xr.testing.assert_allclose(restored.forecast(recording, 3), model.forecast(recording, 3))
    assert restored.sample(7, trials=2)["signal"].shape == (2, 7, 4)


def test_channels_are_matched_by_name(model_and_recording):
    model, recording = model_and_recording
    model.fit(recording)
    xr.testing.assert_allclose(model.predict(recording.isel(channel=[3, 1, 0, 2])), model.predict(recording))
    assert np.isfinite(model.predict(recording.isel(channel=[0, 2]))).all()
    with pytest.raises(wb.WorkbenchError, match="sampling interval"):
        model.score(recording.isel(time=slice(None, None, 2)))


def test_constant_and_missing_channels_and_empty_trials_give_finite_results(model_and_recording):
    model, recording = model_and_recording
    y = np.column_stack([recording["signal"].values[0], np.zeros(400), np.full(400, 3), np.full(400, np.nan)])
    trials = [y[:250], y[:0], y[250:251], np.full_like(y[:5], np.nan), y[251:]]
    model.set_params(states=12, observations="poisson" if "behaviour" in recording else "gaussian").fit(
        trials
    )
    inferred, forecast = model.infer(trials), model.forecast(trials, 2, samples=50)
    np.testing.assert_allclose(inferred["state_probability"].sum("regime"), inferred["state"] >= 0, atol=1e-9)
    assert np.isfinite(model.score(trials)) and np.isfinite(forecast["mean"][..., :-1]).all()


def test_a_sample_of_the_model_scores_like_its_training_data():
    recording = simulate_rhythms(3000)
    model = HMM(3, lags=2).fit(recording)
    assert model.score(model.sample(20_000)) == pytest.approx(model.score(recording), abs=0.25)


def test_the_units_of_a_channel_do_not_change_the_states():
    y = simulate_rhythms(1000)["signal"].values[0]
    expected, actual = (HMM(3, lags=2).fit(x).infer(x) for x in (y, y * [1e-9, 1, 1e9, 1] + [0, 1e4, 0, 0]))
    xr.testing.assert_allclose(actual, expected, atol=1e-6)


def test_auto_takes_poisson_only_for_spike_counts():
    rng = np.random.default_rng(0)
    assert HMM(1).fit(rng.poisson(1.0, (200, 3))).is_poisson
    assert not HMM(1).fit(rng.integers(0, 1024, (200, 3))).is_poisson
    assert not HMM(1).fit(wb.load("nile")).is_poisson


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HMM(0), "states=0"),
        (lambda: HMM(observations="poison"), "did you mean 'poisson'"),
        (lambda: HMM(stickiness=-1), "stickiness=-1"),
        (lambda: HMM(2, "poisson", lags=1), "no autoregressive"),
        (lambda: HMM().score(NOISE), "call fit first"),
        (lambda: HMM(31).fit(NOISE), "states=31.*30 or fewer"),
        (lambda: HMM(lags=59).fit(NOISE), "lags=59 leaves 1 step"),
        (lambda: HMM(lags=70).fit(NOISE), "lags=70 leaves 0 steps"),
        (lambda: HMM().fit(np.ones((50, 2))), "every channel is constant"),
        (lambda: HMM().fit(np.zeros((3, 1001))), "1,001 channels"),
        (lambda: HMM(2, "poisson").fit(NOISE), "non-negative integer counts"),
        (lambda: HMM().fit(NOISE).score(NOISE[:, :2]), "2 channels, but the model has 3"),
        (lambda: HMM().fit(NOISE).score(np.nan * NOISE), "no observed value"),
        (lambda: HMM().fit(NOISE, NOISE[:, 0]).score(NOISE), "0 inputs, but the model has 1"),
        (lambda: SwitchingLDS().fit(NOISE[:, None]), "0 pairs of consecutive steps"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()
