"""The study: the number of states, the conclusion on planted and null data, and the result's contents."""

import holoviews as hv
import numpy as np
import pytest
import xarray as xr
from bokeh.document import Document

import workbench as wb
from tests.switching.planted import compute_accuracy, simulate_autoregression, simulate_hmm, simulate_slds
from workbench.core.progress import Progress
from workbench.switching.assessment import TEST_FOLD, Blocks, draw_surrogate, measure_retention
from workbench.switching.examples import simulate_foraging, simulate_rhythms
from workbench.switching.model import to_masked_sequences
from workbench.switching.summaries import find_visits

EVIDENCE, NO_EVIDENCE = "There is evidence of switching", "There is no evidence of switching"


def run_study(data, progress=False, **settings):
    return wb.run("switching", data, progress=progress, **settings)


@pytest.mark.parametrize("kind", ["gaussian", "poisson", "autoregressive"])
def test_cross_validation_finds_the_number_of_states(kind):
    model = "arhmm" if kind == "autoregressive" else "hmm"
    results = [
        run_study(simulate_hmm(kind, seed).y, model=model, lags=1, surrogates=1, restarts=2)
        for seed in range(300, 305)
    ]
    assert sum(result.sizes["regime"] == 3 for result in results) >= 4
    assert sum(result.attrs["conclusion"].startswith(EVIDENCE) for result in results) >= 3


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (simulate_autoregression(0), {"states": 4}),
        (simulate_autoregression(1).reshape(100, 20, 2), {"states": 4}),
        (simulate_autoregression(2), {"model": "arhmm"}),
        (simulate_autoregression(3), {"model": "arhmm", "states": 3}),
        (simulate_autoregression(4, 1000), {"model": "slds", "states": 2, "iterations": 20, "surrogates": 1}),
        (np.random.default_rng(0).poisson(0.4, (2000, 10)), {}),
        (np.random.default_rng(1).poisson(0.4, (2000, 10)), {"states": 3}),
        (np.random.default_rng(0).standard_t(3, (2000, 3)), {"states": 2}),
        (simulate_slds("poisson", 0, state_count=1, channel_count=5, infer=False).y, {"states": 4}),
    ],
)
def test_a_stationary_process_gives_no_evidence(data, settings):
    assert run_study(data, **settings).attrs["conclusion"].startswith(NO_EVIDENCE)


def test_switching_latent_dynamics_give_evidence():
    result = run_study(
        simulate_slds("gaussian", 0, infer=False).y, model="slds", states=3, iterations=15, surrogates=1
    )
    assert result.attrs["conclusion"].startswith(EVIDENCE)
    assert result.attrs["conclusion"].endswith("EM stopped at its limit of 15 iterations.")
    assert result["latent_mean"].shape == (1, 3000, 4)


def test_the_examples_recover_their_states_and_summaries():
    result = run_study("foraging")
    assert result.attrs["conclusion"].startswith(f"{EVIDENCE}: 3 states")
    assert compute_accuracy(result["state_probability"].values, result["true_state"].values) > 0.97
    assert result["behaviour_mean"].values.ravel() == pytest.approx([0.5, 9, 28], abs=2)
    assert float(result["dwell_time"].sum()) == pytest.approx(300)
    assert float((result["rate"] * result["occupancy"]).sum()) == pytest.approx(
        float(result["signal"].sum()) / 300
    )
    assert set(wb.get_scores(result)["kind"]) == {"model", "baseline", "control"}
    peaks = run_study("rhythms", states=3)["spectrum"].mean("channel").idxmax("frequency")
    assert sorted(peaks.values) == pytest.approx([2, 7, 13], abs=0.5)


def test_visits_end_with_their_trial():
    states, lengths = find_visits(np.array([[0, 0, 1, 1], [1, 2, -1, -1], [-1, -1, -1, -1], [2, 2, 2, 2]]))
    assert (states.tolist(), lengths.tolist()) == ([0, 1, 1, 2, 2], [2, 2, 1, 1, 4])


@pytest.mark.parametrize("lengths", [[1000], [40], [5] * 9, [700, 0, 3, 90], [10, 11, 12] * 50, [1] * 64])
def test_blocks_partition_the_steps(lengths):
    steps = np.arange(sum(lengths), dtype=float)
    data = to_masked_sequences(np.split(steps, np.cumsum(lengths)[:-1]))
    blocks = Blocks.from_sequences(data, 0)
    selected = np.concatenate(
        [block.y.ravel() for fold in range(4) for block in blocks.select_each(data, fold)]
    )
    np.testing.assert_array_equal(np.sort(selected[~np.isnan(selected)]), steps)
    assert np.bincount(blocks.block_fold, minlength=4).min() >= 2


def test_the_test_blocks_do_not_affect_the_selection():
    y = simulate_hmm("gaussian", 0, step_count=800).y
    blocks, changed = Blocks.from_sequences(to_masked_sequences(y), 0), y.copy()
    for (_, start, stop), block in zip(blocks.segments, blocks.segment_block, strict=True):
        changed[start:stop] += 3 * (blocks.block_fold[block] == TEST_FOLD)
    before, after = (run_study(x, surrogates=1) for x in (y, changed))
    xr.testing.assert_equal(before["validation_gain"], after["validation_gain"])
    assert (before["test_loglik"] != after["test_loglik"]).all()


