"""Open NWB time series lazily, and resample them at the times of the signal."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pynwb import NWBFile, TimeSeries
from pynwb.behavior import CompassDirection, SpatialSeries
from pynwb.ecephys import SpikeEventSeries
from pynwb.image import ImageSeries
from pynwb.misc import IntervalSeries

from workbench.core.errors import WorkbenchError
from workbench.core.time_grid import compute_grid_indices, interpolate_grid_times
from workbench.core.validation import AXES, validate_size
from workbench.io.alignment.interpolation import interpolate_values
from workbench.io.binning import find_overlaps
from workbench.io.nwb.poses import find_unreliable_rows
from workbench.io.nwb.session import index_by_name, read_invalid_times
from workbench.io.options import ReadOptions
from workbench.io.provenance import add_notes
from workbench.io.selection import (
    convert_steps_to_seconds,
    make_lazy_array,
    make_time_coordinate,
    validate_declared_size,
)
from workbench.io.suite2p import count_recorded_frames

_TIME_TOLERANCE = 1e-9  # seconds
_ACCEPTED_ROI_COLUMNS = ("iscell", "is_cell", "accepted", "valid_roi")


def _get_region(series: TimeSeries) -> Any:
    return getattr(series, "electrodes", None) or getattr(series, "rois", None)


def _is_transposed(series: TimeSeries) -> bool:
    """Return whether the timestamps, the region or the type show that the data are (channel, time)."""
    if len(shape := series.data.shape) != 2 or shape[0] == shape[1]:
        return False
    if series.timestamps is not None:
        return len(series.timestamps) == shape[1]
    if (region := _get_region(series)) is not None:
        return len(region.data) == shape[0]
    return isinstance(series, SpatialSeries) and shape[0] <= 3 < shape[1]


def _get_shape(series: TimeSeries) -> tuple[int, ...]:
    return series.data.shape[::-1] if _is_transposed(series) else series.data.shape


def find_time_series(session: NWBFile) -> dict[str, TimeSeries]:
    """Return the sampled numeric series by name."""
    return index_by_name(
        [
            item
            for item in session.objects.values()
            if isinstance(item, TimeSeries)
            and not isinstance(item, ImageSeries | SpikeEventSeries | IntervalSeries)
            and item.data.dtype.kind in "biuf"
            and 1 <= len(item.data.shape) <= 3
            and _get_shape(item)[0] > 1
        ]
    )


def _get_channel_names(series: TimeSeries) -> list[str] | None:
    region, channel_count = _get_region(series), (*_get_shape(series), 1)[1]
    if region is not None and len(region.data) == channel_count:
        return [str(name) for name in region.table.id[:][region.data[:]]]
    return list("xyz"[:channel_count]) if isinstance(series, SpatialSeries) and channel_count <= 3 else None


def _is_suite2p_fluorescence(series: TimeSeries) -> bool:
    name = series.parent.name if re.fullmatch(r"plane\d+", series.name) else series.name
    is_suite2p = hasattr(series, "rois") and "iscell" in series.rois.table.colnames
    return is_suite2p and name in ("Fluorescence", "Neuropil") and series.data.ndim == 2


def sort_timestamps(series: TimeSeries, path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the timestamps in increasing order, and the row of each (None if they are already sorted)."""
    time, row_count = series.timestamps[:], _get_shape(series)[0]
    if len(time) != row_count:
        raise WorkbenchError(f"{series.name} in {path.name} has {row_count} rows but {len(time)} timestamps")
    if not len(decreases := np.flatnonzero(time[1:] < time[:-1])):
        return time, None
    rows = np.argsort(time, kind="stable")
    if np.count_nonzero(np.diff(rows) != 1) > 10 * len(decreases):  # sorting would interleave two blocks
        raise WorkbenchError(
            f"the timestamps of {series.name} in {path.name} are out of order and overlap: the clock "
            f"restarts at row {decreases[0] + 1}; store each block as a series of its own"
        )
    return time[rows], rows


