"""DataFrames, alone and in lists."""

import numpy as np
import pandas as pd
import xarray as xr

import workbench as wb


def test_trials_in_a_list_are_matched_by_name():
    frame = pd.DataFrame({"time": [0, 0.5, 1], "a": [5, 1, 7], "b": [2, 9, 4]})
    expected = [frame[["a", "b"]].to_numpy()] * 2
    np.testing.assert_array_equal(wb.load([frame, frame[["b", "time", "a"]]])["signal"], expected)
    channel_first = xr.DataArray(expected[0].T, dims=("channel", "time"))
    np.testing.assert_array_equal(wb.load([channel_first, channel_first.T])["signal"], expected)


def test_frame_keeps_its_gaps_and_its_index():
    frame = pd.DataFrame({"a": [5, np.nan, 7], "b": pd.array([1, None, 0], "Int64")})
    np.testing.assert_array_equal(wb.load(frame)["signal"][0], [[5, 1], [np.nan, np.nan], [7, 0]])
    dated = frame.set_axis(pd.date_range("2024", periods=3, freq="2s"))
    assert wb.load(dated)["time"].values.tolist() == [0, 2, 4]
    assert wb.load(frame["a"].set_axis([0.5, 1.0, 1.5]))["time"].values.tolist() == [0.5, 1, 1.5]


def test_list_of_frames_takes_dims():
    values = np.random.default_rng(0).normal(size=(2, 30, 3))
    frames = [pd.DataFrame(trial, columns=list("abc")) for trial in values]
    time_first = wb.load([frames[0], frames[1][list("cab")]], dims=["trial", "time", "channel"])
    channel_first = wb.load([frame.T for frame in frames], dims=["trial", "channel", "time"])
    np.testing.assert_array_equal([time_first["signal"], channel_first["signal"]], [values, values])
