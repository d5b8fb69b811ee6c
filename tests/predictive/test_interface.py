"""The `Model` interface of both networks, and the study's scores and conclusion."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.base import clone

import workbench as wb
from tests.predictive.fast_study import limit_kalman_baseline
from workbench.core.errors import WorkbenchError
from workbench.core.recording import as_recording
from workbench.io.netcdf import read_netcdf
from workbench.predictive import Network, TemporalNetwork
from workbench.predictive.examples import simulate_oddballs
from workbench.predictive.study import describe_conclusion

FORMAT_1_RESULT = Path(__file__).parents[1] / "stored" / "format1" / "predictive.nc"


def make_images():
    labels = np.arange(60) % 3
    values = 50 + 100 * (np.eye(3, 4)[labels] + np.random.default_rng(0).normal(0, 0.1, (60, 4)))
    coords = {"condition": ("trial", np.array(["left", "right", "up"])[labels]), "channel": list("abcd")}
    return as_recording(xr.Dataset({"signal": (("trial", "time", "channel"), values[:, None])}, coords))


def make_rhythms():
    recording = as_recording(simulate_oddballs(120, 4))
    return recording.assign(signal=50 + 100 * recording.signal)


@limit_kalman_baseline
def run_study(recording):
    return wb.run("predictive", recording, epochs=3, hidden=[6, 3], batch=8, learning_rate=0.03)


@pytest.fixture(scope="module")
def image_result():
    return run_study(make_images())


@pytest.fixture(scope="module")
def temporal_result():
    return run_study(make_rhythms())


@pytest.fixture(params=["image", "temporal"])
def fitted(request):
    recording = make_images() if request.param == "image" else make_rhythms()
    return request.getfixturevalue(f"{request.param}_result"), recording


def test_a_loaded_model_reproduces_its_result(fitted, tmp_path):
    result, recording = fitted
    expected = result["probability" if "accuracy" in result else "prediction"]
    for source in (result, wb.save(result, tmp_path / "result.nc")):
        model = wb.load_model(source)
        assert model.predict(recording).dims == expected.dims
        assert_allclose(model.predict(recording), expected, atol=1e-6)
        assert_allclose(model.predict(recording.signal.values.squeeze()), expected.squeeze(), atol=1e-6)


def test_channels_match_by_name(fitted):
    model, recording = wb.load_model(fitted[0]), fitted[1]
    extra = recording.isel(channel=[0]).assign_coords(channel=["extra"])
    for other in (recording.isel(channel=[2, 0, 3, 1]), xr.concat([extra, recording], "channel")):
        assert_allclose(model.predict(other), model.predict(recording))
        assert model.score(other) == pytest.approx(model.score(recording))
    masked = recording.where(recording.channel != recording.channel[0])
    assert_allclose(model.predict(recording.isel(channel=[1, 2, 3])), model.predict(masked))
    with pytest.raises(WorkbenchError, match="no channel in common"):
        model.predict(extra)


def test_filter_aligns_channels_and_rejects_another_sampling_interval(temporal_result):
    model, recording = wb.load_model(temporal_result), make_rhythms()
    assert_allclose(
        model.filter(recording.isel(channel=[3, 2, 1, 0])).surprise, model.filter(recording).surprise
    )
    for method in (model.predict, model.score, model.filter, model.fit):
        with pytest.raises(WorkbenchError, match="sampling interval"):
            method(recording.isel(time=slice(None, None, 2)))


@pytest.mark.parametrize(
    ("template", "make_recording", "min_score"),
    [
        (Network([4, 8, 3], output="softmax"), make_images, 0.95),
        (Network([3, 8, 4]), make_images, -0.7),
        (TemporalNetwork([3, 6, 4]), make_rhythms, -0.7),
    ],
)
def test_a_clone_fits_a_recording_and_round_trips_through_a_file(
    template, make_recording, min_score, tmp_path
):
    model, recording = clone(template), make_recording()
    assert model.fit(recording, epochs=6, batch=8, learning_rate=0.03) is model
    assert model.score(recording) > min_score and len(model.history["energy"]) == 6
    assert clone(model).scaling is None
    model.to_dataset().to_netcdf(tmp_path / "model.nc")
    restored = type(model).from_dataset(read_netcdf(tmp_path / "model.nc"))
    xr.testing.assert_allclose(
        restored.predict(recording.isel(channel=[3, 2, 1, 0])), model.predict(recording)
    )
    assert restored.scales_arrays


def test_temporal_score_is_the_negative_rms_error_in_standard_deviations(temporal_result):
    errors = ((temporal_result.prediction - temporal_result.signal) / temporal_result.scale).values[:, 1:]
    assert wb.load_model(temporal_result).score(make_rhythms()) == pytest.approx(-np.sqrt(np.mean(errors**2)))


def test_an_unknown_condition_is_an_error(image_result):
    with pytest.raises(WorkbenchError, match="condition down is not among"):
        wb.load_model(image_result).score(make_images().assign_coords(condition=("trial", ["down"] * 60)))


def test_the_format_1_result_has_a_model_scores_and_a_conclusion():
    result = wb.load(FORMAT_1_RESULT)
    reversed_signal = result.signal.isel(channel=slice(None, None, -1))
    assert_allclose(wb.load_model(result).predict(reversed_signal), result.prediction, atol=1e-9)
    assert_allclose(wb.get_scores(result).value[:4], result.prediction_error)
    assert wb.summary(result).startswith("One-step error is")


def test_image_scores_pair_each_metric_with_its_baseline(image_result):
    scores = wb.get_scores(image_result).set_index(["metric", "kind"]).value
    assert scores["accuracy", "baseline"] == image_result.backprop_accuracy
    assert scores["completion error", "model"] == image_result.completion_error
    assert scores["denoising error", "baseline"] == image_result.mean_denoising_error
    conclusion = describe_conclusion(
        image_result.drop_dims("block").assign(accuracy=0.5, backprop_accuracy=0.9)
    )
    assert conclusion.startswith("Accuracy is 0.5, worse than the baseline (backpropagation, 0.9).")


@pytest.mark.parametrize(("validation_error", "is_at_limit"), [([3, 2, 1], True), ([3, 1, 2], False)])
def test_the_conclusion_reports_a_loss_and_the_epoch_limit(temporal_result, validation_error, is_at_limit):
    conclusion = describe_conclusion(
        temporal_result.drop_dims("block").assign(
            prediction_error=("model", [0.6, 0.4, 0.7, 1]),
            autoregression_error=0.5,
            validation_error=("epoch", validation_error),
        )
    )
    assert "worse than the best baseline (Kalman filter, 0.4)" in conclusion
    assert ("epochs=3" in conclusion) == is_at_limit


def test_a_difference_within_its_paired_interval_is_no_finding(temporal_result):
    errors = ((temporal_result.prediction - temporal_result.signal) / temporal_result.scale).values[0, 90:]
    assert_allclose(
        temporal_result.block_squared_error[0], np.add.reduceat(errors**2, [0, 8, 16, 24]).sum(axis=1)
    )
    score = wb.get_scores(temporal_result).iloc[0]
    assert score.low < score.value < score.high

    def describe_difference(kalman_sums):
        sums = np.array([[1, 9, 1, 9], kalman_sums, *[[50] * 4] * 3])
        rms = np.sqrt(sums.mean(axis=1))
        blocks = {"block_squared_error": (("method", "block"), sums), "block_value_count": ("block", [1] * 4)}
        return describe_conclusion(
            temporal_result.assign(**blocks, prediction_error=("model", rms[:4]), autoregression_error=rms[4])
        )

    assert "better than the best baseline (Kalman" in describe_difference([2, 10, 2, 10])
    assert "level with the best baseline (Kalman" in describe_difference([10, 2, 10, 2])
