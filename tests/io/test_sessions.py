"""NWB, Kilosort and Suite2p."""

import hashlib
import json
import zipfile

import numpy as np
import pynwb
import pytest
from pynwb.behavior import Position, SpatialSeries
from pynwb.ecephys import ElectricalSeries

import workbench as wb
from tests.io.writers import make_nwb_session, write_nwb, write_phy, write_suite2p
from workbench.core.errors import WorkbenchError

RAW = np.arange(2000, dtype=np.int16).reshape(1000, 2)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    session = make_nwb_session()
    session.add_unit(id=7, spike_times=[0.5, 1.1, 1.3, 1.35, 4.3, 9.0], obs_intervals=[[0.0, 10.0]])
    session.add_unit(id=12, spike_times=[1.2], obs_intervals=[[0.0, 3.0]])
    session.add_trial_column("condition", "the side")
    session.add_trial(start_time=1.1, stop_time=1.5, condition="left")
    session.add_trial(start_time=4.2, stop_time=4.4, condition="right")
    group = session.create_electrode_group("shank", "", "CA1", session.create_device("probe"))
    for number in (30, 31, 32):
        session.add_electrode(id=number, group=group, location="CA1")
    electrodes = session.create_electrode_table_region([2, 0], "two sites")
    scaling = {"conversion": 0.5, "offset": 1.0, "channel_conversion": [1.0, 10.0]}
    session.add_acquisition(
        ElectricalSeries(
            name="lfp", data=RAW, electrodes=electrodes, rate=100.0, starting_time=1.0, **scaling
        )
    )
    time = np.arange(0, 10, 0.03)
    hand = SpatialSeries(
        name="hand",
        data=np.column_stack([time, -2 * time]),
        timestamps=time,
        reference_frame="desk",
        unit="cm",
    )
    session.create_processing_module("behavior", "").add(Position(spatial_series=hand))
    return write_nwb(tmp_path_factory.mktemp("nwb") / "session.nwb", session)


def test_nwb_error_lists_candidates(session):
    with pytest.raises(WorkbenchError, match=r"units, hand, lfp.*variable=.*bin_width="):
        wb.load(session)


def test_nwb_units_with_trials_and_behaviour(session):
    recording, nan = wb.load(session, bin_width=0.1), np.nan
    np.testing.assert_array_equal(recording["signal"].sel(channel="7"), [[1, 0, 2, 0], [0, 1, nan, nan]])
    np.testing.assert_array_equal(recording["signal"].sel(channel="12"), [[0, 1, 0, 0], [nan] * 4])
    np.testing.assert_allclose(
        recording["behaviour"].sel(variable="hand x"), [[1.15, 1.25, 1.35, 1.45], [4.25, 4.35, nan, nan]]
    )
    assert recording["condition"].values.tolist() == ["left", "right"]
    assert recording["length"].values.tolist() == [4, 2]
    assert wb.load(session, bin_width=0.1, layout="continuous")["signal"].sum() == 7
    early = wb.load(session, bin_width=0.1, channels="7", time_range=(-0.6, 0.1))["signal"]
    assert (early.dtype, early.values[0].ravel().tolist()) == (np.uint8, [1, 0, 0, 0, 0, 0, 1])


def test_nwb_series_is_in_its_own_units(session):
    with pynwb.NWBHDF5IO(session) as file:
        volts = file.read().acquisition["lfp"].get_data_in_units()
    full_recording = wb.load(session, variable="lfp", layout="continuous", channels="30", time_range=(2, 3))
    np.testing.assert_allclose(full_recording["signal"].values.ravel(), volts[100:200, 1])
    np.testing.assert_allclose(full_recording["behaviour"][0, :, 1], -2 * full_recording["time"])
    assert full_recording["signal"].attrs["units"] == "volts"
    trials = wb.load(session, variable="lfp")
    np.testing.assert_allclose(trials["signal"][1, :20], volts[320:340])
    np.testing.assert_allclose(trials["behaviour"][1, :20, 0], 4.2 + np.arange(20) / 100)
    assert (trials["length"].values.tolist(), trials["channel"].values.tolist()) == ([40, 20], ["32", "30"])


def test_real_spike_files(recordings):
    units = wb.load(recordings / "units.nwb", bin_width=0.001)["signal"]
    assert (units.sizes["channel"], units.sum()) == (3, 21_354)
    path = recordings / "linear-track-spikes.csv"
    unit, time = np.loadtxt(path, delimiter=",", skiprows=1).T
    bins = np.rint(time * 30_000).astype(int) // 30
    counts = wb.load(path, bin_width=0.001)["signal"].values[0]
    assert counts.sum() == 28_829
    assert counts[bins - bins.min(), unit.astype(int)].all()


def test_phy_excludes_noise_and_records_manifest(tmp_path):
    groups = {3: "good", 5: "noise", 20: "mua"}
    directory = write_phy(tmp_path / "day" / "kilosort4", [0, 3000, 6000, 9000], [3, 5, 20, 100], groups)
    recording = wb.load(directory.parent, bin_width=0.1)
    assert recording["channel"].values.tolist() == ["3", "20", "100"]
    assert recording["group"].values.tolist() == ["good", "mua", "unsorted"]
    assert "noise are left out (5)" in recording.attrs["notes"]
    hashes = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in directory.iterdir()}
    assert json.loads(recording.attrs["manifest"]) == hashes
    assert wb.load(directory, bin_width=0.1, variable="good").sizes["channel"] == 1
    np.testing.assert_array_equal(wb.load(directory, bin_width=0.1, variable="all")["signal"][0], np.eye(4))
    (directory / "params.py").unlink()
    with pytest.raises(WorkbenchError, match="rate="):
        wb.load(directory, bin_width=0.1)


def test_suite2p_planes_and_cells(tmp_path):
    traces = np.random.default_rng(0).random((3, 10), np.float32)
    write_suite2p(tmp_path / "suite2p" / "plane0", traces, [1, 0, 1])
    write_suite2p(tmp_path / "suite2p" / "plane1", 2 * traces[:1, :9])
    recording = wb.load(tmp_path, variable="corrected")
    assert recording["channel"].values.tolist() == ["plane0 0", "plane0 2", "plane1 0"]
    expected = np.array([traces[0], traces[2], [*2 * traces[0, :9], np.nan]]).T - 0.7
    np.testing.assert_allclose(recording["signal"][0], expected, atol=1e-6)
    with pytest.raises(WorkbenchError, match=r"needs spks\.npy"):
        wb.load(tmp_path, variable="spks")


def test_archive_members_stay_in_extraction_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "home"))
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("../../../../table.csv", "time,a\n0,5\n1,7\n")
    assert wb.load(path)["signal"].values.ravel().tolist() == [5, 7]
    assert [match.parent.name for match in tmp_path.rglob("table.csv")] == ["a"]


def test_archive_beyond_the_limit_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("table.csv", "")
        archive.filelist[0].file_size = 10**9
    with pytest.raises(WorkbenchError, match="limit"):
        wb.load(path)
