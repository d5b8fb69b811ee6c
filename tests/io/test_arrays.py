"""Array files, their limits, and stored results."""

import contextlib
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pytest
import scipy.io
import scipy.sparse
import xarray as xr

import workbench as wb
from tests.io.writers import make_cell_array, write_hdf5, write_matlab_v73
from workbench.core.errors import WorkbenchError
from workbench.io.describe import build_preview
from workbench.io.registry import find_readers

VALUES = np.random.default_rng(0).normal(size=(30, 3))


@contextlib.contextmanager
def assert_peak_memory(megabytes=30):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


def test_candidates_are_listed(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"raw/lfp": VALUES, "clean": VALUES[:20]})
    with pytest.raises(WorkbenchError, match=r"clean \(20, 3\), raw/lfp \(30, 3\).*variable="):
        wb.load(path)
    np.testing.assert_array_equal(wb.load(path, variable="raw/lfp")["signal"][0], VALUES)
    with pytest.raises(WorkbenchError, match="did you mean 'clean'"):
        wb.load(path, variable="claen")


def test_ambiguous_axes_require_dims(tmp_path):
    np.save(path := tmp_path / "a.npy", VALUES.T.astype(">f8"))
    with pytest.raises(WorkbenchError, match="dims=channel,time or dims=time,channel"):
        wb.load(path)
    np.testing.assert_array_equal(wb.load(path, dims="channel,time")["signal"][0], VALUES)


def test_third_party_netcdf_file(tmp_path):
    variables = {"lfp": (("site", "sample"), VALUES.T), "other": ("sample", VALUES[:, 0])}
    xr.Dataset(variables, {"site": list("abc")}).to_netcdf(path := tmp_path / "a.nc")
    with pytest.raises(WorkbenchError, match="variable="):
        wb.load(path)
    recording = wb.load(path, variable="lfp", dims="channel,time", channels="c")
    np.testing.assert_array_equal(recording["signal"].values.ravel(), VALUES[:, 2])


@pytest.mark.parametrize("version", [5, 7.3])
def test_matlab_cells_are_trials(version, tmp_path):
    trials, path = [VALUES.T, VALUES[:20].T], tmp_path / "a.mat"
    if version == 5:
        scipy.io.savemat(
            path, {"data": {"trial": make_cell_array(trials), "fsample": 10, "label": make_cell_array("abc")}}
        )
    else:
        write_matlab_v73(path, data={"trial": trials, "fsample": 10.0, "label": list("abc")})
    recording = wb.load(path)
    np.testing.assert_array_equal(recording["signal"][1, :20], VALUES[:20])
    assert (recording["length"].values.tolist(), recording["time"][1]) == ([30, 20], 0.1)


def test_fieldtrip_trials_keep_their_times(tmp_path):
    time, nothing = np.arange(30) / 10 - 0.5, np.empty((0, 0))
    data = {
        "trial": make_cell_array([VALUES.T, nothing]),
        "time": make_cell_array([time, nothing]),
        "fsample": 10,
    }
    scipy.io.savemat(path := tmp_path / "a.mat", {"data": data})
    recording = wb.load(path)
    np.testing.assert_array_equal(recording["time"], time)
    assert (recording["time"].attrs["units"], recording["length"].values.tolist()) == ("s", [30, 0])


def test_matlab_epochs_require_dims(tmp_path):
    epochs = np.stack([VALUES.T, -VALUES.T], axis=2)
    scipy.io.savemat(path := tmp_path / "a.mat", {"EEG": {"data": epochs, "times": np.arange(30)}})
    with pytest.raises(WorkbenchError, match="dims=channel,time,trial"):
        wb.load(path)
    np.testing.assert_array_equal(wb.load(path, dims="channel,time,trial")["signal"], [VALUES, -VALUES])


def test_2d_cell_array_of_spikes_requires_dims(tmp_path):
    grid = make_cell_array([np.full(count, 0.5) for count in range(1, 7)]).reshape(2, 3)
    scipy.io.savemat(path := tmp_path / "a.mat", {"spikes": grid})
    with pytest.raises(WorkbenchError, match="2 × 3 cells; choose dims=channel,trial"):
        wb.load(path, bin_width=1)
    counts = wb.load(path, bin_width=1, dims="channel,trial")["signal"]
    assert counts.values[:, 0].tolist() == [[1, 4], [2, 5], [3, 6]]


