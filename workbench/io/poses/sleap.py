"""SLEAP's predictions. The video that a file refers to is never opened: its path may be a URL."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.validation import validate_size
from workbench.io.arrays.containers import read_hdf5_dataset, validate_hdf5_datasets
from workbench.io.extras import import_extra
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.poses.likelihood import (
    describe_masked_points,
    find_unreliable_points,
    get_min_likelihood,
    validate_point_count,
)
from workbench.io.provenance import add_notes

_AXES = ("frame", "track", "node", "xy")


def _build_recording(
    points: np.ndarray,
    scores: np.ndarray,
    tracks: list[str],
    nodes: list[str],
    options: ReadOptions,
    source: str,
) -> xr.Dataset:
    """Return (frame, track, node, xy) `points` with a channel for each node of each track."""
    frame_count, track_count = points.shape[:2]
    tracks = tracks if len(tracks) == track_count else [f"track {index}" for index in range(track_count)]
    names = nodes if track_count == 1 else [f"{track} {node}" for track in tracks for node in nodes]
    points, scores, notes = points.reshape(frame_count, len(names), -1), scores.reshape(frame_count, -1), []
    if threshold := get_min_likelihood(options, "SLEAP"):
        points[is_unreliable := find_unreliable_points(scores, threshold)] = np.nan
        validate_point_count(masked_count := int(is_unreliable.sum()), scores.size, threshold, source)
        notes = describe_masked_points(masked_count, scores.size, threshold)
    variables = {
        "signal": (("trial", "time", "channel", "feature"), points[None], {"units": "px"}),
        "likelihood": (("trial", "time", "channel"), scores[None]),
    }
    return add_notes(
        xr.Dataset(variables, {"channel": names, "feature": list("xyz"[: points.shape[2]])}), *notes
    )


@contextmanager
def open_analysis(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    """Open an analysis file as the arrays that it holds; sleap-io would build an object for each frame."""
    with h5py.File(path, "r") as file:
        default_axes = (
            ("track", "xy", "node", "frame")
            if file.attrs.get("transpose", True)
            else ("frame", "node", "xy", "track")
        )
        axes = json.loads(file["tracks"].attrs["dims"]) if "dims" in file["tracks"].attrs else default_axes
        points = xr.Variable(axes, read_hdf5_dataset(file["tracks"], path)).transpose(*_AXES).values
        scores = np.full(points.shape[:3], np.nan)
        if "point_scores" in file:
            stored = xr.Variable(
                [axis for axis in axes if axis != "xy"], read_hdf5_dataset(file["point_scores"], path)
            )
            scores = stored.transpose(*_AXES[:3]).values
        tracks, nodes = (
            [name.decode() for name in read_hdf5_dataset(file[key], path)]
            for key in ("track_names", "node_names")
        )
    yield _build_recording(points, scores, tracks, nodes, options, path.name)


def _choose_video(names: list[str], options: ReadOptions, source: str) -> int:
    if options.variable is None and len(names) != 1:
        raise WorkbenchError(
            f"{source} holds the videos {format_name_list(names, 30)}; choose one with variable="
        )
    if options.variable and options.variable not in names:
        raise make_option_error("variable", options.variable, "video", names)
    return names.index(options.variable) if options.variable else 0


@contextmanager
def open_labels(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    sleap_io = import_extra("sleap_io", path.name)
    with h5py.File(path, "r") as file:
        validate_hdf5_datasets(file, path)
        frames = file["frames"][:]
    labels = sleap_io.load_slp(str(path), open_videos=False, lazy=True)
    names = [Path(np.ravel(video.filename)[0]).name for video in labels.videos]
    names = names if len(set(names)) == len(names) else list(map(str, range(len(names))))
    video_index = _choose_video(names, options, path.name)
    if not len(frame_indices := frames["frame_idx"][frames["video"] == video_index]):
        raise WorkbenchError(f"there are no data: {path.name} has no poses for {names[video_index]}")
    frame_count = max(int(frame_indices.max()) + 1, len(labels.videos[video_index]))
    nodes, tracks = labels.skeletons[-1].node_names, [track.name for track in labels.tracks]
    validate_size((frame_count, len(tracks) or 1, len(nodes), 3), f"the poses in {path.name}")
    poses = labels.numpy(video=video_index, return_confidence=True)
    if not poses.shape[1]:
        raise WorkbenchError(f"{path.name} has several animals in a frame and no tracks; run SLEAP's tracker")
    # sleap-io starts at the first frame with a pose.
    poses = np.pad(poses, [(frame_count - len(poses), 0), (0, 0), (0, 0), (0, 0)], constant_values=np.nan)
    yield _build_recording(poses[..., :2], poses[..., 2], tracks, nodes, options, path.name)
