"""The canonical recording, `signal(trial, time, channel[, feature])`, and conversion to it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.time_grid import compute_grid_indices, interpolate_grid_times, is_regular
from workbench.core.validation import AXES, reject_infinities, to_numeric_array, validate_size

AUXILIARY_AXES = {"inputs": "input", "behaviour": "variable"}
SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
DEFAULT_AXES = {1: AXES[1:2], 2: AXES[1:3], 3: AXES[:3], 4: AXES}


def is_trial_list(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and all(getattr(t, "ndim", 0) for t in data)


def stack_trials(trials: Sequence[Any], name: str = "signal") -> tuple[np.ndarray, np.ndarray]:
    """Return time-first `trials` as one array padded with NaN, and the length of each."""
    arrays = [to_numeric_array(trial, name) for trial in trials]
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    length = np.array([len(array) for array in arrays])
    shape = (len(arrays), int(length.max()), *arrays[0].shape[1:])
    dtype = np.result_type(np.float32, *{array.dtype for array in arrays})
    validate_size(shape, name, dtype.itemsize)
    stacked = np.full(shape, np.nan, dtype)
    for index, array in enumerate(arrays):
        if array.shape[1:] != shape[2:]:
            raise WorkbenchError(
                f"trial {index} of {name} has shape {array.shape} but trial 0 has {arrays[0].shape}; "
                "trials may differ only in length"
            )
        stacked[index, : len(array)] = array
    return stacked, length


def get_trial_lengths(recording: xr.Dataset) -> np.ndarray:
    """Return the number of steps in each trial, excluding padding."""
    if "length" in recording.variables:
        return recording["length"].values.astype(np.int64)
    return np.full(recording.sizes["trial"], recording.sizes["time"])


def get_valid_step_mask(trial_lengths: np.ndarray, step_count: int) -> np.ndarray:
    """Return the (trial, time) mask that is false on padding."""
    return np.arange(step_count) < trial_lengths[:, None]


def get_sampling_interval(recording: xr.Dataset | xr.DataArray) -> float:
    time = recording["time"].values
    return float((time[-1] - time[0]) / (len(time) - 1)) if len(time) > 1 else 1.0


def flatten_features(recording: xr.Dataset) -> xr.DataArray:
    """Return the signal as (trial, time, channel), with each feature of a channel as a channel of its own."""
    signal = recording["signal"]
    if "feature" not in signal.dims:
        return signal
    names = [f"{c} {f}" for c, f in itertools.product(signal["channel"].values, signal["feature"].values)]
    coords = {name: c for name, c in signal.coords.items() if not {"channel", "feature"} & set(c.dims)}
    values = signal.values.reshape(*signal.shape[:2], -1)
    return xr.DataArray(values, {**coords, "channel": names}, AXES[:3], attrs=signal.attrs)


def _convert_dates_to_seconds(recording: xr.Dataset) -> xr.Dataset:
    """Convert dates to seconds since the earliest, and durations to seconds."""
    if recording["time"].dtype.kind not in "mM":
        return recording
    time, attrs = recording["time"].values, dict(recording["time"].attrs)
    origin = np.nanmin(time) if time.dtype.kind == "M" else np.timedelta64(0, "s")
    attrs |= {"units": "s"} | ({"start": str(origin)} if time.dtype.kind == "M" else {})
    return recording.assign_coords(time=("time", (time - origin) / np.timedelta64(1, "s"), attrs))


def _reindex_to_grid(recording: xr.Dataset) -> xr.Dataset:
    """Sort by time and fill skipped steps with NaN."""
    time, attrs = recording["time"].values, dict(recording["time"].attrs)
    if is_regular(to_numeric_array(time, "time")):
        return recording
    if not np.isfinite(time).all():
        raise WorkbenchError(f"the time at position {np.argmin(np.isfinite(time))} is missing")
    if (time[1:] < time[:-1]).any():
        recording = recording.sortby("time")
        time = recording["time"].values
    grid_indices = compute_grid_indices(time)
    if grid_indices[-1] < len(time):
        return recording.assign_coords(time=("time", interpolate_grid_times(time, grid_indices), attrs))
    steps = np.arange(grid_indices[-1] + 1)
    validate_size((recording["signal"].size // len(time), len(steps)), "the signal with its gaps filled")
    if "length" in recording.variables:
        length = get_trial_lengths(recording)
        recording = recording.assign_coords(
            length=("trial", np.where(length, grid_indices[length - 1] + 1, 0))
        )
    recording = recording.assign_coords(time=grid_indices).reindex(time=steps)
    return recording.assign_coords(time=("time", interpolate_grid_times(time, grid_indices), attrs))


def resolve_dims(dims: Sequence[str] | None, shape: tuple[int, ...]) -> tuple[str, ...]:
    """Return the validated axis names of an unlabelled array of `shape`."""
    if len(shape) not in DEFAULT_AXES:
        raise WorkbenchError(f"the signal has {len(shape)} axes; it needs 1 to 4, from {', '.join(AXES)}")
    dims = tuple(dims or DEFAULT_AXES[len(shape)])
    if len(dims) != len(shape) or len(set(dims) & set(AXES)) != len(shape):
        raise WorkbenchError(
            f"dims={dims} does not fit shape {shape}; name each axis once, from {', '.join(AXES)}"
        )
    return dims


def _is_pynapple_series(data: Any) -> bool:
    """Return whether `data` is a Tsd, TsdFrame or TsdTensor, without importing pynapple."""
    return hasattr(data, "time_support") and hasattr(data, "ndim")


def _convert_pynapple_series(series: Any) -> xr.Dataset:
    values = to_numeric_array(series.values, "the signal")
    coords: dict[str, Any] = {"time": ("time", np.asarray(series.t), {"units": "s"})}
    if hasattr(series, "columns"):
        coords["channel"] = list(map(str, series.columns))
    return xr.Dataset({"signal": (resolve_dims(AXES[1 : 1 + values.ndim], values.shape), values)}, coords)


def _has_timestamps(trial: Any) -> bool:
    return isinstance(trial, xr.DataArray) and "time" in trial.indexes and trial["time"].dtype.kind in "iuf"


def _stack_timestamped_trials(trials: list[xr.DataArray]) -> xr.Dataset:
    """Return `trials` on one time axis if they overlap, as epochs around an event do; else with `onset`."""
    trials = [_reindex_to_grid(trial.to_dataset(name="signal"))["signal"] for trial in trials]
    longest = max(trials, key=len)
    interval, times = get_sampling_interval(longest), [trial["time"].values for trial in trials]
    for index, time in enumerate(times):
        if len(time) and abs(np.ptp(time) / interval - (len(time) - 1)) > max(0.5, 0.01 * len(time)):
            raise WorkbenchError(
                f"trial {index} has a sampling interval of {get_sampling_interval(trials[index]):.6g} but "
                f"the longest trial has {interval:.6g}; resample the trials to one rate"
            )
    spans = np.array([(time if len(time) else longest["time"].values)[[0, -1]] for time in times])
    starts, coords = spans[:, 0], {}
    if starts.max() <= spans[:, 1].min():
        origin, delays = starts.min(), np.rint((starts - starts.min()) / interval).astype(int)
    else:
        origin, delays, coords["onset"] = 0, np.zeros(len(trials), int), ("trial", starts)
    values, length = stack_trials(
        [
            trial.variable.pad(time=(delay, 0)).values if delay and len(trial) else trial.values
            for trial, delay in zip(trials, delays, strict=True)
        ]
    )
    time = longest["time"].values
    if len(time) < values.shape[1] or time[0] != origin:
        time = np.round(origin + interval * np.arange(values.shape[1]), 12)
    axes = {"length": ("trial", length), "time": ("time", time, longest["time"].attrs)}
    return xr.Dataset({"signal": (resolve_dims(None, values.shape), values)}, {**coords, **axes})


def _convert_trial_list(data: Sequence[Any], dims: Sequence[str] | None) -> xr.Dataset:
    trials = [_move_time_first(trial, dims and [axis for axis in dims if axis != "trial"]) for trial in data]
    names: list[Any] = [getattr(trial, "indexes", {}).get("channel") for trial in trials]
    has_names = all(index is not None and index.is_unique and set(index) == set(names[0]) for index in names)
    if has_names:
        trials = [trial.sel(channel=names[0]) for trial in trials]
    if all(map(_has_timestamps, trials)) and any(map(len, trials)):
        recording = _stack_timestamped_trials(trials)
    else:
        values, length = stack_trials(trials)
        signal = (resolve_dims(None, values.shape), values)
        recording = xr.Dataset({"signal": signal}, {"length": ("trial", length)})
    return recording.assign_coords(channel=trials[0]["channel"].values) if has_names else recording


def _move_time_first(trial: Any, dims: Sequence[str] | None) -> Any:
    if dims is not None or _is_pynapple_series(trial):
        trial = _to_dataset(trial, dims)["signal"]
    if not isinstance(trial, xr.DataArray) or "time" not in trial.dims:
        return trial
    if trial.sizes.get("trial") == 1:
        trial = trial.squeeze("trial")
    return trial.transpose("time", ..., "feature", missing_dims="ignore")


def _to_dataset(data: Any, dims: Sequence[str] | None) -> xr.Dataset:
    if isinstance(data, xr.Dataset):
        if "signal" in data:
            return data.copy()
        if len(data.data_vars) != 1:
            names = ", ".join(map(str, data.data_vars)) or "none"
            raise WorkbenchError(f"a recording needs a variable called 'signal'; this one has {names}")
        return data.rename({next(iter(data.data_vars)): "signal"})
    if isinstance(data, xr.DataArray):
        return data.to_dataset(name="signal")
    if _is_pynapple_series(data):
        return _convert_pynapple_series(data)
    if is_trial_list(data):
        return _convert_trial_list(data, dims)
    values = to_numeric_array(data, "the signal")
    return xr.Dataset({"signal": (resolve_dims(dims, values.shape), values)})


def assign_axis_names(data: Any, dims: Sequence[str] | None = None) -> xr.Dataset:
    """Return a Dataset whose `signal` has axes named from `AXES`, in any order. Lazy values stay lazy."""
    recording = _to_dataset(data, dims)
    axes = tuple(map(str, recording["signal"].dims))
    if not set(axes) <= set(AXES):
        if dims is None and set(axes) <= {f"dim_{axis}" for axis in range(len(axes))}:
            dims = DEFAULT_AXES.get(len(axes))
        if dims is None and len(axes) == 2 and "time" in axes:
            dims = ["time" if axis == "time" else "channel" for axis in axes]
        if dims is None or len(dims) != len(axes) or len(set(dims) & set(AXES)) != len(axes):
            raise WorkbenchError(
                f"the signal's axes are {axes}; name them with dims=, from {', '.join(AXES)}"
            )
        recording = recording.rename({old: new for old, new in zip(axes, dims, strict=True) if old != new})
    if "time" not in recording["signal"].dims:
        raise WorkbenchError(f"the signal's axes are {axes}; one of them must be time")
    return _convert_dates_to_seconds(recording)


def _expand_axes(recording: xr.Dataset) -> xr.Dataset:
    for name, last_axis in {"signal": "channel", **AUXILIARY_AXES}.items():
        if name not in recording:
            continue
        for axis in ("trial", last_axis):
            if axis not in recording[name].dims:
                if axis in recording.coords and axis not in recording.dims:
                    recording = recording.drop_vars(axis)
                recording[name] = recording[name].expand_dims({axis: recording.sizes.get(axis, 1)})
        order = AXES if name == "signal" else ("trial", "time", last_axis)
        if name != "signal" and set(recording[name].dims) != set(order):
            raise WorkbenchError(f"{name} has axes {recording[name].dims}; it needs {order}")
        recording[name] = recording[name].transpose(*order, missing_dims="ignore")
    return recording


def _validate_values(values: Any, name: str, axes: Sequence[Any], block_info: Any = None) -> np.ndarray:
    if block_info:
        name = f"the part of {name} from trial {block_info[0]['array-location'][0][0]}"
    values = to_numeric_array(values, name)
    reject_infinities(values, name, axes)
    return values


def as_recording(data: Any, dims: Sequence[str] | None = None) -> xr.Dataset:
    """Return a validated recording from an array, a list of trials or xarray. `data` is not modified.

    Dask arrays stay lazy, and each chunk is validated when it is read.
    """
    recording = _expand_axes(assign_axis_names(data, dims))
    if recording["signal"].size == 0:
        raise WorkbenchError(f"there are no data: the signal has shape {recording['signal'].shape}")
    for name in ("signal", *AUXILIARY_AXES):
        if name in recording:
            array = recording[name]
            if array.chunks and array.dtype.kind in "biuf":
                values = array.data.map_blocks(
                    _validate_values, name, array.dims, meta=np.empty(0, array.dtype)
                )
            else:
                values = _validate_values(array.values, name, array.dims)
            recording[name] = array.copy(deep=False, data=values)
    if "length" in recording.variables:
        length, steps = recording["length"], recording.sizes["time"]
        if length.dims != ("trial",) or not np.isin(length.values, np.arange(steps + 1)).all():
            raise WorkbenchError(f"length must give each trial a whole number of steps from 0 to {steps}")
        recording = recording.set_coords("length")
    if "time" in recording.coords:
        return _reindex_to_grid(recording)
    return recording.assign_coords(time=("time", np.arange(recording.sizes["time"]), {"units": "steps"}))
