"""Camera clocks, and trials that have their own timestamps."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr

import workbench as wb
from tests.io.writers import make_cell_array
from workbench.core.errors import WorkbenchError
from workbench.core.time_grid import compute_grid_indices

nan = np.nan


def make_camera_ticks(frames, seed=0):
    """Return the timestamps of 60 Hz `frames` in ticks of a 30 kHz clock, with jitter."""
    return 500 * frames + np.random.default_rng(seed).integers(-25, 26, len(frames))


@pytest.mark.parametrize("burst", [[0, 4, 8, 9, 9], [0, 4, 8, 9, 10]], ids=["repeated", "distinct"])
@pytest.mark.parametrize("delay", [0, 130, 240, 260, 400])
def test_burst_after_a_stall_fills_its_steps(burst, delay):
    frames = np.delete(np.arange(1000), [14, 15, 700])
    ticks = make_camera_ticks(frames)
    ticks[300:305] = ticks[304] + delay + np.array(burst)
    time, position = 4397 + ticks / 30_000, np.cos(frames)
    expected = np.full(1000, nan)
    expected[frames] = position
    for data in (pd.DataFrame({"time": time, "x": position}), xr.DataArray(position, {"time": time})):
        recording = wb.load(data)
        np.testing.assert_array_equal(recording["signal"].values.ravel(), expected)
        np.testing.assert_allclose(recording["time"], 4397 + np.arange(1000) / 60, atol=0.6 / 60, rtol=0)
        xr.testing.assert_equal(wb.load(recording), recording)


@pytest.mark.parametrize(("offset", "message"), [(0, "repeats the time"), (1, "no regular grid")])
def test_extra_timestamp_without_a_stall_is_refused(offset, message):
    ticks = make_camera_ticks(np.arange(1000))
    time = np.insert(ticks, 301, ticks[300] + offset) / 30_000
    with pytest.raises(WorkbenchError, match=message):
        wb.load(pd.DataFrame({"time": time, "x": np.cos(time)}))


def test_duplicate_row_after_a_gap_on_an_exact_clock_is_refused():
    time = np.arange(200) / 10
    time[99] = time[100]
    with pytest.raises(WorkbenchError, match="repeats the time"):
        wb.load(pd.DataFrame({"time": time, "x": np.cos(time)}))


def test_change_of_rate_is_not_jitter():
    with pytest.raises(WorkbenchError, match="no regular grid"):
        compute_grid_indices(np.cumsum(np.repeat([1, 1.2], [400, 100])))


def test_real_camera_file(recordings):
    table = pd.read_csv(path := recordings / "linear-track-position.csv")
    recording = wb.load(path)
    assert recording.sizes["time"] == pytest.approx(len(table), abs=50)
    observed = recording["signal"][0].dropna("time")
    np.testing.assert_array_equal(observed, table[["x", "y"]])
    assert np.count_nonzero(np.abs(observed["time"].values - table["time"]) > 1e-9) == 6
    assert wb.load(table.drop_duplicates("time")).sizes == recording.sizes


def test_fieldtrip_trials_with_different_starts_are_aligned(tmp_path):
    times = [np.arange(-3, 14) / 10, np.arange(-5, 11) / 10]
    trials = [np.vstack([time, -time]) for time in times]
    data = {"trial": make_cell_array(trials), "time": make_cell_array(times), "fsample": 10.0}
    scipy.io.savemat(path := tmp_path / "epochs.mat", {"data": data})
    recording = wb.load(path)
    np.testing.assert_allclose(recording["time"], np.arange(-5, 14) / 10, atol=1e-12)
    np.testing.assert_array_equal(
        recording["signal"][..., 0], [[nan, nan, *times[0]], [*times[1], *[nan] * 3]]
    )
    assert (recording["length"].values.tolist(), recording["time"].units) == ([19, 16], "s")


@pytest.mark.parametrize("identifier", ["subject_id", "animal", "Individual"])
def test_individuals_tracked_together_are_channels(identifier):
    positions = np.random.default_rng(0).normal(size=(6, 2))
    table = pd.DataFrame({"time": np.repeat([0, 0.5, 1], 2), identifier: [1, 2] * 3})
    table[["x", "y"]] = positions
    np.testing.assert_array_equal(wb.load(table)["signal"], positions.reshape(1, 3, 2, 2))
    assert wb.load(table, trial_column=identifier)["signal"].shape == (2, 3, 2)
    consecutive = table.assign(time=table["time"] + 10 * table[identifier])
    for trials in (consecutive, table.rename(columns={"x": "Fz", "y": "Cz"})):
        assert wb.load(trials)["subject"].values.tolist() == [1, 2]
