import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.stats import mannwhitneyu

import workbench as wb
from tests.interrupt import run_interrupted
from tests.predictive.fast_study import FAST_SETTINGS, limit_kalman_baseline
from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT
from workbench.core.registry import get_study
from workbench.evaluation.autoregression import Autoregression
from workbench.kalman import StateSpace
from workbench.predictive import Network, TemporalNetwork, filtering, selection
from workbench.predictive.baselines import rank_autoregressions
from workbench.predictive.examples import simulate_oddballs
from workbench.predictive.replay import InferenceReplay
from workbench.predictive.sensory_filter import SensoryFilter
from workbench.predictive.settings import Settings
from workbench.runs.example_cache import get_example_result


@pytest.fixture(scope="module")
def digits():
    return get_example_result(get_study("predictive"))


@pytest.fixture(scope="module")
def rhythms():
    return wb.run("predictive", "oddballs")


def load_digit_subset():
    return wb.load("digits").isel(trial=slice(80))


def simulate_short_recording():
    return simulate_oddballs(120, 2)


def compute_reference_auroc(scores, positive):
    return mannwhitneyu(scores[positive], scores[~positive]).statistic / positive.sum() / (~positive).sum()


def test_digits_are_classified_as_well_as_by_backpropagation(digits):
    assert digits.accuracy >= 0.97
    assert abs(digits.accuracy - digits.backprop_accuracy) <= 0.01
    assert digits.angle.min() > 0 and digits.angle.max() < 30
    held_out = wb.load("digits").isel(trial=digits.held_out.values, time=0)
    network = Network.from_dataset(digits, "classifier")
    predicted_labels = network.predict((held_out.signal - digits.centre) / digits.scale).argmax(axis=1)
    assert network.sizes == (64, 256, 256, 10) and len(predicted_labels) == 449
    assert np.mean(predicted_labels == held_out.condition.values) == digits.accuracy
    assert (
        wb.load_model(digits).score(wb.load("digits").isel(trial=digits.held_out.values)) == digits.accuracy
    )


def test_reconstruction_error_is_lower_than_the_mean_image_error(digits):
    images, test = wb.load("digits").signal.values[:, 0], digits.held_out.values
    mean_image_errors = images[test] - images[~test].mean(axis=0)
    assert digits.mean_completion_error == pytest.approx(np.sqrt(np.mean(mean_image_errors[:, 32:] ** 2)))
    assert digits.mean_denoising_error == pytest.approx(np.sqrt(np.mean(mean_image_errors**2)))
    assert digits.completion_error < 0.9 * digits.mean_completion_error
    assert digits.denoising_error < 0.6 * min(digits.mean_denoising_error, digits.noisy_error)
    means = np.array([images[digits.condition == label].mean(axis=0) for label in range(10)])
    assert np.abs(digits.generated - means).mean() < 0.5


def test_the_next_step_is_predicted_about_as_well_as_by_the_kalman_model(rhythms):
    actual, kalman, persistence, mean = rhythms.prediction_error.values
    assert actual < 1.02 * kalman and kalman < persistence / 2 < mean
    z = (rhythms.signal.values[0] - rhythms.centre.values) / rhythms.scale.values
    assert persistence == pytest.approx(np.sqrt(np.mean(np.diff(z[1499:], axis=0) ** 2)))
    predicted = TemporalNetwork.from_dataset(rhythms).predict(z)
    assert_allclose(
        predicted * rhythms.scale.values + rhythms.centre.values, rhythms.prediction[0], atol=1e-9
    )
    assert actual == pytest.approx(np.sqrt(np.mean((predicted - z)[1500:] ** 2)))


def test_filtering_in_segments_matches_filtering_whole_trials(monkeypatch):
    monkeypatch.setattr(filtering, "SEGMENT_STEPS", 50)
    monkeypatch.setattr(filtering, "WARM_UP_STEPS", 80)
    network, y = (
        TemporalNetwork([2, 3, 4], dtype="float64"),
        np.random.default_rng(0).normal(size=(2, 253, 4)),
    )
    segmented, whole = filtering.filter_in_segments(network, y), network.filter(y)
    for actual, expected in zip(
        (segmented[0], *segmented[1], segmented[2]), (whole[0], *whole[1], whole[2]), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-9)


