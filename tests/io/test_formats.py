"""One recording, in every format that can hold it."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr
from click.testing import CliRunner

import workbench as wb
from tests.io import writers
from tests.io.writers import make_cell_array
from workbench.commands.main import main

NAMES, RATE = ["=1+1", "<b>x</b>", "dF/F", "région"], 20.0
NAMES.sort(key=str.casefold)
VALUES = np.random.default_rng(0).normal(size=(60, 4)).cumsum(axis=0).round(3)
VALUES[7, 1] = np.nan
TIME = np.arange(60) / RATE
WIDE = pd.DataFrame(VALUES, pd.Index(TIME, name="time (s)"), NAMES)
LONG = WIDE.reset_index().melt("time (s)", var_name="channel")
ARRAYS = {"traces": VALUES, "fs": RATE}


def write_nwb_series(path):
    import pynwb

    session = writers.make_nwb_session()
    session.add_acquisition(pynwb.TimeSeries(name="traces", data=VALUES, unit="a.u.", rate=RATE))
    writers.write_nwb(path, session)


def write_suite2p_zip(path):
    writers.write_suite2p(path.parent / "suite2p" / "plane0", VALUES.T)
    shutil.make_archive(path.with_suffix(""), "zip", path.parent, "suite2p")


# How to write each file, the options that it needs, and whether it holds names.
SAMPLED_FORMATS = {
    "wide.csv": (WIDE.to_csv, {}, True),
    "wide.tsv": (partial(WIDE.to_csv, sep="\t", na_rep="n/a"), {}, True),
    "long.csv": (LONG.to_csv, {}, True),
    "bare.txt": (lambda path: np.savetxt(path, VALUES), {"rate": RATE}, False),
    "wide.xlsx": (lambda path: WIDE.rename(columns={"=1+1": "a"}).to_excel(path), {}, False),
    "array.npy": (lambda path: np.save(path, VALUES), {"rate": RATE}, False),
    "arrays.npz": (lambda path: np.savez(path, traces=VALUES.T, time=TIME, channels=NAMES), {}, True),
    "v5.mat": (
        lambda path: scipy.io.savemat(path, {"data": ARRAYS | {"label": make_cell_array(NAMES)}}),
        {},
        True,
    ),
    "v73.mat": (lambda path: writers.write_matlab_v73(path, data=ARRAYS | {"label": NAMES}), {}, True),
    "arrays.h5": (lambda path: writers.write_hdf5(path, ARRAYS | {"channels": NAMES}), {}, True),
    "saved.nc": (lambda path: wb.save(wb.load(WIDE), path), {}, True),
    "session.nwb": (write_nwb_series, {}, False),
    "suite2p": (lambda path: writers.write_suite2p(path / "plane0", VALUES.T), {"rate": RATE}, False),
    "suite2p.zip": (write_suite2p_zip, {"rate": RATE}, False),
}


@pytest.fixture(scope="module")
def reference():
    return wb.run("kalman", VALUES, states=2, iterations=3, progress=False)


@pytest.mark.parametrize("name", SAMPLED_FORMATS)
def test_sampled_recording_gives_one_result(name, tmp_path, reference):
    write, options, has_names = SAMPLED_FORMATS[name]
    write(path := tmp_path / name)
    recording = wb.load(path, **options)
    np.testing.assert_allclose(recording["signal"][0], VALUES, rtol=1e-14)
    np.testing.assert_allclose(recording["time"], TIME, rtol=1e-14)
    assert not has_names or list(recording["channel"].values) == NAMES

    result = wb.run("kalman", path, states=2, iterations=3, progress=False, **options)
    np.testing.assert_allclose(result["filled"], reference["filled"], rtol=1e-8)

    channels = [str(recording["channel"].values[index]) for index in (2, 0)]
    subset = wb.load(path, channels=channels, time_range=(0.5, 1.5), **options)
    np.testing.assert_allclose(subset["signal"][0], VALUES[10:30, [2, 0]], rtol=1e-14)
    reloaded = wb.load(subset.attrs["source"], **json.loads(subset.attrs["read_options"]))
    xr.testing.assert_identical(reloaded, subset)


SAMPLES = np.sort(np.random.default_rng(1).integers(0, 4000, 900)) * 15 + 4397 * 30_000  # half on an edge
UNITS = np.random.default_rng(2).integers(0, 3, 900)
SECONDS = SAMPLES / 30_000
TRAINS = [SECONDS[unit == UNITS] for unit in range(3)]


def write_nwb_units(path):
    session = writers.make_nwb_session()
    for train in TRAINS:
        session.add_unit(spike_times=train)
    writers.write_nwb(path, session)


def make_csv_writer(**columns):
    return partial(pd.DataFrame(columns).to_csv, index=False)


SPIKE_FORMATS = {
    "seconds.csv": (make_csv_writer(unit=UNITS, time=SECONDS), {}),
    "milliseconds.csv": (
        make_csv_writer(spike_time_ms=SAMPLES / 30, Cluster_ID=UNITS, amplitude=SECONDS % 1),
        {},
    ),
    "samples.csv": (make_csv_writer(sample=SAMPLES, neuron=UNITS), {"rate": 30_000}),
    "bare.txt": (lambda path: np.savetxt(path, np.column_stack([SECONDS, UNITS])), {}),
    "columns.csv": (
        make_csv_writer(**{str(u): pd.Series(t) for u, t in enumerate(TRAINS)}),
        {"layout": "spikes", "header": True},
    ),
    "spikes.xlsx": (pd.DataFrame({"unit": UNITS, "time": SECONDS}).to_excel, {}),
    "spikes.npz": (lambda path: np.savez(path, spike_times=SECONDS, spike_clusters=UNITS), {}),
    "spikes.h5": (
        lambda path: writers.write_hdf5(path, {"spikes/times": SECONDS, "spikes/units": UNITS}),
        {},
    ),
    "v5.mat": (lambda path: scipy.io.savemat(path, {"spikes": make_cell_array(TRAINS)}), {}),
    "v73.mat": (lambda path: writers.write_matlab_v73(path, spikes=TRAINS), {}),
    "units.nwb": (write_nwb_units, {}),
    "kilosort": (lambda path: writers.write_phy(path, SAMPLES, UNITS), {}),
}


@pytest.mark.parametrize("name", SPIKE_FORMATS)
def test_spike_times_give_the_counts_of_integer_arithmetic(name, tmp_path):
    write, options = SPIKE_FORMATS[name]
    write(path := tmp_path / name)
    bins = SAMPLES // 30
    expected = np.zeros((np.ptp(bins) + 1, 3), int)
    np.add.at(expected, (bins - bins[0], UNITS), 1)
    recording = wb.load(path, bin_width=0.001, **options)
    np.testing.assert_array_equal(recording["signal"][0], expected)
    assert recording["signal"].dtype == np.uint8
    assert recording["time"].attrs["units"] == "s"
    assert recording["time"][0] == pytest.approx(bins[0] / 1000, abs=1e-9)
    assert list(recording["channel"].values) == ["0", "1", "2"]

    subset = wb.load(path, bin_width=0.001, channels="2,0", time_range=(4397.3, 4397.7), **options)
    first = 4_397_300 - bins[0]
    np.testing.assert_array_equal(subset["signal"][0], expected[first : first + 400, [2, 0]])


def test_channel_names_round_trip_through_result(tmp_path):
    result = wb.run("kalman", WIDE, states=2, iterations=2, progress=False)
    assert list(wb.load(wb.save(result, tmp_path / "fit.nc"))["channel"].values) == NAMES


def test_show_prints_preview(tmp_path):
    WIDE.assign(note="calm").to_csv(path := tmp_path / "wide.csv")
    outcome = CliRunner().invoke(main, ["data", "show", str(path), "--time-range", "0,2"])
    for fact in ("1 trial × 40 steps × 4 channels", "20 Hz", "1 value (0.62%)", "set aside: 'note'", "█"):
        assert fact in outcome.output
