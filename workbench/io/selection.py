"""Lazy arrays, and the selection of channels and times before any values are read."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from workbench.core.errors import WorkbenchError
from workbench.core.recording import SECONDS_PER_UNIT, assign_axis_names, get_sampling_interval
from workbench.core.time_grid import estimate_sampling_interval
from workbench.core.validation import validate_size
from workbench.io.options import ReadOptions, make_option_error

MAX_COMPRESSION_RATIO = 2000  # deflate cannot shrink anything by more than 1,032 times

_EDGE_TOLERANCE = 1e-6  # in sampling intervals; a time this close to a range's edge is on it


class _FileBackedArray(BackendArray):
    def __init__(self, shape: Sequence[int], dtype: Any, read_values: Callable[[tuple], np.ndarray]) -> None:
        self.shape, self.dtype, self._read = tuple(shape), np.dtype(dtype), read_values

    def __getitem__(self, key: Any) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)


def make_lazy_array(shape: Sequence[int], dtype: Any, read_values: Callable[[tuple], np.ndarray]) -> Any:
    """Return data for an xarray variable that calls `read_values(index)` for the indexed part only."""
    return indexing.LazilyIndexedArray(_FileBackedArray(shape, dtype, read_values))


def make_time_coordinate(
    step_count: int, rate: float | None, origin: float = 0.0
) -> tuple[str, pd.Index, dict[str, Any]]:
    """Return a range coordinate of step indices. `convert_steps_to_seconds` applies `rate` and `origin`."""
    if rate is not None and not 0 < rate < math.inf:
        raise WorkbenchError(f"the file gives a rate of {rate}; give the true one with rate=")
    attrs = {"units": "steps"} | ({"rate": float(rate), "origin": float(origin)} if rate else {})
    return "time", pd.RangeIndex(step_count), attrs


def convert_steps_to_seconds(recording: xr.Dataset) -> xr.Dataset:
    """Return `recording` with times in seconds, if its time coordinate has a pending sampling rate."""
    attrs = recording["time"].attrs
    if "rate" not in attrs or attrs.get("units") != "steps":
        return recording
    time = attrs.get("origin", 0.0) + recording["time"].values / attrs["rate"]
    return recording.assign_coords(time=("time", time, {"units": "s"}))


def validate_declared_size(shape: Sequence[int], itemsize: int, name: str, path: Path) -> None:
    """Raise if the file at `path` is too small to hold an array of `shape`, even when compressed."""
    declared_bytes, file_bytes = math.prod(shape) * itemsize, path.stat().st_size
    if declared_bytes > max(2**27, MAX_COMPRESSION_RATIO * file_bytes):
        raise WorkbenchError(
            f"{name} in {path.name} declares shape {tuple(shape)}, beyond the limit of what a file of "
            f"{file_bytes:,} bytes can hold; the file is corrupt or incomplete"
        )


def find_channel_indices(names: Iterable[Any], requested: Sequence[str]) -> list[int]:
    """Return the index in `names` of each distinct `requested` channel."""
    labels = list(map(str, names))
    index_by_name, counts = {name: index for index, name in enumerate(labels)}, Counter(labels)
    for name in requested:
        if name not in index_by_name:
            raise make_option_error("channels", name, "channel", index_by_name)
        if counts[name] > 1:
            raise WorkbenchError(f"channels={name!r} is the name of {counts[name]} channels; rename them")
    return [index_by_name[name] for name in dict.fromkeys(requested)]


def _estimate_interval(recording: xr.Dataset) -> float:
    """Return the typical sampling interval, in seconds if the units are known."""
    time = recording["time"]
    if "rate" in time.attrs:
        return 1 / time.attrs["rate"]
    interval = (
        estimate_sampling_interval(np.abs(np.diff(time.variable[:1000].values.astype(float))))
        if len(time) > 1
        else 1.0
    )
    return interval * SECONDS_PER_UNIT.get(time.attrs.get("units", ""), 1.0)


def _apply_sampling_rate(recording: xr.Dataset, rate: float) -> xr.Dataset:
    time = recording["time"].variable.copy(deep=False)
    units, interval = time.attrs.get("units"), _estimate_interval(recording)
    if units == "steps" or (units is None and interval == 1):
        time.attrs = time.attrs | {"units": "steps", "rate": rate}
    elif math.isclose(interval * rate, 1, rel_tol=0.01):
        time.attrs = {"units": "s"} | time.attrs
    else:
        raise WorkbenchError(f"rate={rate:g} disagrees with the recording's own times, {interval:.6g} apart")
    return recording.assign_coords(time=time)


def _select_time_range(recording: xr.Dataset, start: float, stop: float) -> xr.Dataset:
    index, attrs = recording.get_index("time"), recording["time"].attrs
    rate, origin = attrs.get("rate", 1.0), attrs.get("origin", 0.0)
    low, high = (start - origin) * rate, (stop - origin) * rate
    indexer: Any
    if isinstance(index, pd.RangeIndex) and index.step == 1:
        first, last = (
            min(max(math.ceil(edge - _EDGE_TOLERANCE) - index.start, 0), len(index)) for edge in (low, high)
        )
        indexer = slice(first, last)
    else:
        tolerance = _EDGE_TOLERANCE * abs(get_sampling_interval(recording))
        indexer = np.flatnonzero((index >= low - tolerance) & (index < high - tolerance))
        if len(indexer) and indexer[-1] - indexer[0] < len(indexer):
            indexer = slice(indexer[0], indexer[-1] + 1)
    selected = recording.isel(time=indexer)
    if not selected.sizes["time"]:
        span = f"{origin + index.min() / rate:.10g} to {origin + index.max() / rate:.10g}"
        raise WorkbenchError(f"time_range={start:g},{stop:g} holds no data; the times run from {span}")
    if "length" in selected.variables:
        length = np.searchsorted(np.arange(len(index))[indexer], selected["length"].values)
        selected = selected.assign_coords(length=(selected["length"].dims, length))
    return selected


def select_subset(data: Any, options: ReadOptions) -> xr.Dataset:
    """Apply `dims`, `rate`, `time_range` and `channels` from `options` without reading any values."""
    recording = assign_axis_names(data, options.dims)
    if recording["signal"].size == 0:
        return recording
    if "time" not in recording.coords:
        recording = recording.assign_coords(time=make_time_coordinate(recording.sizes["time"], None))
    elif recording["time"].dtype.kind not in "iuf":
        raise WorkbenchError("the times are neither numbers nor dates")
    if options.rate and not options.bin_width:
        recording = _apply_sampling_rate(recording, options.rate)
    if options.bin_width and recording.sizes["time"] > 1:
        interval = _estimate_interval(recording)
        if not math.isclose(interval, options.bin_width, rel_tol=1e-4):
            raise WorkbenchError(
                f"bin_width={options.bin_width:g} is for spike times, but this recording is already in steps "
                f"of {interval:.6g}; leave it out"
            )
    if options.time_range:
        recording = _select_time_range(recording, *options.time_range)
    if options.channels:
        if "channel" not in recording["signal"].dims:
            recording["signal"] = recording["signal"].expand_dims("channel")
        names = recording["channel"].values
        indices = find_channel_indices(names, options.channels)
        recording = recording.assign_coords(channel=recording["channel"].variable).isel(channel=indices)
    return recording


def load_values(recording: xr.Dataset) -> xr.Dataset:
    """Load file-backed variables after validating their size. Dask arrays stay lazy."""
    unchunked = {name: variable for name, variable in recording.variables.items() if not variable.chunks}
    for name, variable in unchunked.items():
        if name in recording.data_vars and not variable._in_memory:
            validate_size(variable.shape, f"the {name}", variable.dtype.itemsize)
    for variable in unchunked.values():
        variable.load()
    return convert_steps_to_seconds(recording) if "time" in recording.coords else recording