@pytest.mark.parametrize("shape", [(1, 2000, 2), (1, 1999, 2), (100, 20, 2)])
def test_a_gaussian_surrogate_keeps_the_lagged_covariances(shape):
    y = simulate_autoregression(0, shape[0] * shape[1]).reshape(shape)
    surrogate = draw_surrogate(to_masked_sequences(y), False, np.random.default_rng(0)).y
    assert abs(np.corrcoef(y.ravel(), surrogate.ravel())[0, 1]) < 0.3
    for lag in (0, 1, 5):
        expected, actual = (np.einsum("bti,btj->ij", x, np.roll(x, lag, axis=1)) for x in (y, surrogate))
        np.testing.assert_allclose(actual, expected, rtol=1e-8)


def test_a_surrogate_of_sparse_counts_is_not_a_shifted_copy():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(simulate_autoregression(0, 3000, 4) @ rng.normal(0, 0.2, (4, 30)) - 3.5))
    surrogate = draw_surrogate(to_masked_sequences(y), True, rng).y[0]
    products = np.fft.ifft(np.fft.fft(y.T - y.mean(axis=0)[:, None]).conj() * np.fft.fft(surrogate.T)).sum(
        axis=0
    )
    assert products.real.max() < 0.5 * len(y) * y.var(axis=0).sum()


def test_a_surrogate_of_counts_keeps_the_counts_and_the_gaps_and_its_whitening_is_measured():
    y = simulate_foraging()["signal"].values.astype(float)
    surrogate = draw_surrogate(data := to_masked_sequences(y), True, np.random.default_rng(0))
    np.testing.assert_array_equal(np.sort(surrogate.y, axis=1), np.sort(y, axis=1))
    expected, actual = (np.mean((x - x.mean(axis=1)) * np.roll(x, 3, axis=1)) for x in (y, surrogate.y))
    assert actual / measure_retention(data, surrogate) == pytest.approx(expected, rel=0.1)
    y[0, 100:200, :5] = np.nan
    surrogate = draw_surrogate(to_masked_sequences(y), True, np.random.default_rng(0)).y
    np.testing.assert_array_equal(np.isnan(surrogate), np.isnan(y))


def test_a_resumed_run_reuses_its_fits_and_ends_the_same():
    class StoringProgress(Progress):
        def checkpoint(self, name, state, final=False):
            assert name not in checkpoints
            checkpoints[name] = state()

        def restore(self, name):
            return checkpoints.get(name)

    checkpoints, recording = {}, simulate_foraging(600)
    expected = run_study(recording, StoringProgress())
    del checkpoints["2 states"], checkpoints["surrogate 1"]
    xr.testing.assert_equal(run_study(recording, StoringProgress()), expected)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("nile", {"states": 20}),
        ("nile", {"model": "slds", "states": 1}),
        ("reaching", {"states": 3}),
        ("reaching", {"model": "slds", "states": 2}),
        ("tethered-puck", {"model": "arhmm", "states": 2}),
        (
            simulate_rhythms(300) * xr.DataArray([1, 1, 0, np.nan], dims="channel"),
            {"model": "slds", "states": 2},
        ),
    ],
)
def test_a_result_is_saved_drawn_and_gives_its_model(data, settings, tmp_path):
    recording = wb.load(data[["signal"]] if isinstance(data, xr.Dataset) else data)
    result = wb.load(
        wb.save(run_study(recording, iterations=5, surrogates=1, **settings), tmp_path / "result.nc")
    )
    assert np.isfinite(wb.get_scores(result)["value"]).all() and "nan" not in result.attrs["conclusion"]
    np.testing.assert_array_equal(wb.load_model(result).infer(recording)["state"], result["state"])
    assert isinstance(wb.plot(result, "States"), hv.Layout)
    assert len(wb.view(result).get_root(Document()).references()) > 100


def test_too_little_data_is_named():
    y = simulate_autoregression(0, 60)
    with pytest.raises(wb.WorkbenchError, match="30 observed steps"):
        run_study(y[:30])
    with pytest.raises(wb.WorkbenchError, match="states=50 is more than"):
        run_study(y, states=50)


def load_linear_track(directory):
    """Return the spikes on the track in bins of 250 ms, with the position along it and the speed."""
    recording = wb.load(directory / "linear-track-spikes.csv", bin_width=0.25, time_range=(4425, 5375))
    camera = wb.load(directory / "linear-track-position.csv")["signal"][0]
    xy = np.transpose([np.interp(recording["time"] + 0.125, camera["time"], axis) for axis in camera.T])
    xy -= xy.mean(axis=0)
    position = xy @ np.linalg.svd(xy, full_matrices=False).Vh[0]
    behaviour = np.column_stack([position, np.abs(np.gradient(position, 0.25))])
    return recording.assign(behaviour=(("trial", "time", "variable"), behaviour[None])).assign_coords(
        variable=["position", "speed"], variable_units=("variable", ["px", "px/s"])
    )


def test_states_on_the_linear_track_follow_speed_and_position(recordings):
    result = run_study(load_linear_track(recordings))
    speed = result["behaviour_mean"].sel(variable="speed")
    assert speed.min() < 10 and speed.max() > 70 and (result["behaviour_r2"] > 0.45).all()
    assert wb.get_scores(result)["low"][0] > 1
