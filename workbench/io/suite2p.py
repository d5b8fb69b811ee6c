"""Calcium traces extracted by Suite2p. Its .npy settings are pickled, so `rate=` gives the frame rate."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.io.arrays.containers import Contents, open_npy_array
from workbench.io.directories import find_first_file
from workbench.io.names import make_natural_sort_key
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.provenance import add_manifest, add_notes
from workbench.io.selection import make_lazy_array, make_time_coordinate

# Each trace as a weighted sum of files. 0.7 is Suite2p's default share of neuropil.
_TRACE_WEIGHTS = {
    "F": {"F": 1.0},
    "corrected": {"F": 1.0, "Fneu": -0.7},
    "spks": {"spks": 1.0},
    "Fneu": {"Fneu": 1.0},
    "F_chan2": {"F_chan2": 1.0},
}


class _Plane(NamedTuple):
    arrays: list[xr.Variable]  # the (region, frame) terms of the trace
    is_cell: np.ndarray
    frame_counts: np.ndarray  # of each region, excluding padding


def count_recorded_frames(fluorescence: xr.Variable, time_axis: str) -> np.ndarray:
    """Return each region's frame count before its trailing zeros.

    Suite2p pads a short plane with zeros when it combines planes, and a region without pixels is all zeros.
    """
    frame_count = fluorescence.sizes[time_axis]
    (region_axis,) = set(fluorescence.dims) - {time_axis}
    frame_counts = np.zeros(fluorescence.sizes[region_axis], int)
    regions, stop, block_size = np.arange(len(frame_counts)), frame_count, 8
    while len(regions) and stop > 0:
        block = fluorescence.isel({time_axis: slice(max(stop - block_size, 0), stop), region_axis: regions})
        is_nonzero = block.load().transpose(region_axis, time_axis).values[:, ::-1] != 0
        is_present = is_nonzero.any(axis=1)
        frame_counts[regions[is_present]] = stop - is_nonzero[is_present].argmax(axis=1)
        regions, stop, block_size = regions[~is_present], stop - block_size, 8192
    return frame_counts


def _choose_trace(options: ReadOptions) -> str:
    if (trace := options.variable or "F") not in _TRACE_WEIGHTS:
        raise make_option_error("variable", trace, "trace", _TRACE_WEIGHTS)
    return trace


def _find_planes(directory: Path) -> list[Path]:
    planes = (path.parent for path in directory.glob("plane*/F.npy"))
    return sorted(planes, key=lambda path: make_natural_sort_key(path.name))


def _open_plane_arrays(plane: Path, trace: str, files: list[Path]) -> dict[str, xr.Variable]:
    """Return those of the arrays for `trace` that exist, by name. Append their paths to `files`."""
    arrays = {}
    for name in dict.fromkeys(["F", "iscell", *_TRACE_WEIGHTS[trace]]):
        if path := find_first_file(plane, f"{name}.npy"):
            files.append(path)
            arrays[name] = open_npy_array(path)
    return arrays


def _build_plane(arrays: dict[str, xr.Variable], trace: str, source: str) -> _Plane:
    for name in _TRACE_WEIGHTS[trace].keys() - arrays.keys():
        raise WorkbenchError(f"variable={trace!r} needs {name}.npy, which {source} lacks")
    fluorescence, terms = arrays["F"], [arrays[name] for name in _TRACE_WEIGHTS[trace]]
    labels = arrays["iscell"].values if "iscell" in arrays else np.ones(fluorescence.shape[:1])
    is_cell = labels.reshape(len(labels), -1)[:, 0] > 0
    if any(array.shape != (len(is_cell), fluorescence.shape[-1]) for array in (fluorescence, *terms)):
        raise WorkbenchError(f"the traces and iscell in {source} are not all regions by frames of one size")
    return _Plane(terms, is_cell, count_recorded_frames(fluorescence, "dim_1"))


def _open_planes(directory: Path, trace: str, files: list[Path]) -> tuple[dict[str, _Plane], bool]:
    """Return the planes by name, and whether their regions are numbered consecutively, as in `combined`."""

    def open_planes(paths: list[Path]) -> dict[str, _Plane]:
        return {
            path.name: _build_plane(_open_plane_arrays(path, trace, files), trace, path.name)
            for path in paths
        }

    if find_first_file(directory, "F.npy"):
        return open_planes([directory]), True
    plane_paths, combined = _find_planes(directory), directory / "combined"
    if not find_first_file(combined, "F.npy"):
        return open_planes(plane_paths), len(plane_paths) == 1
    if not plane_paths or all(find_first_file(combined, f"{name}.npy") for name in _TRACE_WEIGHTS[trace]):
        return open_planes([combined]), True
    # Only the planes have the second channel, but cells may have been curated in `combined`.
    planes, is_cell = (
        open_planes(plane_paths),
        _build_plane(_open_plane_arrays(combined, "F", files), "F", "combined").is_cell,
    )
    boundaries = np.cumsum([len(plane.is_cell) for plane in planes.values()])
    if boundaries[-1] != len(is_cell):
        raise WorkbenchError(
            f"combined has {len(is_cell)} regions but the planes have {boundaries[-1]}; open one plane"
        )
    masks = np.split(is_cell, boundaries[:-1])
    return {
        name: plane._replace(is_cell=mask) for (name, plane), mask in zip(planes.items(), masks, strict=True)
    }, True


def _build_recording(planes: dict[str, _Plane], trace: str, has_consecutive_names: bool) -> xr.Dataset:
    cells = [(name, row) for name, plane in planes.items() for row in np.flatnonzero(plane.is_cell)]
    frame_count = max(plane.arrays[0].shape[1] for plane in planes.values())
    dtype = np.result_type(np.float32, *(plane.arrays[0].dtype for plane in planes.values()))

    def read_traces(index: tuple) -> np.ndarray:
        steps, cell_indices = np.arange(frame_count)[index[0]], np.arange(len(cells))[index[1]]
        span = slice(np.min(steps, initial=frame_count), np.max(steps, initial=0) + 1)
        values = np.full((np.size(cell_indices), max(span.stop - span.start, 0)), np.nan, dtype)
        for name, (arrays, _, frame_counts) in planes.items():  # the last planes may be a frame short
            output_rows = [row for row, cell in enumerate(np.ravel(cell_indices)) if cells[cell][0] == name]
            rows = np.array([cells[np.ravel(cell_indices)[row]][1] for row in output_rows], np.intp)
            weights = _TRACE_WEIGHTS[trace].values()
            weighted_sum = np.sum(
                [weight * array[rows, span].values for weight, array in zip(weights, arrays, strict=True)], 0
            )
            is_recorded = span.start + np.arange(weighted_sum.shape[1]) < frame_counts[rows, None]
            values[output_rows, : weighted_sum.shape[1]] = np.where(is_recorded, weighted_sum, np.nan)
        return values.T[np.ravel(steps) - span.start].reshape(np.shape(steps) + np.shape(cell_indices))

    is_cell = np.concatenate([plane.is_cell for plane in planes.values()])
    names = (
        list(map(str, np.flatnonzero(is_cell)))
        if has_consecutive_names
        else [f"{name} {row}" for name, row in cells]
    )
    values = make_lazy_array((frame_count, len(cells)), dtype, read_traces)
    return add_notes(
        xr.Dataset({"signal": (("time", "channel"), values, {"units": "a.u."})}, {"channel": names}),
        f"Read {trace} of the {len(cells):,} cells among {len(is_cell):,} regions; "
        f"variable= takes {', '.join(_TRACE_WEIGHTS)}.",
    )


def is_suite2p_export(contents: Contents, options: ReadOptions) -> bool:
    """Return whether `contents` are those of Fall.mat, and `options` select one of its traces."""
    has_arrays = all(getattr(contents.get(name), "ndim", 0) == 2 for name in ("F", "iscell"))
    return has_arrays and (options.variable or "F") in _TRACE_WEIGHTS


def convert_suite2p_export(contents: Contents, options: ReadOptions, source: str) -> xr.Dataset:
    trace = _choose_trace(options)
    arrays = {name: array for name, array in contents.items() if isinstance(array, xr.Variable)}
    recording = _build_recording({source: _build_plane(arrays, trace, source)}, trace, True)
    rate = float(arrays["ops/fs"].values.item()) if "ops/fs" in arrays else None
    return recording.assign_coords(time=make_time_coordinate(recording.sizes["time"], rate))


@contextmanager
def open_suite2p(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    """Open an output directory, or one trace's file in a plane's directory."""
    if path.is_file():
        path, options = path.parent, options.replace(variable=options.variable or path.stem)
    trace = _choose_trace(options)
    files: list[Path] = []
    planes, has_consecutive_names = _open_planes(path, trace, files)
    recording = _build_recording(planes, trace, has_consecutive_names)
    if not options.rate:
        recording = add_notes(
            recording, "Suite2p keeps the frame rate in a pickle, which is not opened; give rate=."
        )
    yield add_manifest(recording, files)
