import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import workbench as wb
from tests.interrupt import run_interrupted
from workbench import bci
from workbench.core.errors import WorkbenchError

SEEDS = {"seed": range(10)}


def test_it_learns_unless_lesioned():
    first, *_, last = bci.sweep(SEEDS).success_rate.mean("seed")
    assert first < 0.2 and last > 0.9
    for lesion in ({"plasticity_gain": 0}, {"learn_vectorizer": False}):
        assert bci.sweep(SEEDS, **lesion).success_rate.mean("seed").max() < 0.05


@pytest.mark.parametrize(("preset", "signs"), [("default", [-1, 1]), ("improvement", [1, -1])])
def test_the_contrast_has_its_sign(preset, signs):
    contrast = bci.sweep(SEEDS, preset=preset).error_contrast.sel(population=["P+", "P-"])
    assert (np.sign(contrast.values) == signs).all(axis=1).sum() >= 9


def test_success_alone_misleads():
    runs = bci.sweep({"learn_predictor": [True, False]} | SEEDS, preset="original").sel(day=14)
    on, off = runs.success_rate.mean("seed")
    assert off > on + 0.2
    assert runs.innovation_cosine.mean("seed").values == pytest.approx([0.95, 0.14], abs=0.04)


def test_added_days_and_cells_preserve_other_draws():
    few, more = {"days": 2}, {"days": 3, "n_plus": 25, "n_background": 31, "preset": "improvement"}
    shared = np.r_[0:5, 25:60]
    a, b = bci.Draws.from_seed(**few), bci.Draws.from_seed(**more)
    assert_array_equal(a.context, b.context[:2])
    assert_array_equal(a.noise, b.noise[:2, ..., shared])
    assert_array_equal(a.perturbations, b.perturbations[:2, ..., shared])
    assert_array_equal(bci.Initial.from_seed(**few).W, bci.Initial.from_seed(**more).W[shared])


def test_the_task_and_the_model_have_their_own_seeds():
    assert_array_equal(
        bci.Draws.from_seed(task_seed=3).noise, bci.Draws.from_seed(seed=3, model_seed=9).noise
    )
    assert_array_equal(bci.Initial.from_seed(model_seed=3).W, bci.Initial.from_seed(seed=3, task_seed=9).W)
    assert (bci.Initial.from_seed(seed=3).W != bci.Initial.from_seed().W).all()


def test_the_draws_have_their_distributions():
    draws, initial = bci.Draws.from_seed(), bci.Initial.from_seed(n_background=5000, coupling_scale=2)
    x, perturbations = draws.context, draws.perturbations.reshape(-1, 40).astype(float)
    assert (x[..., 0] == 1).all()
    assert x[..., 1:].var(axis=(0, 1, 3)) == pytest.approx(1 - 0.64 ** np.arange(1, 29), rel=0.05)
    assert np.corrcoef(x[:, :, -1, 1:].ravel(), x[:, :, -2, 1:].ravel())[0, 1] == pytest.approx(0.8, abs=0.02)
    independent = np.hstack(
        [perturbations, np.roll(perturbations, 1, axis=0), draws.noise.reshape(-1, 40) / 0.12]
    )
    assert independent.T @ independent / len(perturbations) == pytest.approx(np.eye(120), abs=0.04)
    spreads = initial.W.std(), initial.A.std(), np.log(initial.coupling / 2).std()
    assert spreads == pytest.approx((0.15 / 4, 0.05, 0.2), rel=0.04)


