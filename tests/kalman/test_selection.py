"""The three structures, their selection, the baselines and the calibration of intervals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import workbench as wb
from workbench.evaluation.comparison import estimate_ratios
from workbench.kalman import StateSpace, identify
from workbench.kalman.autoregressive import AutoregressionOptions, fit_autoregressive_model
from workbench.kalman.sequences import Sequences, to_sequences
from workbench.kalman.splits import make_folds
from workbench.kalman.subspace import CanonicalAnalysis
from workbench.kalman.views import build_sections


def simulate_coloured_noise(step_count, channel_count):
    noise = np.random.default_rng(0).standard_normal((step_count, channel_count))
    return lfilter([1], [1, -1.2, 0.6], noise, axis=0)


def compute_error_ratio(result):
    """Return the model's error over the better autoregression's, 1 and 10 steps ahead."""
    error = result.backtest_error.sel(horizon=[1, 10])
    return error.sel(model="kalman") / error.where(result.baseline_order > 0).min("model")


@pytest.mark.parametrize("lengths", [[100], [70, 9], [12] * 9, [400, 0, *[10] * 6]])
def test_folds_hold_out_each_step_at_most_once_and_never_train_on_it(lengths):
    y = np.arange(len(lengths) * max(lengths), dtype=float).reshape(len(lengths), -1, 1)
    held_out = []
    for fold in make_folds(Sequences(y, y[..., :0], np.array(lengths))):
        trial, origin = fold.find_origins()
        held_out += (targets := fold.test.y[trial, origin + 1, 0].tolist())
        assert not np.isin(targets, fold.training.y).any()
    assert len(set(held_out)) == len(held_out) > 0.85 * sum(lengths)


@pytest.mark.parametrize("latent_count", [0, 2, 4])
def test_companion_form_forecasts_as_its_autoregression(latent_count):
    data = to_sequences(simulate_coloured_noise(200, 4) @ np.triu(np.ones((4, 4))) + 3)
    options = AutoregressionOptions(3, 0.01, latent_count)
    expected = options.fit(data.y).iterate_forecasts(data.y, np.array([0]), np.array([199]))
    forecast = fit_autoregressive_model(data, options).forecast(data, steps=4)
    assert_allclose(forecast.observation_mean[0], [next(expected)[0] for _ in range(4)], atol=1e-3)


def test_subspace_identification_recovers_a_planted_system_with_inputs():
    planted, u = StateSpace.random(3, 4, 2, seed=1), np.random.default_rng(0).normal(1, 1, (20_000, 2))
    data = to_sequences(planted.sample(len(u), u).signal.values, u)
    model = CanonicalAnalysis(data, 8).build_model(3)
    eigenvalues = [np.sort_complex(np.linalg.eigvals(A)) for A in (model.A[:3, :3], planted.A)]
    assert_allclose(*eigenvalues, atol=0.01)
    assert model.score(data) == pytest.approx(planted.score(data), abs=0.005)


def test_coloured_noise_is_forecast_near_its_innovation_sd():
    y = simulate_coloured_noise(1200, 5)
    result = wb.run("kalman", np.column_stack([y, np.full(len(y), np.nan)]))
    assert result.structure != "shared"
    assert "Validation chose" in result.attrs["conclusion"]
    for name in ("kalman", "AR", "VAR"):
        assert result.backtest_rmse.sel(model=name, horizon=1).mean() == pytest.approx(1, abs=0.05)
    assert all(draw(result) is not None for draw in build_sections(result).values())
    fan = wb.plot(result, "Forecast", channel=5, origin=100, horizon=3)
    assert np.isnan(fan.Curve.Forecast["y"]).all()


@pytest.mark.parametrize("structure", ["auto", "shared", "subspace", "autoregressive"])
def test_explicit_state_count_is_exact(structure):
    assert identify(simulate_coloured_noise(400, 3), states=6, structure=structure, iterations=2).states == 6


def test_impossible_state_count_names_the_rule():
    with pytest.raises(wb.WorkbenchError, match="multiple of the channels"):
        wb.run("kalman", simulate_coloured_noise(100, 3), states=4, structure="autoregressive")


def test_white_noise_is_forecast_by_its_mean():
    result = wb.run("kalman", np.random.default_rng(0).standard_normal((600, 5)))
    assert_allclose(result.backtest_error.sel(model="kalman"), result.backtest_error.sel(model="mean"), 0.01)
    assert result.attrs["conclusion"].count("level with") == 2


def test_margin_covers_the_difference_between_equally_good_methods():
    rng, counts = np.random.default_rng(0), np.full(10, 30)
    is_covered = []
    for _ in range(400):
        errors = rng.lognormal(0, 0.5, (10, 1)) * (
            rng.normal(0, 1, (10, 30)) + rng.normal(0, 0.3, (2, 10, 30))
        )
        estimates = estimate_ratios((errors**2).sum(axis=2), counts, 0.5)
        is_covered.append(abs(np.diff(estimates[""])[0]) < estimates["_margin"][1])
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.035)


def test_short_recording_gets_one_state_and_is_level_within_its_interval():
    result = wb.run("kalman", "nile")
    assert result.sizes["state"] == 1
    error = result.backtest_error.sel(horizon=1)
    assert error.sel(model="kalman") < 0.99 * error.sel(model="AR")
    assert "level with" in result.attrs["conclusion"].split("One-step error")[1]
    scores = wb.get_scores(result).query("metric == 'one-step error'")
    assert ((scores.low < scores.value) & (scores.value < scores.high)).all()


def test_intervals_cover_a_twice_integrated_walk():
    y = np.random.default_rng(0).standard_normal((4000, 2)).cumsum(axis=0).cumsum(axis=0)
    assert 0.87 < wb.run("kalman", y).coverage.sel(level=0.9).mean() < 0.93


def test_a_nearly_silent_channel_does_not_dominate_the_headline_error():
    y = simulate_coloured_noise(400, 4)
    y[:300, 0] *= 1e-3
    assert wb.run("kalman", y, states=2, iterations=5).backtest_error.sel(model="mean").max() < 1.5


def test_eeg_forecasts_match_autoregression(recordings):
    result = wb.run("kalman", wb.load(recordings / "eeg.nc").isel(time=slice(20_000, 26_000)))
    assert (compute_error_ratio(result) < 1.03).all()


def test_fmri_forecasts_match_autoregression():
    result = wb.run("kalman", "resting-fmri")
    assert (compute_error_ratio(result) < 1.03).all()
    assert 0.85 < result.coverage.sel(level=0.9).mean() < 0.95
