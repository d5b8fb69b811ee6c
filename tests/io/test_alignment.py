"""Joining behaviour and inputs, aligning to events, resampling and `min_rate`."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pynwb import TimeSeries

import workbench as wb
from tests.io.writers import make_nwb_session, write_nwb, write_phy, write_workbook
from workbench.app import url
from workbench.app.sources import is_missing_source
from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT
from workbench.core.registry import get_study
from workbench.io.alignment import resampling
from workbench.io.options import PATH_OPTIONS
from workbench.runs.rerun import rerun_result

nan = np.nan
SPIKES = pd.DataFrame(
    {"unit": np.arange(3000) % 3, "time": np.random.default_rng(0).uniform(10, 40, 3000).round(5)}
)
EVENT_TIMES = np.array([12.3456, 20.0071, 30.5])


@pytest.fixture(autouse=True)
def write_spike_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SPIKES.to_csv("spikes.csv", index=False)


def write_table(name, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)
    return name


def join_behaviour(bin_width=0.25, **columns):
    recording = wb.load("spikes.csv", bin_width=bin_width, behaviour=write_table("position.csv", **columns))
    return recording["time"].values, recording["behaviour"].values[0]


def count_spikes(event_times, edges):
    trains = [SPIKES["time"][SPIKES["unit"] == unit] for unit in range(3)]
    return np.array([[np.histogram(t - event, edges)[0] for t in trains] for event in event_times]).mT


@pytest.mark.parametrize("rate", [2, 4, 60])
@pytest.mark.parametrize(("column", "scale"), [("time", 1), ("time (ms)", 1000)])
def test_ramp_is_joined_at_bin_centres(rate, column, scale):
    time = np.arange(50 * rate) / rate
    bin_starts, actual = join_behaviour(**{column: time * scale}, x=3 * time + 0.1)
    np.testing.assert_allclose(actual[:, 0], 3 * (bin_starts + 0.125) + 0.1)


def test_fast_behaviour_is_averaged_and_not_aliased():
    time = np.arange(50_000) / 1000
    assert np.abs(join_behaviour(time=time, x=np.cos(2 * np.pi * 8 * time + time / 99))[1]).max() < 0.01


def test_irregular_timestamps_are_joined_and_gaps_stay_missing():
    time = np.cumsum(np.random.default_rng(1).uniform(0.01, 0.03, 2500))
    time = time[(time < 20) | (time > 22)]
    bin_starts, actual = join_behaviour(time=time, x=time)
    np.testing.assert_array_equal(np.isnan(actual[:, 0]), (bin_starts >= 20) & (bin_starts < 22))
    assert np.nanmax(np.abs(actual[:, 0] - bin_starts - 0.125)) < 0.02


@pytest.mark.parametrize(("name", "period"), [("heading", 2 * np.pi), ("ry (deg)", 360)])
def test_angles_are_averaged_on_the_circle(name, period):
    time = np.arange(3000) / 60
    bin_starts, actual = join_behaviour(time=time, **{name: (time * 0.31 % 1) * period})
    np.testing.assert_allclose(actual[:, 0] / period, (bin_starts + 0.125) * 0.31 % 1, atol=1e-4)


@pytest.mark.parametrize("is_change_log", [True, False])
def test_discrete_inputs_hold_their_level(is_change_log):
    time = np.array([0, 11, 12.5, 30.0]) if is_change_log else np.arange(5000) / 100
    light = ((time >= 11) & (time < 12.5)) | (time >= 30)
    recording = wb.load(SPIKES, bin_width=1, inputs=write_table("light.csv", time=time, light=light * 1))
    np.testing.assert_allclose(recording["inputs"].values.ravel(), [0, 1, 0.5] + [0] * 17 + [1] * 10)


def test_columns_and_frame_rate_apply_to_the_joined_file():
    path = write_table("pose.csv", frame=range(1500), x=np.arange(1500) / 30, y=np.sin(range(1500)))
    recording = wb.load(SPIKES, bin_width=1, behaviour=path, behaviour_rate=30, behaviour_column=["x"])
    assert recording["variable"].values.tolist() == ["x"]
    np.testing.assert_allclose(recording["behaviour"].values.ravel(), recording["time"] + 0.5)


def test_arrays_are_joined_row_by_row_before_selection():
    values = np.random.default_rng(0).normal(size=(4, 20, 2))
    recording = wb.load(values, rate=10, time_range=(1, 2), behaviour=values[..., 0], inputs=values)
    np.testing.assert_array_equal(recording["behaviour"], values[:, 10:, :1])
    np.testing.assert_array_equal(recording["inputs"], values[:, 10:])
    with pytest.raises(WorkbenchError, match="was data in memory"):
        wb.load(values, **json.loads(recording.attrs["read_options"]))


def test_trials_are_joined_by_label_and_dates_by_offset():
    signal = pd.DataFrame(
        {"trial": np.repeat([5, 7], 4), "time": [0, 0.5, 1, 1.5] * 2, "a": np.sin(range(8))}
    )
    other = pd.DataFrame(
        {"trial": np.repeat([2, 7, 5], 4), "time": [0, 0.5, 1, 1.5] * 3, "x": np.arange(12) / 8}
    )
    assert (wb.load(signal, behaviour=other)["behaviour"].values.ravel() * 8).tolist() == [
        8,
        9,
        10,
        11,
        4,
        5,
        6,
        7,
    ]
    dated = pd.DataFrame({"x": np.sin(range(20))}, pd.date_range("2024-01-01", periods=20, freq="s"))
    np.testing.assert_allclose(wb.load(dated[5:], behaviour=dated)["behaviour"][0], dated[5:])


def test_min_rate_counts_only_observed_bins():
    counts = np.array([[1, 0, 1], [1, 0, nan], [1, 1, nan], [1, 0, nan]])
    recording = wb.load(counts, rate=2, min_rate=2)
    assert recording["channel"].values.tolist() == [0, 2]
    assert "1 of 3" in recording.attrs["notes"]


@pytest.mark.parametrize("kind", ["csv", "xlsx", "frame", "array", "milliseconds"])
def test_spikes_are_binned_from_the_exact_event_time(kind, tmp_path):
    table = pd.DataFrame({"cue": [*EVENT_TIMES, nan, 900], "side": list("LRLRL"), "reward": 1.5})
    options = {"align_to": "cue", "condition_column": "side", "events": table}
    if kind == "csv":
        options["events"] = write_table("trials.csv", **table)
    elif kind == "xlsx":
        rows = table.astype(object).where(table.notna(), None).values
        options["events"] = write_workbook(tmp_path / "trials.xlsx", trials=[table.columns, *rows])
    elif kind == "array":
        options = {"events": EVENT_TIMES}
    elif kind == "milliseconds":
        options = {"events": write_table("trials.csv", cue_ms=EVENT_TIMES * 1000)}
    recording = wb.load("spikes.csv", bin_width=0.02, window=(-0.25, 0.45), **options)
    np.testing.assert_array_equal(
        recording["signal"], count_spikes(EVENT_TIMES, np.linspace(-0.25, 0.45, 36))
    )
    np.testing.assert_allclose(recording["onset"], EVENT_TIMES)
    if "align_to" in options:
        assert recording["condition"].values.tolist() == list("LRL")
        assert recording.attrs["notes"].count("1 trial") == 2


def test_bins_beyond_the_recording_are_missing(tmp_path):
    directory = write_phy(tmp_path / "sorted", np.arange(1, 1000) * 300, np.zeros(999))
    signal = wb.load(directory, bin_width=1, events=[9.0], window=(-1, 3))["signal"]
    np.testing.assert_array_equal(signal.values.ravel()[[0, 1, 3]], [100, 100, nan])


@pytest.mark.parametrize("variable", ["units", "lfp"])
def test_nwb_is_aligned_to_its_own_trials(tmp_path, variable):
    session, time = make_nwb_session(), np.arange(50_000) / 1000
    for _, spikes in SPIKES.groupby("unit"):
        session.add_unit(spike_times=np.sort(spikes["time"]))
    session.add_acquisition(TimeSeries(name="lfp", data=np.sin(time), unit="V", rate=1000.0))
    session.create_processing_module("behavior", "").add(
        TimeSeries(name="x", data=time, unit="m", rate=1000.0)
    )
    for column in ("go_time", "target"):
        session.add_trial_column(column, "")
    for index, event in enumerate(EVENT_TIMES):
        session.add_trial(event - 0.1, event + 0.1, go_time=event, target="abc"[index], id=index + 7)
    path = write_nwb(tmp_path / "session.nwb", session)
    options = {"bin_width": 0.1} if variable == "units" else {"resample_rate": 10}
    options |= {"variable": variable, "condition_column": "target"}
    recording = wb.load(path, align_to="go_time", window=(-1, 1), **options)
    session_times = EVENT_TIMES[:, None] + np.arange(-10, 10) / 10
    if variable == "units":
        np.testing.assert_array_equal(recording["signal"], count_spikes(EVENT_TIMES, np.linspace(-1, 1, 21)))
    else:
        np.testing.assert_allclose(recording["signal"][..., 0], np.sin(session_times), atol=1e-3)
    np.testing.assert_allclose(
        recording["behaviour"][..., 0], session_times + 0.05 * (variable == "units"), atol=1e-3
    )
    for trials in (recording, wb.load(path, **options)):
        assert (trials["trial"].values.tolist(), trials["condition"].values.tolist()) == (
            [7, 8, 9],
            list("abc"),
        )


def test_samples_are_cut_unchanged_and_padded_at_the_edges():
    recording = wb.load(np.arange(50), rate=10, events=[0.1, 2.0], window=(-0.2, 0.2), time_range=(-1, 0.1))
    np.testing.assert_array_equal(recording["signal"][..., 0], [[nan, 0, 1], [18, 19, 20]])
    assert recording["time"].values.tolist() == [-0.2, -0.1, 0]


@pytest.mark.parametrize(("rate", "new_rate"), [(1000, 100), (512, 100), (24414.0625, 100), (200, 250)])
def test_resampling_keeps_the_passband_and_removes_aliases(rate, new_rate, monkeypatch):
    monkeypatch.setattr(resampling, "_BLOCK_VALUES", 2000)
    time = np.arange(int(10 * rate)) / rate
    alias = np.sin(2 * np.pi * 52 * time) * (new_rate < rate)
    recording = wb.load(1e4 + np.sin(2 * np.pi * 35 * time) + alias, rate=rate, resample_rate=new_rate)
    new_time, actual = recording["time"].values, recording["signal"].values.ravel()
    np.testing.assert_allclose(new_time, np.arange(10 * new_rate) / new_rate, atol=1e-4)
    np.testing.assert_allclose(actual[25:-25], 1e4 + np.sin(2 * np.pi * 35 * new_time[25:-25]), atol=2e-3)
    assert np.isfinite(actual).all()


def test_resampling_keeps_gaps_and_trial_lengths():
    (first := np.ones((1000, 2)))[300:500, 0] = first[700, 1] = nan
    recording = wb.load([first, first[:250]], rate=100, resample_rate=10)
    assert recording["length"].values.tolist() == [100, 25]
    expected = np.ones((2, 100, 2))
    expected[0, 30:50, 0] = expected[1, 25:] = nan
    np.testing.assert_allclose(recording["signal"], expected)


def test_irregular_table_is_resampled():
    time = np.cumsum(np.random.default_rng(1).uniform(0.01, 0.03, 1000))
    recording = wb.load(pd.DataFrame({"time": time, "a": np.sin(time)}), resample_rate=10)
    np.testing.assert_allclose(
        recording["signal"].values.ravel()[20:-20], np.sin(recording["time"][20:-20]), atol=1e-3
    )


def test_condition_column_labels_the_trials_of_a_table():
    table = pd.DataFrame(
        {"trial": [0, 0, 1, 1], "time": [0, 0.5] * 2, "a": np.sin(range(4)), "dose": [5, 5, 9, 9]}
    )
    recording = wb.load(table, condition_column="dose")
    assert (recording["condition"].values.tolist(), recording.sizes["channel"]) == ([5, 9], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"behaviour": pd.DataFrame({"time": [50.5, 51, 51.5], "x": [1, 5, 2]})}, "on one clock"),
        ({"behaviour": pd.DataFrame({"time": np.arange(3000) * 16.5, "x": 1.5})}, "have no units"),
        ({"behaviour": np.ones(7)}, "behaviour_rate="),
        ({"inputs": "absent.csv"}, "inputs='absent.csv'.*no file"),
        ({"events": [1.0]}, "align_window="),
        ({"align_to": "cue", "window": (0, 1)}, "events="),
        ({"events": {"cue": [11], "go": [12]}, "window": (0, 1)}, "align_to=.*cue, go"),
        ({"events": {"cue": [11]}, "align_to": "cues", "window": (0, 1)}, "did you mean 'cue'"),
        ({"events": [11_000], "window": (0, 1)}, "in seconds on one clock"),
        ({"events": [11], "window": (0, 1e12)}, "limit"),
        ({"resample_rate": 1}, "bin_width="),
        ({"min_rate": 99}, "highest rate is 33.3"),
        ({"condition_column": "unit"}, "condition"),
    ],
)
def test_invalid_options_name_the_cause(options, message):
    with pytest.raises(WorkbenchError, match=message):
        wb.load("spikes.csv", bin_width=0.25, **options)


def test_every_file_is_hashed_and_rerun_replays_the_options(tmp_path, monkeypatch):
    time = np.arange(3000) / 60
    write_table("position.csv", time=time, x=np.sin(time))
    write_table("trials.csv", cue=np.arange(12, 38, 2.0))
    options = {"behaviour": "position.csv", "events": "trials.csv", "window": (-1, 1), "min_rate": 1}
    recording = wb.load("spikes.csv", bin_width=0.1, **options)
    expected = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in tmp_path.glob("*.csv")}
    assert json.loads(recording.attrs["manifest"]) == expected
    result = wb.run("kalman", recording, states=1, iterations=2, progress=False)
    monkeypatch.chdir(tmp_path.parent)
    assert rerun_result(result, None, SILENT)[:2] == (False, {})


def test_url_cannot_set_a_path(monkeypatch):
    arguments = {name: [b"position.csv"] for name in PATH_OPTIONS} | {"min_rate": [b"1"]}
    monkeypatch.setattr(url.pn, "state", SimpleNamespace(session_args=arguments))
    options = url.read_url(get_study("kalman"), ["nile"]).read_options
    assert options.pop("min_rate") == 1
    assert all(map(is_missing_source, options.values()))


def test_real_linear_track_is_joined(recordings):
    position = recordings / "linear-track-position.csv"
    recording = wb.load(
        recordings / "linear-track-spikes.csv", bin_width=0.25, behaviour=position, min_rate=0.1
    )
    table = pd.read_csv(position)
    expected = table.groupby(table["time"] // 0.25 * 0.25)["x"].mean().to_xarray()
    actual, expected = xr.align(recording["behaviour"][0].sel(variable="x"), expected)
    assert actual.count() > 7800
    assert np.abs(actual - expected).quantile(0.99) < 1  # pixels


def test_real_maze_is_aligned(recordings):
    path = recordings / "files" / "maze-small.nwb"
    recording = wb.load(path, bin_width=0.02, align_to="move_onset_time", window=(-0.25, 0.45))
    assert recording["signal"].shape == (100, 35, 107)
    assert not recording["signal"].isnull().any()
