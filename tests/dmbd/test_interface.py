"""The shared model interface, the scores and the conclusion."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from sklearn.base import clone

import workbench as wb
from tests.dmbd.planted import get_signal, make_planted
from workbench.core.errors import WorkbenchError
from workbench.core.results import get_conclusion
from workbench.dmbd import DMBD, add_velocities

SETTINGS = {"roles": (1, 1, 1), "restarts": 2, "iterations": 20, "surrogates": 0}
PLANTED = make_planted(50, n_steps=50, n_trials=6, n_nodes=12)
RECORDING = xr.Dataset(
    {"signal": (("trial", "time", "channel", "feature"), 100 + 10 * get_signal(PLANTED))},
    {"time": 0.1 * np.arange(50), "channel": [f"p{n}" for n in range(12)], "feature": list("abcd")},
)
TRAINING, HELD_OUT = RECORDING.isel(trial=slice(4)), RECORDING.isel(trial=slice(4, 6))


def run_dmbd(recording=TRAINING, **settings):
    return wb.run("dmbd", recording, progress=False, **SETTINGS | settings)


@pytest.fixture(scope="module", params=["shared", "per_part"])
def model(request, tmp_path_factory):
    return wb.load_model(
        wb.save(run_dmbd(transitions=request.param), tmp_path_factory.mktemp("dmbd") / "fit.nc")
    )


def test_predict_denoises_and_imputes_in_the_data_units(model):
    expected = np.einsum("tbnoh,tbh->tbno", PLANTED.C[PLANTED.roles], PLANTED.x) + PLANTED.d[PLANTED.roles]
    expected, noise_sd = 100 + 10 * expected.swapaxes(0, 1)[4:], 10 * PLANTED.noise
    is_masked = np.random.default_rng(0).random(expected.shape) < 0.1
    error = model.predict(HELD_OUT["signal"].where(~is_masked)).values - expected
    assert np.sqrt(np.mean(error**2)) < noise_sd
    assert np.sqrt(np.mean(error[is_masked] ** 2)) < noise_sd


def test_score_is_near_the_true_log_density_and_lower_for_shuffled_time(model):
    oracle = -np.log(2 * np.pi * np.e * (10 * PLANTED.noise) ** 2) / 2  # given the true roles and latents
    shuffled = HELD_OUT["signal"].values[:, np.random.default_rng(0).permutation(50)]
    assert model.score(shuffled) < oracle - 0.4 < model.score(HELD_OUT) < oracle


@pytest.mark.parametrize("recording", [TRAINING, HELD_OUT], ids=["training", "held out"])
def test_order_of_parts_and_features_is_irrelevant(model, recording):
    shuffled = recording.isel(channel=np.random.default_rng(0).permutation(12), feature=[2, 0, 3, 1])
    actual, expected = model.predict(shuffled), model.predict(recording)
    xr.testing.assert_equal(actual.sel(channel=expected["channel"]), expected)
    order = shuffled if model.settings.transitions == "shared" else recording
    np.testing.assert_array_equal(actual["channel"], order["channel"])


def test_absent_features_are_missing_and_extra_features_are_ignored(model):
    masked = HELD_OUT.where(HELD_OUT["feature"] != "d")
    assert model.score(HELD_OUT.assign_coords(feature=list("abcz"))) == model.score(masked)


def test_other_parts_are_labelled_only_with_shared_transitions(model):
    renamed = HELD_OUT.assign_coords(channel=[f"q{n}" for n in range(12)])
    if model.settings.transitions == "shared":
        np.testing.assert_array_equal(model.predict(renamed), model.predict(HELD_OUT))
        return
    with pytest.raises(WorkbenchError, match="no channel in common"):
        model.predict(renamed)
    replaced = HELD_OUT.assign_coords(channel=["extra", *HELD_OUT["channel"].values[1:]])
    assert model.score(replaced) == model.score(HELD_OUT.where(HELD_OUT["channel"] != "p0"))


@pytest.mark.parametrize("method", ["label", "predict", "score", "partial_fit"])
def test_another_sampling_interval_is_rejected(model, method):
    with pytest.raises(WorkbenchError, match=r"sampling interval is 0\.2"):
        getattr(model, method)(HELD_OUT.assign_coords(time=2 * HELD_OUT["time"]))


def test_file_round_trip_and_clone(model, tmp_path):
    restored = DMBD.from_dataset(xr.load_dataset(wb.save(model.to_dataset(), tmp_path / "model.nc")))
    assert restored.schema == model.schema
    assert restored.score(HELD_OUT) == model.score(HELD_OUT)
    np.testing.assert_allclose(clone(model).fit(TRAINING).elbo, model.elbo)


@pytest.mark.parametrize("transitions", ["shared", "per_part"])
def test_loaded_model_applies_the_preprocessing_of_its_run(transitions):
    inputs = np.random.default_rng(0).standard_normal((4, 50, 2))
    recording = TRAINING.assign(inputs=(("trial", "time", "input"), inputs)).assign_coords(input=["u", "v"])
    result = run_dmbd(
        recording,
        velocities=True,
        regressors=["d", "a"],
        inputs_as="both",
        transitions=transitions,
        restarts=1,
    )
    model = wb.load_model(result)
    reordered = recording.isel(feature=[3, 2, 1, 0], input=[1, 0], channel=np.roll(np.arange(12), 5))
    expected = model.predict(recording)
    xr.testing.assert_equal(model.predict(reordered).sel(channel=expected["channel"]), expected)
    assert (model.label(recording)["label"] == result["label"]).mean() > 0.99

    r = np.concatenate([recording["signal"].values[..., [0, 3]], inputs[:, :, None].repeat(12, 2)], axis=3)
    xr.testing.assert_equal(
        model.predict(add_velocities(TRAINING.sel(feature=["b", "c"])), inputs, r), expected
    )


def test_format_1_result_has_a_model_scores_and_a_conclusion():
    result = wb.load(Path(__file__).parents[1] / "stored/format1/dmbd.nc")
    model, signal = wb.load_model(result), result["signal"]
    assert (model.label(signal)["label"] == result["label"]).mean() > 0.95
    assert model.score(signal.isel(feature=[3, 1, 0, 2])) == model.score(signal)
    scores = wb.get_scores(result).set_index("metric")["value"].to_dict()
    expected = {"training ELBO (nats)": -253.927061, "restart agreement": 0.53125, "converged": 0}
    assert scores == pytest.approx(expected)
    assert "stopped at its iteration limit (4)" in get_conclusion(result)
    assert "Coupling between parts was not tested" in get_conclusion(result)


def test_conclusion_reports_convergence_and_the_absence_of_other_restarts():
    result = run_dmbd(restarts=1, iterations=100, tolerance=1e-3, surrogates=19)
    for phrase in ("converged after", "with one restart", "The parts are coupled"):
        assert phrase in result.attrs["conclusion"]
