"""The objects of pynapple and Neo, lists of spike times, and MATLAB's strings, dates and tables."""

import sys

import matio
import neo
import numpy as np
import pandas as pd
import pynapple as nap
import pytest
import quantities as pq

import workbench as wb
from workbench.core.errors import WorkbenchError

nan = np.nan
TRAINS = [np.array([0.5, 0.6, 3.5]), np.array([1.2]), np.array([])]
COUNTS = [[2, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]]
VALUES = np.random.default_rng(0).normal(size=(6, 2))


def make_tsd_frame(time, values, columns):
    return nap.TsdFrame(np.array(time, float), np.array(values), columns=columns)


def test_tsd_frame_keeps_timestamps_and_names():
    recording = wb.load(make_tsd_frame([7, 7.5, 8.5], [[1, 2], [3, 4], [5, 6]], ["t", "unit"]))
    np.testing.assert_array_equal(recording["signal"][0], [[1, 2], [3, 4], [nan, nan], [5, 6]])
    assert (recording["time"].values.tolist(), recording["time"].units) == ([7, 7.5, 8, 8.5], "s")
    assert recording["channel"].values.tolist() == ["t", "unit"]


def test_list_of_tsd_frames_keeps_onsets_and_matches_names():
    first = make_tsd_frame([7, 7.5], [[1, 2], [3, 4]], ["a", "b"])
    recording = wb.load([first, make_tsd_frame([20, 20.5], [[2, 1], [4, 3]], ["b", "a"])])
    assert recording["signal"].values.tolist() == [[[1, 2], [3, 4]]] * 2
    assert (recording["time"].values.tolist(), recording["onset"].values.tolist()) == ([0, 0.5], [7, 20])
    with pytest.raises(WorkbenchError, match="trial 1 has a sampling interval of 2"):
        wb.load([first, make_tsd_frame([20, 22], [[1, 2], [3, 4]], ["a", "b"])])


def test_ts_group_is_binned_within_its_time_support():
    trains = {
        key: nap.Ts(np.array(time))
        for key, time in {4: [0.5, 0.6, 3.5], 9: [1.2, 1.3], 11: [0.1, 0.2]}.items()
    }
    group = nap.TsGroup(
        trains, nap.IntervalSet([0, 3], [1.5, 5]), metadata={"quality": ["good", "mua", "noise"]}
    )
    signal = wb.load(group, bin_width=1)["signal"]
    np.testing.assert_array_equal(signal[0].T, [[2, nan, nan, 1, 0], [0, nan, nan, 0, 0]])
    assert signal["channel"].values.tolist() == ["4", "9"]
    with pytest.raises(WorkbenchError, match="bin_width="):
        wb.load(group)


def test_pynapple_objects_join_and_align():
    group = nap.TsGroup({0: nap.Ts(np.arange(100) / 10 + 0.01)})
    speed = nap.Tsd(time := np.arange(1000) / 100, 2 * time)
    for events in (nap.Ts(np.array([2.0, 5.0])), nap.IntervalSet([2, 5], [3, 6])):
        align_to = "start" if isinstance(events, nap.IntervalSet) else None
        recording = wb.load(
            group, bin_width=0.5, behaviour=speed, events=events, align_to=align_to, window=(0, 1)
        )
        assert (recording["signal"] == 5).all()
        np.testing.assert_allclose(recording["behaviour"][..., 0], [[4.5, 5.5], [10.5, 11.5]])


@pytest.mark.parametrize(
    "trains",
    [TRAINS, [train.tolist() for train in TRAINS], dict(enumerate(TRAINS)), np.array(TRAINS, object)],
    ids=["arrays", "lists", "dictionary", "object array"],
)
def test_lists_of_spike_times_are_binned(trains):
    assert wb.load(trains, bin_width=1)["signal"].values[0].T.tolist() == COUNTS


def test_nested_lists_are_trials_of_units():
    signal = wb.load([TRAINS, TRAINS[::-1], [[], [], []]], bin_width=1)["signal"]
    assert signal.values.mT.tolist() == [COUNTS, COUNTS[::-1], [[0] * 4] * 3]


