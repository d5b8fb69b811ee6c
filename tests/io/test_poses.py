"""DeepLabCut's HDF5 files, SLEAP and ndx-pose."""

import os
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import sleap_io
from ndx_pose import PoseEstimation, PoseEstimationSeries

import workbench as wb
from tests.io.writers import make_nwb_session, write_nwb
from workbench.core.errors import WorkbenchError

POSES = np.random.default_rng(0).uniform(0.3, 1, (40, 2, 2, 3))  # frame, animal, body part, (x, y, score)
PARTS, CHANNELS = ["nose", "tail"], ["a nose", "a tail", "b nose", "b tail"]


def mask_poses(threshold):
    return np.where(POSES[..., 2:] < threshold, np.nan, POSES[..., :2]).reshape(40, 4, 2)


def write_deeplabcut(path, **options):
    levels = {
        "scorer": ["net"],
        "individuals": ["a", "b"],
        "bodyparts": PARTS,
        "coords": ["x", "y", "likelihood"],
    }
    columns = pd.MultiIndex.from_product(levels.values(), names=levels)
    table = pd.DataFrame(POSES.reshape(40, -1), columns=columns)
    table.to_csv(path) if path.suffix == ".csv" else table.to_hdf(path, key="df_with_missing", **options)
    return path


@pytest.mark.parametrize("layout", ["table", "fixed"])
def test_deeplabcut_hdf5_is_masked_like_its_csv(tmp_path, layout):
    recording = wb.load(write_deeplabcut(tmp_path / "a.h5", format=layout), rate=30)
    np.testing.assert_array_equal(recording["signal"][0], mask_poses(0.6))
    assert (recording["channel"].values.tolist(), recording["time"].values[30]) == (CHANNELS, 1)


def test_pickled_attribute_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with h5py.File(path := write_deeplabcut(tmp_path / "a.h5", format="table"), "a") as file:
        file["df_with_missing/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(Payload(), 0))
    with pytest.raises(WorkbenchError, match="could run code"):
        wb.load(path)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("name", ["a.slp", "matlab.h5", "standard.h5"])
def test_sleap_keeps_frame_numbers_and_opens_no_video(tmp_path, monkeypatch, name):
    video, skeleton = sleap_io.Video("mouse.mp4", open_backend=False), sleap_io.Skeleton(list(PARTS))
    tracks = [sleap_io.Track(track) for track in "ab"]
    frames = [
        sleap_io.LabeledFrame(
            video,
            index,
            [
                sleap_io.PredictedInstance.from_numpy(pose[:, :2], skeleton, pose[:, 2], track=track)
                for pose, track in zip(POSES[index], tracks, strict=True)
            ],
        )
        for index in range(3, 40)
    ]
    labels, path = sleap_io.Labels(frames), tmp_path / name
    labels.save(str(path)) if name == "a.slp" else sleap_io.save_analysis_h5(
        labels, str(path), preset=path.stem
    )
    for method in ("exists", "open"):
        monkeypatch.setattr(sleap_io.Video, method, lambda *_, **__: pytest.fail("the video was accessed"))
    for threshold in (None, 0.5):
        (expected := mask_poses(threshold or 0))[:3] = np.nan
        recording = wb.load(path, min_likelihood=threshold)
        np.testing.assert_allclose(recording["signal"][0], expected, rtol=1e-6)
    assert recording["channel"].values.tolist() == CHANNELS


@pytest.mark.parametrize(("software", "threshold"), [("DeepLabCut", 0.6), ("SLEAP", 0)])
def test_ndx_pose_confidence_masks_signal_and_behaviour(tmp_path, software, threshold):
    session = make_nwb_session()
    session.add_unit(spike_times=np.arange(40) / 10 + 0.01)
    series = [
        PoseEstimationSeries(
            name=name,
            data=POSES[:, 0, index, :2],
            confidence=POSES[:, 0, index, 2],
            reference_frame="corner",
            timestamps=np.arange(40) / 10 + 0.05,
        )
        for index, name in enumerate(PARTS)
    ]
    pose = PoseEstimation(name="mouse", pose_estimation_series=series, source_software=software)
    session.create_processing_module("behavior", "").add(pose)
    path, expected = write_nwb(tmp_path / "a.nwb", session), mask_poses(threshold)[:, :2]
    np.testing.assert_array_equal(wb.load(path, variable="tail")["signal"][0], expected[:, 1])
    np.testing.assert_array_equal(wb.load(path, variable="mouse")["signal"][0], expected)
    recording = wb.load(path, bin_width=0.1)
    np.testing.assert_allclose(recording["behaviour"][0], expected.reshape(40, 4))
    assert ("min_likelihood=0.6" in recording.attrs.get("notes", "")) == bool(threshold)


def test_real_pose_files(recordings):
    path = recordings / "files" / "deeplabcut-single.h5"
    expected = pd.read_hdf(path).to_numpy().reshape(2330, 4, 3)[..., :2]
    np.testing.assert_array_equal(wb.load(path, min_likelihood=0)["signal"][0], expected)
    path = recordings / "files" / "sleap.analysis.h5"
    expected = sleap_io.load_analysis_h5(str(path), video=sleap_io.Video("", open_backend=False)).numpy()
    np.testing.assert_allclose(wb.load(path)["signal"][0], expected[:, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("suffix", "message"), [(".csv", "DeepLabCut files"), (".h5", "separate recordings")]
)
def test_directory_of_videos_names_the_sweep(tmp_path, suffix, message):
    for name in ("first", "second"):
        write_deeplabcut(tmp_path / f"{name}{suffix}")
    with pytest.raises(WorkbenchError, match=f"{message}.*--grid 'data="):
        wb.load(tmp_path)
