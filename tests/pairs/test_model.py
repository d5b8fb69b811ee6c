from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from sklearn.base import clone

import workbench as wb
from tests.pairs.recordings import make_noise, run_debug_study, run_operator_study
from workbench.core.errors import WorkbenchError
from workbench.core.results import get_conclusion, get_scores
from workbench.pairs import PairOperator, gate, planted
from workbench.pairs.study import describe_conclusion

RECORDING = planted(subjects=6, steps=100, parcels=12, rank=1, features=2).drop_vars(["planted", "segment"])
RECORDING.coords["split"] = "trial", ["train"] * 3 + ["validation", "test", "test"]
TEST_SET = RECORDING.isel(trial=[4, 5])
TASKS = ["forecast", "masked", "stimulus"]


@pytest.fixture(scope="module")
def result():
    return run_debug_study(RECORDING, tasks=TASKS, hold_out=["subject"])


@pytest.mark.parametrize("task", TASKS)
def test_predict_and_score_reproduce_the_study(result, task):
    model = PairOperator.from_result(result, task)
    np.testing.assert_allclose(model.predict(TEST_SET)[0, 1:], result.predicted.sel(task=task), atol=1e-4)
    assert -model.score(TEST_SET) == pytest.approx(
        result.mse.sel(task=task, model="pair_operator").item(), 1e-4
    )


def test_a_fitted_clone_equals_the_study_model_and_round_trips(result, tmp_path):
    model = clone(wb.load_model(result))
    with pytest.raises(WorkbenchError, match="not fitted"):
        model.predict(TEST_SET)
    expected = wb.load_model(wb.save(result, tmp_path / "result.nc")).predict(TEST_SET)
    xr.testing.assert_allclose(model.fit(RECORDING).predict(TEST_SET), expected, atol=1e-5)
    restored = PairOperator.from_dataset(xr.load_dataset(wb.save(model.to_dataset(), tmp_path / "model.nc")))
    xr.testing.assert_allclose(restored.predict(TEST_SET), expected, atol=1e-5)


def test_channels_match_by_name(result):
    model, names = wb.load_model(result), TEST_SET.channel.values.tolist()
    recording = TEST_SET.drop_vars("network")
    expected = model.predict(recording)
    xr.testing.assert_equal(model.predict(recording.reindex(channel=["extra", *names[::-1]])), expected)
    missing = recording.assign(signal=recording.signal.where(recording.channel != names[0]))
    xr.testing.assert_equal(model.predict(recording.sel(channel=names[1:])), model.predict(missing))
    for invalid, message in (
        (recording.assign_coords(channel=list("abcdefghijkl")), "no channel in common"),
        (recording.assign_coords(time=recording.time * 2), "sampling interval"),
        (recording.drop_vars("inputs"), "has 0 inputs"),
    ):
        with pytest.raises(WorkbenchError, match=message):
            model.predict(invalid)


def test_run_offsets_and_left_out_unnamed_channels():
    recording = make_noise(split=["train"] * 4 + ["validation", "test"])
    recording["signal"] += 10 * np.arange(6)[:, None, None]
    recording.signal[:, :, 2] = 1
    result = run_operator_study(recording, epochs=0)
    assert result.parcel_mean.attrs["running_level"]
    predicted = wb.load_model(result).predict(recording.signal.values[5])
    np.testing.assert_allclose(predicted[0, 1:], result.predicted[0], atol=1e-4)


def test_the_format_1_result_predicts_and_has_scores():
    result = wb.load(Path(__file__).parents[1] / "stored/format1/pairs.nc")
    model = wb.load_model(result)
    recording = xr.Dataset({"signal": result.observed.rename(parcel="channel")})
    if "input" in result.dims:
        recording["inputs"] = ("time", "input"), np.zeros((result.sizes["time"], result.sizes["input"]))
    assert -2 < model.score(recording) < 0
    reversed_channels = recording.isel(channel=slice(None, None, -1))
    xr.testing.assert_equal(model.predict(reversed_channels), model.predict(recording))
    assert get_scores(result).value[0] == result.mse.sel(model="pair_operator")[0]
    assert "no_pair" in get_conclusion(result)


def test_scores_hold_the_paired_intervals(result):
    row = get_scores(result).set_index(["metric", "name"]).loc["one-step error minus the pair operator's"]
    expected = result.sel(task="forecast", model="ar_var")
    assert (row.low["ar_var"], row.high["ar_var"]) == (expected.difference_low, expected.difference_high)
    assert (row.kind["ar_var"], row.kind["no_pair"]) == ("baseline", "control")


def test_the_conclusion_separates_the_best_baseline_from_no_pair(result):
    result = result.sel(task=["forecast"]).copy(deep=True)
    result.difference_low[:], result.difference_high[:] = 0.1, 0.2
    result.difference_low.loc[{"model": "no_pair"}] = -0.1
    result.validation_mse[..., 1] = 0
    text = describe_conclusion(result)
    assert "clearly better than the best baseline" in text and "not clearly different from the model" in text
    assert "limit of 1 epoch" in text
    result.excess_difference_low[:] = -0.1
    assert "not clearly more than on surrogates" in describe_conclusion(result)
    result.difference_low[:], result.difference_high[:] = -0.2, -0.1
    assert describe_conclusion(result).count("clearly worse than") == 2
    result.valid[:] = False
    assert describe_conclusion(result) == "The forecast scores are invalid, because the leakage audit failed."


def test_a_newer_gate_format_is_rejected(result):
    with pytest.raises(WorkbenchError, match="evidence gate has format 2"):
        gate.get_gate(result.assign_attrs(gate='{"format_version": 2}'))
