"""Values that a file marks as invalid, and files that are incomplete."""

import re
import warnings
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import workbench as wb
from tests.io.writers import pack_matlab_object, write_matlab_v73, write_phy, write_suite2p, write_workbook
from workbench.core.errors import WorkbenchError

nan = np.nan
POINTS = np.array([[5, 6, 0.99], [0, 0, 0], [-1, -1, -1], [90, 2, 0.3], [7, 8, 0.6]])
POSE_COLUMNS = {
    "DeepLabCut": pd.MultiIndex.from_product(
        [["net"], ["nose"], ["x", "y", "likelihood"]], names=["scorer", "bodyparts", "coords"]
    ),
    "flat": ["nose_x", "nose_y", "nose_likelihood"],
    "long": ["x", "y", "likelihood"],
}


@pytest.mark.parametrize("layout", POSE_COLUMNS)
def test_unreliable_pose_points_are_missing(layout, tmp_path):
    frame = pd.DataFrame(POINTS, columns=POSE_COLUMNS[layout])
    frame = frame.assign(frame=range(5), bodypart="nose") if layout == "long" else frame
    frame.to_csv(path := tmp_path / "poses.csv")
    for data in (path, frame):
        recording = wb.load(data)
        np.testing.assert_array_equal(recording["signal"].squeeze(), [[5, 6], *[[nan, nan]] * 3, [7, 8]])
        assert "3 of 5 points" in recording.attrs["notes"]
        detected = wb.load(data, min_likelihood=0)["signal"].squeeze()
        np.testing.assert_array_equal(detected[:, 0], [5, nan, nan, 90, 7])
    with pytest.raises(WorkbenchError, match="min_likelihood=1"):
        wb.load(path, min_likelihood=1)


def test_real_undetected_pose_points(recordings):
    signal = wb.load(recordings / "files" / "deeplabcut-multi.csv", min_likelihood=0)["signal"]
    assert signal.isnull().all("feature").sum() == 679


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("removed_count", [1, 4, 6, 9])
def test_truncated_last_row_is_refused(encoding, removed_count, tmp_path):
    text = "time,a,b\n" + "\n".join(f"{step},{step % 7 / 3:.3f},{step % 5 / 4:.3f}" for step in range(300))
    (path := tmp_path / "a.csv").write_text(text, encoding)
    assert wb.load(path).sizes["time"] == 300
    path.write_text(text[:-removed_count], encoding)
    with pytest.raises(WorkbenchError, match=r"line 301 .* truncated"):
        wb.load(path)
    path.write_text(text[:-removed_count] + "\n", encoding)
    assert wb.load(path).sizes["time"] == 300


def store_formula_values(path, value):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%d</v>" % value, content))


@pytest.mark.parametrize("stored_value", [None, 0, 3])
def test_only_computed_formulas_are_read(stored_value, tmp_path):
    rows = [["time", "F", "dF"], [0, 103, "=B2-100"], [1, 103, "=B3-100"]]
    path = write_workbook(tmp_path / "a.xlsx", derived=rows, raw=[row[:2] for row in rows])
    if stored_value is not None:
        store_formula_values(path, stored_value)
    assert wb.load(path, sheet="raw")["signal"].values.ravel().tolist() == [103, 103]
    if stored_value:
        assert wb.load(path, sheet="derived")["signal"].values.tolist() == [[[103, 3]] * 2]
    else:
        with pytest.raises(WorkbenchError, match="formula in cell C2"):
            wb.load(path, sheet="derived")


@pytest.mark.parametrize(
    ("name", "members"),
    [("a.zip", ["x.csv", "x.csv"]), ("a.zip", ["x.csv", "./x.csv"]), ("a.npz", ["x.npy", "x.npy"])],
)
def test_repeated_archive_member_is_refused(name, members, tmp_path):
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(tmp_path / name, "w") as archive:
        for index, member in enumerate(members):
            archive.writestr(member, f"a\n{index}\n5\n")
    with pytest.raises(WorkbenchError, match="more than one file called x"):
        wb.load(tmp_path / name)


SPIKES = {"spike_times": [0.05, 0.15, 0.25, 0.35], "spike_clusters": [3, 5, 8, 5]}
LABELS = ["good", "noise", "mua", "noise"]