def test_spike_vectors_keep_their_units_and_trials(tmp_path):
    spikes = {"spike_times_ms": [50.5, 150.5, 60.5], "sender": [7, 9, 9], "trial": [1, 1, 2]}
    np.savez(path := tmp_path / "a.npz", **spikes)
    options = {"variable": "spike_times_ms", "bin_width": 0.1}
    with pytest.raises(WorkbenchError, match="channel_column=sender"):
        wb.load(path, **options)
    counts = wb.load(path, channel_column="sender", **options)["signal"]
    assert counts.values.tolist() == [[[1, 0], [0, 1]], [[0, 1], [0, 0]]]


def test_raster_is_not_spike_times(tmp_path):
    np.save(path := tmp_path / "a.npy", VALUES[:, 0] > 1)
    with pytest.raises(WorkbenchError, match="counts and not times"):
        wb.load(path, bin_width=0.01, rate=1000)


def test_each_dataset_has_its_own_rate(tmp_path):
    with h5py.File(path := write_hdf5(tmp_path / "a.h5", {"emg": VALUES, "lfp": VALUES}), "r+") as file:
        file["emg"].attrs["fs"], file["lfp"].attrs["fs"] = [2000.0], 500.0
    assert [wb.load(path, variable=name)["time"][1] for name in ("emg", "lfp")] == [1 / 2000, 1 / 500]


def test_step_labels_do_not_transpose_signal(tmp_path):
    np.savez(path := tmp_path / "a.npz", traces=VALUES, labels=np.arange(30) % 2)
    np.testing.assert_array_equal(wb.load(path)["signal"][0], VALUES)


def test_names_as_bytes_and_times_as_a_column(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=VALUES, channels=[b"a", b"a", b"c"], t=np.arange(30)[:, None] / 2)
    assert wb.load(path, channels="c")["signal"].sel(time=0.5).item() == VALUES[1, 2]
    with pytest.raises(WorkbenchError, match="name of 2 channels"):
        wb.load(path, channels="a")


def test_sparse_matlab_matrix(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"counts": scipy.sparse.csc_array(VALUES > 1, dtype=float)})
    np.testing.assert_array_equal(wb.load(path)["signal"][0], VALUES > 1)


def test_auxiliary_arrays_are_attached(tmp_path):
    signal = VALUES.reshape(2, 15, 3)
    np.savez(
        path := tmp_path / "a.npz",
        counts=signal,
        behavior=signal[..., :2],
        length=[15, 9],
        condition=["l", "r"],
    )
    recording = wb.load(path, time_range=(5, 12))
    np.testing.assert_array_equal(recording["behaviour"], signal[:, 5:12, :2])
    assert recording["length"].values.tolist() == [7, 4]
    assert recording["condition"].values.tolist() == ["l", "r"]


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("name", "write"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_nothing_is_unpickled(name, write, tmp_path):
    write(tmp_path / name, np.array([PicklePayload(tmp_path / "ran")]))
    with pytest.raises(WorkbenchError, match="pickled"):
        wb.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_vector_is_not_selected_instead_of_pickled_signal(tmp_path):
    np.savez(path := tmp_path / "a.npz", trials=make_cell_array([VALUES, VALUES[:9]]), reward=VALUES[:, 0])
    with pytest.raises(WorkbenchError, match="trials as pickled"):
        wb.load(path)


def write_npy_header(stream, rows):
    np.lib.format.write_array_header_1_0(
        stream, {"descr": "<f8", "fortran_order": False, "shape": (rows, 100)}
    )


@pytest.mark.parametrize("rows", [10**6, 10**12])
@pytest.mark.parametrize("suffix", [".npy", ".npz", ".h5", ".mat", ".nc"])
def test_small_file_that_declares_a_huge_array_is_refused(suffix, rows, tmp_path):
    path = tmp_path / f"a{suffix}"
    if suffix == ".npy":
        with path.open("wb") as stream:
            write_npy_header(stream, rows)
    elif suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive, archive.open("signal.npy", "w") as stream:
            write_npy_header(stream, rows)
    elif suffix == ".nc":
        import h5netcdf

        with h5netcdf.File(path, "w") as file:
            file.dimensions = {"time": rows, "channel": 100}
            file.create_variable("time", ("time",), float, chunks=(10,))
            file.create_variable("signal", ("time", "channel"), float, chunks=(10, 10))
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("signal", (rows, 100), float, chunks=(10, 10))
    with assert_peak_memory(), pytest.raises(WorkbenchError, match="limit"):
        wb.load(path)


def test_other_limits(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1000000"] = 1
    workbook.save(tmp_path / "a.xlsx")
    (tmp_path / "spikes.csv").write_text("unit,time\n1,0.5\n1,1e9\n")
    with (tmp_path / "long.csv").open("wb") as file:
        file.truncate(5 * 10**9)
    for name, options in {"a.xlsx": {}, "spikes.csv": {"bin_width": 0.001}, "long.csv": {}}.items():
        with assert_peak_memory(), pytest.raises(WorkbenchError, match="limit"):
            wb.load(tmp_path / name, **options)


def test_subset_of_oversized_file_is_read_lazily(tmp_path):
    full_recording = np.lib.format.open_memmap(
        path := tmp_path / "raw.npy", "w+", np.int16, (30_000 * 1000, 384)
    )
    full_recording[30_000 * 500, 7] = 9
    full_recording.flush()
    with assert_peak_memory(60):
        with pytest.raises(WorkbenchError, match=r"limit.*channels= or time_range="):
            wb.load(path)
        subset = wb.load(path, rate=30_000, channels="7,3", time_range=(500, 501))
        properties = build_preview(path, rate=30_000).properties
    assert (subset["signal"].shape, subset["signal"][0, 0, 0], subset["time"][0]) == ((1, 30_000, 2), 9, 500)
    assert properties["Shape"] == "1 trial × 30,000,000 steps × 384 channels"
    assert properties["Time"].startswith("0 to 999.99997 s")


@pytest.mark.parametrize("suffix", find_readers())
@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 4], ids=["empty", "noise"])
def test_corrupt_file_raises_workbench_error(suffix, content, tmp_path):
    (path := tmp_path / f"broken{suffix}").write_bytes(content)
    with pytest.raises(WorkbenchError, match="broken"):
        wb.load(path)