def test_spike_times_without_bin_width_are_not_read_as_trials():
    trains = [np.sort(np.random.default_rng(count).uniform(0, 9, count)) for count in (20, 30)]
    with pytest.raises(WorkbenchError, match="bin_width="):
        wb.load(trains)
    assert wb.load(trains, dims=["time"]).sizes["trial"] == 2


def make_neo_segment(start=0):
    segment = neo.Segment()
    for name, time, stop in zip("abc", TRAINS, (5, 5, 2.5), strict=True):
        train = neo.SpikeTrain(
            (time + start) * 1000 * pq.ms, t_start=start * pq.s, t_stop=(start + stop) * pq.s, name=name
        )
        segment.spiketrains.append(train)
    return segment


def test_neo_trains_keep_units_names_and_observed_intervals():
    segment, block = make_neo_segment(), neo.Block()
    expected = [[2, 0, 0, 1, 0], [0, 1, 0, 0, 0], [0, 0, nan, nan, nan]]
    for data in (segment, segment.spiketrains, list(segment.spiketrains)):
        signal = wb.load(data, bin_width=1)["signal"]
        np.testing.assert_array_equal(signal[0].T, expected)
        assert signal["channel"].values.tolist() == list("abc")
    block.segments.extend([make_neo_segment(10), make_neo_segment(20.25)])
    recording = wb.load(block, bin_width=1)
    np.testing.assert_array_equal(recording["signal"].values.mT, [expected] * 2)
    assert recording["onset"].values.tolist() == [10, 20.25]


def test_neo_analog_signal_keeps_its_clock():
    recording = wb.load(neo.AnalogSignal(VALUES, "mV", sampling_rate=2 * pq.kHz, t_start=500 * pq.ms))
    np.testing.assert_array_equal(recording["signal"][0], VALUES)
    assert (recording["time"].values[1], recording["signal"].units) == (pytest.approx(0.5005), "mV")


def test_list_of_neo_signals_is_trials_in_one_unit():
    signals = [
        neo.AnalogSignal(VALUES * scale, units, sampling_rate=10 * pq.Hz, t_start=start * pq.s)
        for scale, units, start in ((1, "mV", 3), (1000, "uV", 9))
    ]
    recording = wb.load(signals)
    np.testing.assert_allclose(recording["signal"], [VALUES, VALUES])
    assert (recording["onset"].values.tolist(), recording["signal"].units) == ([3, 9], "mV")


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_matlab_strings_and_dates_label_the_signal(tmp_path, version):
    variables = {
        "traces": VALUES,
        "channels": np.array([["left", "right"]], np.dtypes.StringDType()),
        "time": pd.date_range("2024-01-01", periods=6, freq="500ms").to_numpy("M8[ns]")[:, None],
    }
    matio.save_to_mat(path := tmp_path / "a.mat", variables, version=version)
    recording = wb.load(path)
    np.testing.assert_array_equal(recording["signal"][0], VALUES)
    assert (recording["channel"].values.tolist(), recording["time"].values[-1]) == (["left", "right"], 2.5)


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_matlab_table_is_read_as_a_table(tmp_path, version, monkeypatch):
    table = pd.DataFrame({"time": np.arange(6) / 4, "a": VALUES[:, 0], "b": VALUES[:, 1]})
    matio.save_to_mat(path := tmp_path / "a.mat", {"session": {"pupil": table}}, version=version)
    recording = wb.load(path)
    np.testing.assert_array_equal(recording["signal"][0], VALUES)
    assert (recording["channel"].values.tolist(), recording["time"].values[-1]) == (["a", "b"], 1.25)
    monkeypatch.setitem(sys.modules, "matio", None)
    with pytest.raises(WorkbenchError, match=r"neuro-workbench\[matlab\]"):
        wb.load(path)


def test_real_matlab_files(recordings):
    recording = wb.load(recordings / "files" / "timetable-v7.mat", variable="timetable_step_millis")
    assert recording["signal"].values.ravel().tolist() == [1, 2, 3]
    np.testing.assert_allclose(recording["time"], [0, 0.01, 0.02])
    path = recordings / "files" / "sparse-v73.mat"
    expected = matio.load_from_mat(path, variable_names=["sparse_rec_row"])["sparse_rec_row"].toarray()
    np.testing.assert_array_equal(wb.load(path, variable="sparse_rec_row")["signal"][0], expected)