def _open_series(
    series: TimeSeries, options: ReadOptions, path: Path, invalid_times: np.ndarray, hold_steps: bool = False
) -> xr.Dataset:
    """Return `series` as a lazy recording in physical units, in time order, with NaN at `invalid_times`.

    With `hold_steps`, each value is repeated at the grid steps before the next timestamp.
    """
    data, shape, is_transposed = series.data, _get_shape(series), _is_transposed(series)
    validate_declared_size(shape, data.dtype.itemsize, series.name, path)

    def read_stored_values(index: tuple) -> np.ndarray:
        return data[index[::-1]].T if is_transposed else data[index]

    gain = getattr(series, "channel_conversion", None)
    gain = None if gain is None or data.ndim == 1 else np.reshape(gain[:], (-1, *[1] * (data.ndim - 2)))
    is_scaled = series.conversion != 1 or series.offset != 0 or gain is not None
    invalid_times, frame_counts = invalid_times - _TIME_TOLERANCE, None
    if _is_suite2p_fluorescence(series):
        stored = xr.Variable(AXES[1:3], make_lazy_array(shape, data.dtype, read_stored_values))
        frame_counts = count_recorded_frames(stored, "time")
    coords: dict[str, Any] = {}
    if series.timestamps is None:
        coords["time"], row_order = (
            make_time_coordinate(shape[0], series.rate, series.starting_time or 0.0),
            None,
        )
        invalid_ranges = np.ceil((invalid_times - (series.starting_time or 0.0)) * series.rate)
    else:
        time, row_order = sort_timestamps(series, path)
        if hold_steps:
            grid_indices = compute_grid_indices(time)
            validate_size((grid_indices[-1] + 1,), series.name)
            time = interpolate_grid_times(time, grid_indices)
            rows = np.arange(shape[0]) if row_order is None else row_order
            row_order = np.repeat(rows, np.diff(grid_indices, append=len(time)))
        coords["time"], invalid_ranges = ("time", time, {"units": "s"}), np.searchsorted(time, invalid_times)
    step_count = len(coords["time"][1])
    has_padding = frame_counts is not None and frame_counts.min() < shape[0]
    is_unreliable = find_unreliable_rows(series, options)
    is_masked = has_padding or len(invalid_ranges) > 0 or is_unreliable is not None
    dtype = float if is_scaled else np.result_type(np.float32, data.dtype) if is_masked else data.dtype

    def read_values(index: tuple) -> np.ndarray:
        if row_order is None:
            values = read_stored_values(index)
        else:
            first, last = (
                np.min(row_order[index[0]], initial=shape[0]),
                np.max(row_order[index[0]], initial=0),
            )
            values = read_stored_values((slice(first, last + 1), *index[1:]))[row_order[index[0]] - first]
        values = np.asarray(values, dtype)
        if is_scaled:
            scale = series.conversion * (1.0 if gain is None else gain[index[1]].astype(float))
            values = np.asarray(values * scale + series.offset)
        if is_masked:
            steps = np.arange(*index[0].indices(step_count)) if isinstance(index[0], slice) else index[0]
            values[find_overlaps(invalid_ranges, steps, steps)] = np.nan
            rows = steps if row_order is None else row_order[steps]
            if is_unreliable is not None:
                values[is_unreliable[rows]] = np.nan
            if frame_counts is not None:
                values[np.greater_equal.outer(rows, frame_counts[index[1]])] = np.nan
        return values

    if data.ndim > 1 and (names := _get_channel_names(series)):
        coords["channel"] = names
    values = make_lazy_array((step_count, *shape[1:]), dtype, read_values)
    return xr.Dataset({"signal": (AXES[1 : 1 + data.ndim], values, {"units": series.unit})}, coords)


