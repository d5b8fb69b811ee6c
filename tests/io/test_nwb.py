"""What an NWB file says about invalid data, axes and timestamps."""

import h5py
import numpy as np
import pytest
from pynwb import TimeSeries
from pynwb.behavior import CompassDirection, SpatialSeries
from pynwb.misc import Units
from pynwb.ophys import ImageSegmentation, OpticalChannel, RoiResponseSeries

import workbench as wb
from tests.io.writers import make_nwb_session, write_nwb
from workbench.core.errors import WorkbenchError

nan = np.nan
SPIKE_TIMES = np.arange(100) / 10 + 0.03  # one in every 0.1 s bin from 0 to 10 s
TRACES = np.random.default_rng(0).normal(500, 9, (60, 4))


@pytest.fixture
def session():
    return make_nwb_session()


@pytest.fixture
def load_session(session, tmp_path):
    def load(**options):
        path = tmp_path / "session.nwb"
        return wb.load(path if path.exists() else write_nwb(path, session), **options)

    return load


def add_behaviour(session, container):
    session.create_processing_module("behavior", "").add(container)


def add_traces(session, data, is_cell, **timing):
    channel = OpticalChannel(name="green", description="", emission_lambda=510.0)
    plane = session.create_imaging_plane(
        name="plane", optical_channel=channel, description="", device=session.create_device("scope"),
        excitation_lambda=920.0, indicator="GCaMP", location="V1",
    )  # fmt: skip
    module = session.create_processing_module("ophys", "")
    module.add(segmentation := ImageSegmentation())
    table = segmentation.create_plane_segmentation(name="rois", description="", imaging_plane=plane)
    for index in range(len(is_cell)):
        table.add_roi(pixel_mask=[(index, index, 1.0)])
    table.add_column("iscell", "", np.column_stack([is_cell, np.full(len(is_cell), 0.5)]))
    rois = table.create_roi_table_region("", region=list(range(len(is_cell))))
    module.add(RoiResponseSeries(name="Fluorescence", data=data, rois=rois, unit="lumens", **timing))


@pytest.mark.filterwarnings("ignore:.*transposed", "ignore:.*oriented incorrectly")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_suite2p_traces_exclude_rejected_rois_and_padding(session, load_session, is_transposed):
    stored, expected = TRACES.copy(), TRACES.copy()
    stored[-1, 3], expected[-1, 3] = 0, nan
    add_traces(session, stored.T if is_transposed else stored, [1, 0, 0, 1], rate=10.0)
    recording = load_session()
    np.testing.assert_array_equal(recording["signal"][0], expected[:, [0, 3]])
    assert recording["channel"].values.tolist() == ["0", "3"]
    subset = load_session(channels="3,1", time_range=(5, 6))
    np.testing.assert_array_equal(subset["signal"][0], expected[50:, [3, 1]])


def test_noise_units_are_left_out(session, load_session):
    session.add_unit_column("quality", "")
    for quality in ("good", "noise", "mua"):
        session.add_unit(spike_times=SPIKE_TIMES, quality=quality)
    assert load_session(bin_width=1)["channel"].values.tolist() == ["0", "2"]
    assert load_session(bin_width=1, channels="1")["signal"].sum() == 100


@pytest.mark.parametrize("timing", [{"rate": 10.0}, {"timestamps": np.arange(100) / 10}])
def test_invalid_times_are_missing(session, load_session, timing):
    session.add_unit(spike_times=SPIKE_TIMES)
    session.add_acquisition(TimeSeries(name="lfp", data=np.arange(100), unit="V", **timing))
    add_behaviour(session, TimeSeries(name="speed", data=np.ones(101), unit="m/s", rate=10.0))
    session.add_invalid_time_interval(start_time=2.0, stop_time=2.3)
    session.add_invalid_time_interval(start_time=5.08, stop_time=5.12)
    counts, lfp = load_session(bin_width=0.1), load_session(variable="lfp")
    assert np.flatnonzero(counts["signal"].isnull()).tolist() == [20, 21, 22, 50, 51]
    for name in ("signal", "behaviour"):
        assert np.flatnonzero(lfp[name].isnull()).tolist() == [20, 21, 22, 51]
    subset = load_session(variable="lfp", time_range=(2.2, 2.4))
    np.testing.assert_array_equal(subset["signal"].values.ravel(), [nan, 23])


def test_invalid_times_apply_only_to_referenced_series(session, load_session):
    session.add_unit(spike_times=SPIKE_TIMES)
    add_behaviour(session, speed := TimeSeries(name="speed", data=np.ones(101), unit="m/s", rate=10.0))
    session.add_invalid_time_interval(start_time=2.0, stop_time=3.0, timeseries=[speed])
    recording = load_session(bin_width=1)
    assert recording["signal"].sum() == 100
    assert np.flatnonzero(recording["behaviour"].isnull()).tolist() == [2]


def test_partly_observed_bins_and_repeated_ids(session, load_session):
    session.add_unit(id=0, spike_times=SPIKE_TIMES[:26], obs_intervals=[[0.0, 1.5], [1.5, 2.55]])
    session.add_unit(id=0, spike_times=SPIKE_TIMES[10:40], obs_intervals=[[1.0, 4.0]])
    signal = load_session(bin_width=1)["signal"]
    np.testing.assert_array_equal(signal[0].T, [[10, 10, nan, nan], [nan, 10, 10, 10]])
    assert signal["channel"].values.tolist() == ["0 (row 0)", "0 (row 1)"]