def test_oddballs_are_found_and_each_kind_surprises_its_own_level(rhythms):
    kind, surprise = rhythms.oddball.values, rhythms.level_surprise.values[0]
    assert compute_reference_auroc(rhythms.surprise.values[0, 1500:], kind[1500:] > 0) >= 0.9
    assert compute_reference_auroc((rhythms.signal.values[0] ** 2).sum(axis=1), kind > 0) < 0.75
    assert rhythms.oddball_auroc >= 0.9
    assert surprise[kind == 1].mean(axis=0).argmax() == 0 < surprise[kind == 2].mean(axis=0).argmax()


def test_oddballs_are_found_in_a_recording_with_gaps():
    rng, y = np.random.default_rng(0), StateSpace.random(4, 6, seed=4).sample(800).signal.values[0]
    is_oddball = rng.random(800) < 0.03
    y[is_oddball] += rng.normal(0, 1.5, (is_oddball.sum(), 6))
    y[rng.random(y.shape) < 0.03] = np.nan
    result = wb.run("predictive", y, epochs=4, batch=16, hidden=[12, 4])
    assert np.isfinite(result.surprise).all() and np.isfinite(result.prediction).all()
    assert compute_reference_auroc(result.surprise.values[0], is_oddball) >= 0.9
    assert result.prediction_error.idxmin() in ("predictive coding", "kalman")


@limit_kalman_baseline
def test_training_is_independent_of_held_out_steps_and_units():
    signal = simulate_short_recording().signal
    base = wb.run("predictive", signal, **FAST_SETTINGS)
    changed = signal.where(signal.time < signal.time[100], -signal) * [1e-6, 1e3] + [0, 50]
    other = wb.run("predictive", changed, **FAST_SETTINGS)
    assert_allclose(other.network_weights_2, base.network_weights_2, atol=1e-6)
    assert_allclose(
        ((other.prediction - [0, 50]) / [1e-6, 1e3])[0, :101], base.prediction[0, :101], atol=1e-6
    )


def test_training_is_independent_of_held_out_images():
    changed = load_digit_subset()
    changed["signal"] = changed.signal.where(changed.split == "train", 16 - changed.signal)
    base, other = (wb.run("predictive", data, **FAST_SETTINGS) for data in (load_digit_subset(), changed))
    for name in ("classifier_weights_1", "generator_weights_3"):
        assert_array_equal(base[name], other[name])


def test_ragged_trials_and_constant_or_missing_channels(tmp_path):
    y = np.c_[simulate_short_recording().signal.values, np.full(120, 7), np.full(120, np.nan)]
    result = wb.run("predictive", [y[:30], y[30:31], y[31:70], y[70:100], y[100:]], **FAST_SETTINGS)
    assert_array_equal(np.isfinite(result.surprise).sum("time"), [30, 1, 39, 30, 20])
    assert (result.prediction[0, :30, 2] == 7).all() and result.prediction[..., 3].isnull().all()
    assert np.isfinite(result.prediction_error).all()
    recording = xr.Dataset({"signal": result.signal})
    assert_allclose(wb.load_model(result).predict(recording), result.prediction)
    assert wb.view(wb.save(result, tmp_path / "result.nc"))


def test_patterns_with_named_classes_and_gaps():
    rng, names = np.random.default_rng(0), np.array(["left", "<b>right</b>", "up"])[np.arange(90) % 3]
    x = (5 * np.eye(3, 5)[np.arange(90) % 3] + rng.normal(0, 0.5, (90, 5))) * [1, 1e4, 1e-3, 1, 1]
    x[::7, 0] = np.nan
    data = xr.Dataset({"signal": (("trial", "time", "channel"), x[:, None])}, {"condition": ("trial", names)})
    result = wb.run("predictive", data, epochs=10, hidden=[16], batch=16, learning_rate=0.02)
    assert_array_equal(result.probability.idxmax("label"), names)
    assert wb.view(result)


@limit_kalman_baseline
def test_a_coordinate_may_share_its_name_with_a_result():
    reaches = simulate_short_recording().expand_dims(trial=2).assign_coords(angle=("trial", [0, 90]))
    gratings = load_digit_subset().assign_coords(angle=("trial", np.arange(80)), scale=("trial", np.ones(80)))
    for data in (reaches, gratings):
        data = data.assign_coords(
            dict.fromkeys(["block", "epoch", "level", "model", "scene"], data.angle.variable)
        )
        result = wb.run("predictive", data, **FAST_SETTINGS)
        assert result.angle.dims == ("epoch", "connection") and "block" not in result.coords