def test_saving_is_compact_and_lossless(tmp_path):
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.3, (4, 2000, 30)).astype(float)
    counts[0, 1500:] = np.nan
    recording = wb.load(counts).assign(
        noise=("sample", rng.normal(size=5000)), flag=("time", counts[1, :, 0] > 0)
    )
    path = wb.save(recording, tmp_path / "a.nc")
    assert path.stat().st_size < counts.nbytes / 5
    xr.testing.assert_equal(wb.load(path), recording)


def test_attribute_that_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(WorkbenchError, match="drug=None"):
        wb.save(wb.load(VALUES).assign_attrs(drug=None), tmp_path / "a.nc")


def test_saving_and_loading_import_no_other_reader_and_no_cluster(tmp_path):
    script = "import sys, workbench as wb; wb.load(wb.save(wb.load([1, 2]), 'a.nc')); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert not {"distributed", "bs4", "pynwb", "pooch", "scipy.io", "numba", "torch"} & set(modules)


def test_nothing_overwrites_its_input(tmp_path):
    path = wb.save(wb.load(VALUES), tmp_path / "a.nc")
    (link := tmp_path / "link.nc").symlink_to(path)
    with pytest.raises(WorkbenchError, match="is the input"):
        wb.save(wb.run("kalman", link, states=1, iterations=1, progress=False), path)


@pytest.mark.parametrize("metadata", [{"condition": [0, 1]}, {"inputs": np.ones((2, 30, 1))}])
def test_matlab_metadata_identifies_trial_axis(tmp_path, metadata):
    signal = np.stack([VALUES, -VALUES])
    scipy.io.savemat(path := tmp_path / "a.mat", {"signal": signal, **metadata})
    np.testing.assert_array_equal(wb.load(path)["signal"], signal)
    scipy.io.savemat(path, {"signal": signal.T, **metadata})
    with pytest.raises(WorkbenchError, match="dims=channel,time,trial"):
        wb.load(path)


def test_units_on_one_electrode_may_share_its_channel(tmp_path):
    np.savez(path := tmp_path / "a.npz", rates=VALUES.T, channel=[4, 4, 9])
    np.testing.assert_array_equal(wb.load(path)["signal"][0], VALUES)


@pytest.mark.parametrize(
    "name, scale", [("rat1_MS", 1), ("cell3_h", 1), ("rest_10_min", 1), ("cell3_ms", 1e3), ("TIMES_US", 1e6)]
)
def test_time_units_are_parsed_only_from_unambiguous_suffixes(tmp_path, name, scale):
    times = scale * np.array([0.05, 0.15, 0.17])
    np.save(array := tmp_path / f"{name}.npy", times)
    np.savetxt(table := tmp_path / "a.csv", times, header=name, comments="")
    for path in (array, table):
        assert wb.load(path, bin_width=0.1)["signal"].values.ravel().tolist() == [1, 2]