def test_real_observation_intervals_cover_their_trials(recordings):
    signal = wb.load(recordings / "files" / "maze-small.nwb", bin_width=0.02)["signal"]
    assert (signal.shape, signal.isnull().any()) == ((100, 35, 107), False)


@pytest.mark.parametrize(
    ("unit", "angles", "expected"),
    [
        ("radians", [0.3, 2 * np.pi - 0.1], 0.1),
        ("radian", [3.0, -3.1], np.pi - 0.05),
        ("degrees", [10.0, 330.0], 350),
        ("degrees", [400.0, 420.0], 410),
    ],
)
def test_angles_are_interpolated_along_the_shorter_arc(session, load_session, unit, angles, expected):
    session.add_unit(spike_times=SPIKE_TIMES)
    series = SpatialSeries(
        name="heading", data=np.tile(angles, 51), reference_frame="north", unit=unit, rate=10.0
    )
    add_behaviour(session, CompassDirection(spatial_series=series))
    np.testing.assert_allclose(load_session(bin_width=0.1)["behaviour"], expected)


@pytest.mark.parametrize(
    ("continuity", "expected"),
    [("step", [nan, 3, 3, 3, 0, 0, 4, 4, 4, 4]), ("instantaneous", [0, 5, 0, 0, 0, 0, 4, 0, 0, 0])],
)
def test_inputs_follow_their_continuity(session, load_session, continuity, expected):
    session.add_unit(spike_times=SPIKE_TIMES)
    timing = {"timestamps": [1.0, 1.2, 4.0, 6.0], "continuity": continuity}
    session.add_stimulus(TimeSeries(name="light", data=[2.0, 3, 0, 4], unit="mW", **timing))
    inputs = load_session(bin_width=1, input_column="light")["inputs"]
    np.testing.assert_array_equal(inputs.values.ravel(), expected)


def test_step_signal_holds_its_value(session, load_session):
    timing = {"timestamps": [0.0, 1.0, 2.0, 5.0], "continuity": "step"}
    session.add_acquisition(TimeSeries(name="valve", data=[1, 0, 2, 0], unit="on", **timing))
    assert load_session()["signal"].values.ravel().tolist() == [1, 0, 2, 2, 2, 0]


def test_unsorted_timestamps_are_sorted(session, load_session):
    time = np.roll(np.arange(501) / 50, 250)
    session.add_unit(spike_times=SPIKE_TIMES)
    session.add_trial(start_time=4.5, stop_time=5.5)
    add_behaviour(session, TimeSeries(name="position", data=time, timestamps=time, unit="m"))
    recording = load_session(bin_width=0.1, layout="continuous")
    np.testing.assert_allclose(recording["behaviour"].values.ravel(), recording["time"] + 0.05)
    trial = load_session(variable="position")["signal"]
    np.testing.assert_allclose(trial.values.ravel(), 4.5 + np.arange(50) / 50)


@pytest.mark.filterwarnings("ignore:.*timestamps")
@pytest.mark.parametrize(
    ("time", "message"),
    [(np.arange(99.0), "100 rows but 99 timestamps"), (np.arange(100) % 50.5, "restarts at row 51")],
)
def test_unusable_behaviour_does_not_prevent_loading_units(session, tmp_path, time, message):
    session.add_unit(spike_times=SPIKE_TIMES)
    add_behaviour(session, TimeSeries(name="speed", data=np.ones(100), timestamps=SPIKE_TIMES, unit="m/s"))
    with h5py.File(path := write_nwb(tmp_path / "session.nwb", session), "a") as file:
        group = file["processing/behavior/speed"]
        attrs = dict(group.pop("timestamps").attrs)
        group.create_dataset("timestamps", data=time).attrs.update(attrs)
    recording = wb.load(path, bin_width=0.1)
    assert (recording["signal"].sum(), "behaviour" in recording) == (100, False)
    assert message in recording.attrs["notes"]
    with pytest.raises(WorkbenchError, match=message):
        wb.load(path, bin_width=0.1, behaviour_column="speed")


def test_units_in_a_processing_module_and_ragged_conditions(session, load_session):
    (units := Units(name="sorted")).add_unit(spike_times=SPIKE_TIMES)
    session.create_processing_module("ecephys", "").add(units)
    session.add_trial_column("condition", "", index=True)
    session.add_trial(start_time=0.0, stop_time=1.0, condition=["left"])
    session.add_trial(start_time=2.0, stop_time=3.0, condition=["right", "laser"])
    recording = load_session(bin_width=0.1)
    assert recording["signal"].sum() == 20
    assert recording["condition"].values.tolist() == ["left", "right, laser"]


def test_trials_outside_the_series_are_reported(session, load_session):
    session.add_acquisition(TimeSeries(name="lfp", data=TRACES[:50], unit="V", rate=10.0))
    for start in (1.0, 3.0, 6.0, 8.0):
        session.add_trial(start_time=start, stop_time=start + 1)
    assert "Trials outside the series (2)" in load_session().attrs["notes"]


def test_trials_without_duration_are_refused(session, load_session):
    session.add_unit(spike_times=SPIKE_TIMES)
    session.add_trial(start_time=0.0, stop_time=0.0)
    with pytest.raises(WorkbenchError, match="layout=continuous"):
        load_session(bin_width=0.1)