def _drop_rejected_rois(recording: xr.Dataset, series: TimeSeries) -> xr.Dataset:
    table = series.rois.table
    column = next((name for name in table.colnames if name.lower() in _ACCEPTED_ROI_COLUMNS), None)
    if (
        column is None
        or (is_cell := np.reshape(table[column][:], (len(table), -1))[series.rois.data[:], 0] > 0).all()
    ):
        return recording
    if not is_cell.any():
        raise WorkbenchError(f"{column} rejects every ROI of {series.name}; select ROIs with channels=")
    note = (
        f"Read the {is_cell.sum():,} of {len(is_cell):,} ROIs that {column} accepts; channels= selects any."
    )
    return add_notes(recording.isel(channel=np.flatnonzero(is_cell)), note)


def open_signal(series: TimeSeries, options: ReadOptions, path: Path) -> xr.Dataset:
    """Return `series` as a lazy recording, without rejected ROIs unless `options.channels` names them."""
    recording = _open_series(
        series, options, path, read_invalid_times(series), hold_steps=series.continuity == "step"
    )
    if _is_transposed(series):
        recording = add_notes(recording, f"{series.name} is stored as channels by time, and is transposed.")
    if hasattr(series, "rois") and "channel" in recording.coords and not options.channels:
        return _drop_rejected_rois(recording, series)
    return recording


def _get_angular_period(series: TimeSeries, values: np.ndarray) -> float | None:
    """Return the period of an angle, or None if `series` is not an angle."""
    unit = series.unit.lower().removesuffix("s")
    if unit in ("rad", "radian", "deg", "degree"):
        return 2 * np.pi if unit.startswith("rad") else 360.0
    if isinstance(series.parent, CompassDirection):
        return 360.0 if (np.abs(values) > 6.3).any() else 2 * np.pi
    return None


def _sum_events(time: np.ndarray, values: np.ndarray, step_starts: np.ndarray, width: float) -> np.ndarray:
    """Return the sum of `values` in each step; NaN if one of them is NaN."""
    edges = np.searchsorted(time, np.stack([step_starts, step_starts + width], axis=-1) - _TIME_TOLERANCE)
    sums = np.add.reduceat(np.pad(values, ((0, 1), (0, 0))), edges.ravel())[::2]
    return np.where(np.diff(edges) > 0, sums.reshape(*step_starts.shape, -1), 0)


def resample_series(
    series: TimeSeries,
    step_starts: np.ndarray,
    width: float,
    is_binned: bool,
    options: ReadOptions,
    path: Path,
) -> tuple[np.ndarray, list[str]]:
    """Return `series` at each step (its centre if `is_binned`) by its `continuity`, and its column names."""
    invalid_times = read_invalid_times(series)
    # A step that is set during an invalid interval still holds after it.
    invalid_samples = np.empty((0, 2)) if series.continuity == "step" else invalid_times
    recording = convert_steps_to_seconds(_open_series(series, options, path, invalid_samples))
    time, query_times = recording["time"].values, step_starts + is_binned * width / 2
    begin, end = np.searchsorted(time, [step_starts.min(), step_starts.max() + width])
    subset = recording.isel(time=slice(max(min(begin, len(time) - 1) - 1, 0), max(end + 1, 2)))
    validate_size(subset["signal"].shape, series.name)
    validate_size((*step_starts.shape, subset["signal"].size // subset.sizes["time"]), series.name)
    time = subset["time"].values
    values = subset["signal"].values.reshape(len(time), -1).astype(float)
    if series.continuity == "step":
        rows = np.searchsorted(time, query_times + _TIME_TOLERANCE) - 1
        resampled = np.where(rows[..., None] >= 0, values[rows], np.nan)
    elif series.continuity == "instantaneous":
        resampled = _sum_events(time, values, step_starts, width)
    else:
        resampled = interpolate_values(time, values, query_times, _get_angular_period(series, values))
    resampled[find_overlaps(invalid_times - _TIME_TOLERANCE, query_times, query_times)] = np.nan
    if values.shape[1] == 1:
        return resampled, [series.name]
    return resampled, [
        f"{series.name} {name}" for name in _get_channel_names(series) or range(values.shape[1])
    ]
