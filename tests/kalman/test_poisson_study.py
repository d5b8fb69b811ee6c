"""The Kalman study of spike counts."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import workbench as wb
from tests.interrupt import run_interrupted
from workbench.core.backend import Backend
from workbench.core.progress import SILENT
from workbench.kalman import PoissonStateSpace, compute_bits_per_spike, identify
from workbench.kalman.poisson.baselines import PoissonRegression
from workbench.kalman.poisson.counts import is_spike_counts
from workbench.kalman.poisson.holdout import make_holdouts
from workbench.kalman.poisson.training import AdamW, _initialize_network, fit_readout
from workbench.kalman.sequences import to_sequences
from workbench.kalman.shared_latents import Identifier
from workbench.kalman.views import build_sections

QUICK = {"states": 2, "iterations": 15, "horizon": 3}


def simulate_counts(step_count=30, trial_count=40, unit_count=16):
    recording = PoissonStateSpace.random(2, unit_count, seed=1).sample(step_count, trials=trial_count)
    return recording[["signal"]].assign_coords(channel=[f"u{index}" for index in range(unit_count)])


def get_cosmoothing(result, name="bits_per_spike"):
    return result[name].sel(population_task="co-smoothing")


def score_cosmoothing(model, counts):
    group = np.arange(counts.shape[2]) % 4
    rates = sum(model.predict(np.where(group == i, np.nan, counts)).values * (group == i) for i in range(4))
    return compute_bits_per_spike(rates, counts)


@pytest.fixture(scope="module")
def recording():
    return simulate_counts().assign_coords(condition=("trial", np.arange(40) % 3))


@pytest.fixture(scope="module")
def result(recording):
    return wb.run("kalman", recording, **QUICK)


@pytest.mark.parametrize(
    ("draw", "units", "expected"),
    [
        (lambda rng: rng.poisson(0.05, (500, 4)), "", True),
        (lambda rng: rng.poisson(50, (500, 4)), "spikes per bin", True),
        (lambda rng: rng.poisson(0.5, (500, 4)) / 2, "spikes per bin", False),
        (lambda rng: rng.poisson(0.5, (500, 4)) * 50, "spikes/s", False),
        (lambda rng: rng.poisson(0.5, (500, 4)), "µV", False),
        (lambda rng: rng.normal(2048, 45, (500, 4)).round(), "counts", False),  # an ADC
        (lambda rng: rng.normal(0, 3, (500, 4)).round(), "", False),
        (lambda rng: rng.normal(20, 30, (500, 4)).clip(0).round(), "", False),
        (lambda rng: np.arange(500) // 50 % 2, "", False),  # a trigger line
        (lambda rng: wb.load("nile").signal.values, "", False),
    ],
)
def test_only_spike_counts_are_recognised(draw, units, expected):
    assert is_spike_counts(to_sequences(draw(np.random.default_rng(0))), units) is expected


@pytest.mark.parametrize("options", [{"observations": "gaussian"}, {"noise": "full"}])
def test_counts_can_be_fitted_as_gaussian(recording, options):
    result = wb.run("kalman", recording.isel(channel=slice(3)), **QUICK, **options)
    assert result.observations == wb.load_model(result).observations == "gaussian"


def test_poisson_observations_refuse_other_structures():
    with pytest.raises(wb.WorkbenchError, match="structure=subspace"):
        wb.run("kalman", "reaching", observations="poisson", structure="subspace")


@pytest.mark.parametrize("value", [-2, 1.5])
def test_invalid_counts_are_refused_by_channel(recording, value):
    invalid = recording.copy(deep=True)
    invalid.signal[3, 4, 7] = value
    with pytest.raises(wb.WorkbenchError, match=f"channel u7 has {value}"):
        wb.run("kalman", invalid, observations="poisson")


def test_forecasts_are_calibrated_counts(result):
    assert result.observations == "poisson"
    assert (result.forecast_mean > 0).all()
    assert (result.forecast_low >= 0).all()
    assert (result.forecast_high % 1 == 0).all()
    assert_allclose(result.coverage.mean("horizon"), result.level, atol=0.03)


def test_cosmoothing_matches_the_true_model_and_beats_smoothing(result):
    truth = PoissonStateSpace.random(2, 16, seed=1)
    counts = truth.sample(30, trials=300, seed=1).signal.values
    expected = score_cosmoothing(truth, counts)
    assert score_cosmoothing(wb.load_model(result), counts) == pytest.approx(expected, abs=0.015)
    scores = get_cosmoothing(result).to_series()
    assert scores["Poisson LDS"] > scores["spike smoothing"] > 0
    assert {"Poisson LDS", "spike smoothing", "Gaussian LDS"} <= set(wb.get_scores(result).name)


def test_independent_units_score_no_better_than_their_means():
    result = wb.run("kalman", np.random.default_rng(0).poisson(0.3, (1500, 12)), horizon=3)
    assert result.sizes["state"] == 1
    assert (result.bits_per_spike < 0.003).all()
    assert "not clearly better than each unit's mean rate" in result.attrs["conclusion"]


def test_independent_bursting_units_support_no_claim_with_early_stopping(monkeypatch):
    for name, count in {"SHORT": 2, "SELECTION": 3, "LONG": 6}.items():
        monkeypatch.setattr(f"workbench.kalman.poisson.selection._{name}_ITERATIONS", count)
    monkeypatch.setattr("workbench.kalman.poisson.selection._STRONGER_PRECISIONS", [20.0])
    rng = np.random.default_rng(0)
    log_rates = lfilter([0.4], [1, -0.9], rng.standard_normal((600, 8)), axis=0)
    result = wb.run("kalman", rng.poisson(np.exp(log_rates)), states=6, horizon=3, iterations=6)
    assert {2, 3} <= set(result.candidate_iterations.values)
    assert "not clearly better than each unit's mean rate" in result.attrs["conclusion"]


def test_em_under_a_strong_prior_leaves_a_start_that_was_fitted_to_other_data(recording):
    truth = PoissonStateSpace.random(2, 16, seed=1)
    start = truth.replace(C=truth.C / 5, Q=25 * truth.Q, P0=25, d=truth.d + 0.2)
    fitted = start.fit(recording, iterations=5, prior_precision=320)
    assert fitted.history[0] < start.fit(recording, iterations=0, prior_precision=320).history[0]
    assert fitted.smooth(recording).state_mean.var() < 2 < 10 < start.smooth(recording).state_mean.var()


def test_validation_stops_em_before_it_overfits_place_cells(recordings):
    track = wb.load(recordings / "linear-track-spikes.csv", bin_width=0.25, time_range=(4425, 4960))
    training, test = track.signal.values[0, :1600], track.signal.values[0, 1600:]
    stopped = identify(training, observations="poisson", states=16)
    assert len(stopped.history) <= 21
    scores = [score_cosmoothing(model, test[None]) for model in (stopped, stopped.fit(training))]
    assert scores[0] > scores[1]


def test_held_out_trials_do_not_affect_selection(recording, result):
    changed = recording.copy(deep=True)
    changed.signal.values[30:] = changed.signal.values[30:, ::-1, ::-1]
    actual = wb.run("kalman", changed, **QUICK)
    xr.testing.assert_equal(actual.validation_bits_per_spike, result.validation_bits_per_spike)


@pytest.mark.parametrize("fault", ["silent", "unobserved", "late", "training burst", "held-out burst"])
def test_faulty_unit_barely_moves_the_other_scores(recording, result, fault):
    faulty = recording.copy(deep=True)
    index, value = {
        "silent": (np.s_[:, :, 0], 0),
        "unobserved": (np.s_[:, :, 0], np.nan),
        "late": (np.s_[:24, :, 0], 0),
        "training burst": (np.s_[5, 10, 0], 200),
        "held-out burst": (np.s_[35, 10, 0], 200),
    }[fault]
    faulty.signal.values[index] = value
    actual = wb.run("kalman", faulty, **QUICK)
    first_unit = int(fault == "unobserved")
    for name in ("state_mean", "filtered_mean", "rate", "forecast_mean", "forecast_sd", "bits_per_spike"):
        assert np.isfinite(actual[name].isel(channel=slice(first_unit, None), missing_dims="ignore")).all()
    before, after = (get_cosmoothing(r, "unit_bits_per_spike")[0, 1:].mean() for r in (result, actual))
    assert float(after) == pytest.approx(float(before), rel=0.05)


def test_silent_population_raises():
    with pytest.raises(wb.WorkbenchError, match="every channel is silent"):
        wb.run("kalman", np.zeros((100, 3)), observations="poisson")


@pytest.mark.parametrize("shape", [(1, 300, 1), (1, 20, 3), (3, 40, 2), (50, 2, 4)])
def test_small_recordings_are_fitted_and_drawn(shape):
    counts = np.random.default_rng(0).poisson(1, shape)
    result = wb.run("kalman", counts, observations="poisson", iterations=3, horizon=2)
    assert np.isfinite(result.forecast_mean).all()
    assert all(view(result) is not None for view in build_sections(result).values())


def test_gaps_inputs_and_unequal_trials():
    rng = np.random.default_rng(0)
    truth = PoissonStateSpace.random(2, 12, inputs=1).replace(D=rng.normal(0, 0.4, (12, 1)))
    complete = truth.sample(40, rng.standard_normal((30, 40, 1))).drop_vars("latent")
    complete = complete.assign(inputs=1000 * complete.inputs + 5000)
    recording = complete.copy(deep=True).assign_coords(length=("trial", np.r_[0, rng.integers(30, 41, 29)]))
    gap = np.s_[1::2, 5:25, :4]
    recording.signal.values[gap] = np.nan
    result = wb.run("kalman", recording, **QUICK)
    assert_allclose(1000 * result.D, truth.D, atol=0.15)
    residuals = (complete.signal.values[gap] - result.filled.values[gap]) / result.filled_sd.values[gap]
    assert residuals.std() == pytest.approx(1, abs=0.12)
    assert compute_bits_per_spike(result.filled.values[gap], complete.signal.values[gap]) > 0.1
    assert_allclose(wb.load_model(result).predict(recording), result.rate)


def test_readout_is_kept_for_nonlinear_tuning_and_stored(tmp_path):
    latent = PoissonStateSpace.random(1, 1).sample(50, trials=140).latent.values
    rates = np.concatenate([np.exp(latent * np.repeat([-1, 1], 6)), np.tile(abs(latent) < 0.6, 4)], axis=2)
    counts = np.random.default_rng(0).poisson(rates)
    result = wb.load(wb.save(wb.run("kalman", counts, states=1, iterations=5), tmp_path / "result.nc"))
    scores = get_cosmoothing(result).to_series()
    assert scores["Poisson LDS with readout"] > scores["Poisson LDS"] + 0.05
    model = wb.load_model(result)
    assert_allclose(model.predict(counts), result.rate)
    assert (model.predict(np.full((9, 16), 200)) <= model.max_counts * (1 + 1e-6)).all()


def test_readout_that_only_helps_cosmoothing_is_not_used_for_forward_prediction():
    # The states are white noise, so the log-linear forecast, each unit's mean count, is already the best.
    rng = np.random.default_rng(0)
    latent, C = rng.standard_normal((60, 30, 1)), np.r_[np.repeat([-1.0, 1.0], 6), np.zeros(4)]
    rates = np.exp(latent * C) * np.where(C, 1, 2 * (latent < 0.67) * (latent > -0.67))
    counts = rng.poisson(rates).astype(np.float32)
    model = PoissonStateSpace(A=0, Q=1, C=C[:, None], d=np.zeros(16))
    identifier = Identifier(1, 0, "diagonal", SILENT)
    readout = fit_readout(model, to_sequences(counts), make_holdouts(16, 5), 0, identifier, "Readout")
    stored = PoissonStateSpace.from_dataset(model.replace(readout=readout).to_dataset())
    counts[:, 25:] = np.nan
    actual, linear = stored.predict(counts).values, model.predict(counts).values
    assert_allclose(actual[:, 25:], linear[:, 25:], rtol=1e-6)
    assert ((actual - rates)[:, :25, 12:] ** 2).mean() < 0.7 * ((linear - rates)[:, :25, 12:] ** 2).mean()


def test_readout_training_matches_torch(monkeypatch):
    import torch

    monkeypatch.setattr("workbench.kalman.poisson.training._WIDTH", 5)
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((20, 3), np.float32), rng.poisson(2, (20, 4)).astype(np.float32)
    start = _initialize_network(3, np.full(4, 0.5), rng)
    optimizer = AdamW(start._replace(hidden_biases=rng.normal(0.3, 0.2, (3, 5))), Backend())
    peer = optimizer.network._make(torch.tensor(array, requires_grad=True) for array in optimizer.network)
    groups = [{"params": peer[:-1]}, {"params": peer[-1:], "weight_decay": 0}]
    peer_optimizer = torch.optim.AdamW(groups, lr=0.05, weight_decay=0.3)
    for _ in range(4):
        *activations, log_rates = optimizer.network.compute_activations(x)
        optimizer.update(optimizer.network.compute_gradients(activations, np.exp(log_rates) - y), 0.05)
        peer_optimizer.zero_grad()
        log_rates = peer.compute_activations(torch.tensor(x))[-1]
        torch.nn.functional.poisson_nll_loss(log_rates, torch.tensor(y), reduction="sum").backward()
        torch.nn.utils.clip_grad_norm_(peer, 1.0)
        peer_optimizer.step()
    for actual, expected in zip(optimizer.network, peer, strict=True):
        assert_allclose(actual, expected.detach().numpy(), atol=1e-4)


def test_resumed_fit_equals_uninterrupted_fit(recording, result):
    assert run_interrupted("kalman", recording, 25, **QUICK).equals(result)


def test_poisson_regression_matches_scikit_learn():
    linear_model = pytest.importorskip("sklearn.linear_model")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500, 3))
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    y = rng.poisson(np.exp(x @ [0.5, -0.3, 0]))
    expected = linear_model.PoissonRegressor(alpha=50 / 500, tol=1e-8).fit(x, y).predict(x)
    assert_allclose(PoissonRegression(x, y[:, None].astype(float)).predict(x, 50)[:, 0], expected, rtol=0.01)


def test_principal_latents_are_uncorrelated_and_ordered(result):
    cov = np.cov((result.state_mean.values @ result.latent_weights.values).reshape(-1, 2).T)
    assert_allclose(cov / np.trace(cov), np.diag(result.variance_explained), atol=1e-9)
    assert result.variance_explained[0] > result.variance_explained[1]


def test_views_are_built(result):
    sections = build_sections(result)
    assert {"Trajectories", "Rasters", "Population scores"} <= set(sections)
    assert all(view(result) is not None for view in sections.values())