@pytest.mark.parametrize("container", ["table", "labels of spikes", "labels of units"])
def test_noise_units_are_left_out(container, tmp_path):
    data = pd.DataFrame(SPIKES | {"KSLabel": LABELS})
    if container != "table":
        quality = LABELS if container == "labels of spikes" else LABELS[:3]
        np.savez(data := tmp_path / "a.npz", **SPIKES, quality=quality)
    assert wb.load(data, bin_width=0.1)["channel"].values.tolist() == ["3", "8"]
    assert wb.load(data, bin_width=0.1, channels="5")["signal"].sum() == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cluster_info.tsv", "cluster_id\tAmplitude\tKSLabel\tgroup\n3\t9.5\tgood\t\n5\t1.5\tgood\tnoise\n"),
        ("cluster_groups.csv", "cluster_id,group\n3,good\n5,noise\n"),
    ],
)
def test_phy_label_files_apply_to_directory_and_file(name, text, tmp_path):
    directory = write_phy(tmp_path / "phy", [0, 3000, 6000], [3, 5, 8])
    (directory / name).write_text(text)
    for path in (directory, directory / "spike_times.npy"):
        assert wb.load(path, bin_width=0.1)["group"].to_series().to_dict() == {"3": "good", "8": "unsorted"}
    (directory / "spike_times.npy").unlink()
    with pytest.raises(WorkbenchError, match=r"no spike_times\.npy"):
        wb.load(directory, bin_width=0.1)


def test_suite2p_padding_empty_regions_and_rejected_cells(tmp_path):
    traces, is_cell = np.random.default_rng(0).normal(500, 9, (4, 20)), np.array([1, 0, 1, 1])
    traces[0, 5] = traces[2] = traces[3, -1] = 0
    expected = traces[[0, 2, 3]].T
    expected[:, 1] = expected[-1, 2] = nan
    directory = write_suite2p(tmp_path / "combined", traces, is_cell)
    arrays = {"F": traces, "Fneu": np.ones_like(traces), "iscell": np.column_stack([is_cell, is_cell])}
    scipy.io.savemat(export := tmp_path / "Fall.mat", arrays | {"ops": {"fs": 10.0}})
    for path in (tmp_path, directory / "F.npy", export):
        np.testing.assert_array_equal(wb.load(path)["signal"][0], expected)
        np.testing.assert_allclose(wb.load(path, variable="corrected")["signal"][0], expected - 0.7)
    assert wb.load(export)["time"][1] == 0.1


def test_suite2p_second_channel_uses_the_cells_of_combined(tmp_path):
    traces = np.random.default_rng(0).normal(500, 9, (4, 20))
    for index, rows in enumerate(np.split(traces, 2)):
        np.save(write_suite2p(tmp_path / f"plane{index}", rows) / "F_chan2.npy", 2 * rows)
    write_suite2p(tmp_path / "combined", traces, [1, 0, 0, 1])
    signal = wb.load(tmp_path, variable="F_chan2")["signal"]
    np.testing.assert_array_equal(signal[0], 2 * traces[[0, 3]].T)
    assert signal["channel"].values.tolist() == ["0", "3"]


def test_matlab_object_handle_is_not_a_signal(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"traces": POINTS})
    path.write_bytes(path.read_bytes() + pack_matlab_object(b"animal", b"string"))
    recording = wb.load(path)
    np.testing.assert_array_equal(recording["signal"][0], POINTS)
    assert "MATLAB objects, not opened" in recording.attrs["notes"]


def test_matlab_v73_sparse_matrix_is_a_candidate(tmp_path):
    matrix = scipy.sparse.csc_array(POINTS)
    with h5py.File(path := write_matlab_v73(tmp_path / "a.mat", speed=POINTS[:, 0]), "a") as file:
        group = file.create_group("spikes")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(len(POINTS)))
        group.update(data=matrix.data, ir=matrix.indices.astype("u8"), jc=matrix.indptr.astype("u8"))
    with pytest.raises(WorkbenchError, match=r"spikes \(5, 3\).*variable="):
        wb.load(path)
    np.testing.assert_array_equal(wb.load(path, variable="spikes")["signal"][0], POINTS)