def test_sweeps_and_bands_are_single_runs(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    grid = bci.sweep({"n_plus": [2, 5], "predictor_eta": [0.1, 2.5, 0.3]}, days=5)
    single = bci.simulate(n_plus=2, predictor_eta=0.3, days=5)
    for name in ("innovation_cosine", "activity", "error_contrast"):
        assert_array_equal(grid[name].sel(n_plus=2, predictor_eta=0.3), single[name])
    diverged = grid.sel(n_plus=5, predictor_eta=2.5)
    assert diverged.success_rate.isnull().all() and "predictor_eta=2.5" in diverged.diverged.item()
    each = [bci.simulate(seed=seed, days=5).error for seed in (4, 5, 6)]
    band = bci.bands(seed=4, seeds=3, days=5).error_band
    assert_array_equal(band, [np.min(each, 0), np.mean(each, 0), np.max(each, 0)])


def test_sweeping_presets_keeps_the_settings_given():
    grid = bci.sweep({"preset": ["original", "improvement"]}, forward_eta=0.05, days=2)
    for preset in grid.preset.values:
        single = bci.simulate(preset=preset, forward_eta=0.05, days=2)
        assert_array_equal(grid.error.sel(preset=preset), single.error)


def test_prefetching_does_not_change_results(monkeypatch):
    monkeypatch.setattr("workbench.bci.draws.get_thread_count", lambda: 2)
    s = bci.Settings(n_background=150, days=5)
    xr.testing.assert_equal(bci.simulate(s), bci.simulate(s, draws=bci.Draws.from_seed(s, days=6)))


def test_a_result_is_saved_resumed_and_viewed(tmp_path):
    settings = {"days": 4, "seeds": 2, "record": True, "episodes_per_day": 12}
    result = wb.run("bci", **settings)
    xr.testing.assert_equal(run_interrupted("bci", None, 3, **settings), result)
    stored = wb.load(wb.save(result, tmp_path / "run.nc"))
    xr.testing.assert_equal(stored, result)
    assert "2 seeds" in stored.attrs["methods"]
    assert len(wb.view(stored).get_root().children) == 6


def test_memory_does_not_grow_with_days():
    def measure_peak_memory(days):
        tracemalloc.start()
        result = bci.simulate(days=days, plasticity_gain=0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.cursor.shape == (days, 6400 // days, 28)
        return size

    bci.simulate(days=2)  # loading the compiled code takes memory too
    assert measure_peak_memory(400) < 1.1 * measure_peak_memory(100)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kappa", np.nan),
        ("inertia", np.inf),
        ("forward_eta", -0.01),
        ("n_minus", 0),
        ("n_background", 0),
        ("target", 2),
        ("target", -0.5),
        ("context_ar", 1),
        ("perturb_sigma", 0),
        ("perturb_every", 0),
        ("days", 1),
        ("velocity_weight", 3),
        ("n_background", 100_000),
    ],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(WorkbenchError, match=f"{name}="):
        bci.simulate(**{name: value})


def test_bad_draws_and_initial_values_are_refused_by_name():
    draws = bci.Draws.from_seed(days=2)
    context, noise, perturbations = draws.context, draws.noise, draws.perturbations
    with pytest.raises(WorkbenchError, match="days=14"):
        bci.simulate(draws=draws)
    with pytest.raises(WorkbenchError, match="cells=41"):
        bci.sweep({"n_plus": [5, 6]}, draws=draws, days=2)
    with pytest.raises(WorkbenchError, match="perturbations must"):
        bci.Draws(context, noise, 0.5 * perturbations)
    noise[1, 2, 3, 4] = np.nan
    with pytest.raises(WorkbenchError, match="noise holds NaN"):
        bci.Draws(context, noise, perturbations)
    with pytest.raises(WorkbenchError, match="initial A has shape"):
        bci.simulate(preset="improvement", initial=bci.Initial.from_seed())


@pytest.mark.parametrize(
    ("rate", "value"),
    [("predictor_eta", 2.01), ("predictor_eta", 50), ("vectorizer_eta", 30), ("forward_eta", 1e5)],
)
def test_divergence_names_the_day_and_the_rate(rate, value):
    with pytest.raises(bci.Diverged, match=f"on day 1: .*lower {rate}="):
        wb.run("bci", **{rate: value})


def test_divergence_over_seeds_keeps_its_attributes():
    for analysis in (bci.bands, bci.scorecard):
        with pytest.raises(bci.Diverged, match="with seed 0") as raised:
            analysis(predictor_eta=50, seeds=2, days=2)
        assert (raised.value.day, raised.value.rate) == (1, "predictor_eta")


def test_scores_and_conclusion_of_a_simulation():
    result = wb.run("bci")
    scores = wb.get_scores(result).reset_index().query("metric == 'success rate'")
    assert scores.value.tolist() == result.success_rate.values[[-1, 0]].tolist()
    assert wb.summary(result).startswith("Success was 0% on day 1 and 98% on day 14")
    assert "no controls" in wb.summary(result)
    extended = bci.across_seeds(result, seeds=2)
    assert extended["error_band"].equals(bci.bands(seeds=2)["error_band"])
    assert "Over 2 seeds" in wb.summary(extended)
    assert "control" in wb.get_scores(extended).reset_index().kind.tolist()


def test_scores_and_conclusion_of_a_recording():
    result = wb.run("bci", bci.to_recording(bci.simulate(days=3, record=True)))
    scores = wb.get_scores(result).reset_index().query("metric == 'P+ error contrast'")
    assert scores.kind.tolist() == ["model", "control"]
    assert_array_equal(scores.low, result.effect_low.sel(signature="contrast_plus"))
    passed_count = sum(verdict.startswith("Beats") for verdict in result.verdict.values)
    assert wb.summary(result).startswith(f"In this recording, {passed_count} of")


def test_format_1_result_has_scores_and_conclusion():
    result = wb.load(Path(__file__).parents[1] / "stored" / "format1" / "bci.nc")
    assert wb.get_scores(result).value.iloc[0] == result.success_rate[-1]
    assert wb.summary(result).startswith("Success was")


def test_fast_but_stable_rates_are_not_called_divergence():
    grid = {"predictor_eta": [1, 1.9], "vectorizer_eta": [0.3], "forward_eta": [0.1], "kappa": [0, 3]}
    assert (bci.sweep(grid, preset="improvement", days=30).diverged == "").all()


def test_the_draws_are_numpy_s_stream():
    settings = {"seed": 3, "days": 2, "episodes_per_day": 50, "steps_per_episode": 27, "n_background": 37}
    draws = bci.Draws.from_seed(process_noise=1, **settings)
    noise, signs = (array[1, ..., 10:].T.reshape(37, -1) for array in (draws.noise, draws.perturbations))
    rng = np.random.Generator(np.random.SFC64(np.random.SeedSequence(3, spawn_key=(1, 1, 2))))
    for cell, group in np.ndindex(37, 43):
        samples, bits = slice(32 * group, 32 * group + 32), int(rng.random() * 2**32)
        count = len(noise[cell, samples])
        assert np.abs(noise[cell, samples] - rng.standard_normal(count)).max() < 1e-12
        assert signs[cell, samples].tolist() == [2 * (bits >> i & 1) - 1 for i in range(count)]
    assert noise.min() < -3.7 and noise.max() > 3.7  # both tails were sampled