def test_completion_masks_at_least_one_channel():
    result = wb.run("predictive", load_digit_subset().isel(channel=[20]), **FAST_SETTINGS)
    assert result.completion_error > 0 and result.mean_completion_error == result.mean_denoising_error


@limit_kalman_baseline
def test_a_nonlinear_network_learns_a_recording_by_descent():
    rules = {"activation": "tanh", "inference_steps": 5, "learning_rate": 0.02, "epochs": 1}
    actual, _, _, mean = wb.run(
        "predictive", simulate_short_recording(), **FAST_SETTINGS | rules
    ).prediction_error.values
    assert actual < 0.7 * mean


@pytest.mark.parametrize(
    ("data", "stop_at"), [(load_digit_subset, 2), (load_digit_subset, 6), (simulate_short_recording, 4)]
)
@limit_kalman_baseline
def test_a_resumed_run_matches_an_uninterrupted_run(data, stop_at):
    settings = FAST_SETTINGS | {"epochs": 3}
    resumed = run_interrupted("predictive", data(), stop_at, **settings)
    xr.testing.assert_allclose(resumed, wb.run("predictive", data(), **settings), rtol=1e-4, atol=1e-5)


def test_each_live_control_changes_the_inference(digits):
    replay = InferenceReplay(digits)
    default_rules = {"inference_rate": replay.find_stable_step_size()}
    base = replay.run(0, **default_rules)
    assert (np.diff([step.energy.item() for step in base.history]) < 0).all()
    for change in (
        {"precision_factor": 0.1},
        {"gate": 1},
        {"window": 5},
        {"inference_rate": 0.01},
        {"is_masked": np.arange(64) > 31},
    ):
        assert (
            np.abs(replay.run(0, **default_rules | change).predictions[-1] - base.predictions[-1]).max()
            > 0.005
        )
    assert_array_equal(replay.run(0, **default_rules).energy, base.energy)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (load_digit_subset, {"inference_rate": 50}, "diverged; lower the step size inference_rate=50"),
        (simulate_short_recording, {"inference_rate": 50}, "inference_rate=50"),
        (load_digit_subset, {"learning_rate": 1e30}, "learning_rate=1e"),
        (simulate_short_recording, {"learning_rate": 1e30}, "learning_rate=1e"),
        (load_digit_subset, {"hidden": [8, 0]}, r"hidden=\[8, 0\]"),
        (lambda: load_digit_subset().drop_vars("condition"), {}, "one time step"),
        (lambda: load_digit_subset().isel(trial=[0, 10]), {}, "condition has 1 different"),
        (lambda: np.arange(12.0), {}, "too few steps"),
        (lambda: np.ones((99, 2)), {}, "constant or missing"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(data, settings, message):
    with pytest.raises(WorkbenchError, match=message):
        wb.run("predictive", data(), **FAST_SETTINGS | settings)


def test_the_monkey_s_spikes_are_predicted_better_than_by_persistence(recordings):
    result = wb.run("predictive", recordings / "reach.nc", epochs=8)
    actual, kalman, persistence, _ = result.prediction_error.values
    assert actual < persistence and actual < 1.05 * kalman
    assert result.oddball_auroc >= 0.9


@pytest.mark.parametrize("row", [("trial", np.arange(80)), ("channel", np.repeat(list("abcdefgh"), 8))])
def test_a_row_coordinate_need_not_number_the_pixels(row):
    result = wb.run("predictive", load_digit_subset().assign_coords(row=row), progress=False, **FAST_SETTINGS)
    assert_array_equal(result.gallery.sel(stage="half hidden")[0].isnull(), np.arange(64) >= 32)


@limit_kalman_baseline
def test_training_on_the_nile_is_stable():
    assert wb.run("predictive", "nile", epochs=18).validation_error.max() < 1


def test_hidden_sizes_the_animated_generator():
    result = wb.run("predictive", load_digit_subset(), epochs=1, hidden=[200, 5, 3])
    assert InferenceReplay(result).network.sizes == (10, 3, 5, 128, 64)
    assert wb.view(result)


def test_glitches_are_attributed_to_the_level_that_they_surprise(rhythms):
    assert rhythms.oddball_peak_fraction.sum() == pytest.approx(1)
    assert rhythms.oddball_peak_fraction.idxmax() == "senses"


def test_inputs_are_used_by_the_network_and_its_baselines(tmp_path):
    rng = np.random.default_rng(0)
    u = rng.standard_normal((600, 1))
    y = np.roll(u, 1) * [1, 0] + u * [0, 1] + 0.1 * rng.standard_normal((600, 2))
    recording = xr.Dataset({"signal": (("time", "channel"), y), "inputs": (("time", "input"), 50 * u + 7)})
    result = wb.load(wb.save(wb.run("predictive", recording, **FAST_SETTINGS), tmp_path / "result.nc"))
    assert max(*result.prediction_error.values[:2], result.autoregression_error) < 0.15
    model = wb.load_model(result)
    assert_allclose(model.predict(recording), result.prediction, atol=1e-9)
    assert model.score(recording) > -0.15
    for data in (y, recording.drop_vars("inputs")):
        with pytest.raises(WorkbenchError, match="fitted with 1 inputs"):
            model.predict(data)


@limit_kalman_baseline
def test_the_autoregression_reaches_the_innovation_of_an_ar2_process():
    noise = np.random.default_rng(0).standard_normal(2000)
    result = wb.run("predictive", lfilter([1], [1, -1.5, 0.8], noise), **FAST_SETTINGS)
    expected = np.sqrt(np.mean(noise[1500:] ** 2)) / result.scale.item()
    assert wb.get_scores(result).set_index("name").value["autoregression"] == pytest.approx(
        expected, rel=0.02
    )


@pytest.mark.parametrize(("coefficient", "shape"), [(0, (200, 3)), (0.8, (200, 1)), (0.8, (120, 3))])
@limit_kalman_baseline
def test_independent_channels_give_no_gain_over_the_baselines(coefficient, shape):
    y = lfilter([1], [1, -coefficient], np.random.default_rng(3).standard_normal(shape), axis=0)
    result = wb.run("predictive", y, **FAST_SETTINGS | {"epochs": 3, "learning_rate": 0.03})
    assert result.prediction_error[0] < 1.15 * result.autoregression_error
    assert "better than" not in result.attrs["conclusion"]


@limit_kalman_baseline
def test_training_on_the_tethered_puck_is_stable():
    assert wb.run("predictive", "tethered-puck").validation_error.max() < 0.2


def test_a_refit_that_raises_the_validation_error_is_discarded():
    y = simulate_short_recording().signal.values[None]
    training, settings = selection.Trials(y, np.array([120])), Settings(device="cpu", **FAST_SETTINGS)
    ranking = rank_autoregressions(y, *selection.split_training_steps(training, training))
    candidate = selection.select_network(training, ranking, settings, SILENT)
    expected, settings.learning_rate = candidate.network.predict(y), 3
    assert selection.refit_network(candidate, training, settings, SILENT) == 0
    assert_array_equal(candidate.network.predict(y), expected)


def test_the_sensory_filter_beats_the_autoregression_on_fmri(tmp_path):
    result = wb.load(wb.save(wb.run("predictive", "resting-fmri", epochs=8), tmp_path / "result.nc"))
    assert result.prediction_error[0] < result.autoregression_error < result.prediction_error[1]
    model, recording = wb.load_model(result), wb.load("resting-fmri")
    assert_allclose(model.predict(recording), result.prediction, rtol=1e-9)
    assert_allclose(model.predict(recording.signal.values), result.prediction, rtol=1e-9)
    assert_allclose(model.filter(recording).surprise[:, 1:].sum(axis=2), result.surprise[:, 1:])
    assert "own past" in result.attrs["methods"]


def test_the_sensory_filter_is_causal_and_imputes_missing_values():
    sensory_filter = SensoryFilter(Autoregression(np.array([1.0]), np.array([[0.25], [0.5]])))
    y = np.array([5, 9, np.nan, 3, 100])[None, :, None]
    assert_allclose(sensory_filter.predict(y).ravel(), [1, 4, 6, 5.5, 3.25])
