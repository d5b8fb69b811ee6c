"""Lossless serialisation of a recording's variables other than the signal, as JSON and raw bytes."""

import io
import math
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_size

TimeGrid = tuple[
    float, float, int | None
]  # the first time, the step, and the decimals that times are rounded to

_MAX_SAMPLED_TIMES = 2000
_RAW_KINDS = "biufcmMS"  # numbers, dates and bytes, which are stored as raw bytes


def _view_as_unsigned(values: np.ndarray) -> np.ndarray:
    return values.view(f"<u{values.itemsize}")


def _compute_grid_times(grid: TimeGrid, steps: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the times at `steps`, identically on every processor. A negative step is a sampling rate."""
    first_time, step, decimals = grid
    times = first_time + (steps * step if step >= 0 else steps / -step)
    if decimals is not None:
        times = np.rint(times * float(10**decimals)) / float(10**decimals)
    return times.astype(dtype)


def _fit_time_grid(times: np.ndarray) -> TimeGrid:
    """Return the candidate grid that reproduces the most of `times` exactly."""
    first_time = float(times[0])
    mean_interval = (float(times[-1]) - float(times[0])) / max(len(times) - 1, 1) or 1.0
    step, rate = float(f"{mean_interval:.9g}"), float(f"{1 / mean_interval:.9g}")
    grids: list[TimeGrid] = [
        (start, stride, decimals)
        for decimals in (None, 12, 9, 6, 4)
        for stride in (step, -rate, mean_interval, float(times[min(1, len(times) - 1)]) - first_time)
        for start in (first_time, round(first_time / step) * step)
    ]
    sampled_steps = np.arange(0, len(times), -(-len(times) // _MAX_SAMPLED_TIMES))
    return max(
        grids,
        key=lambda grid: (
            _compute_grid_times(grid, sampled_steps, times.dtype) == times[sampled_steps]
        ).sum(),
    )


def serialize_variables(recording: xr.Dataset) -> tuple[dict[str, Any], bytes]:
    """Return JSON entries and raw bytes for all variables but the signal. `Writer` stores channel names."""
    variables, arrays = {}, []
    for name, variable in recording.variables.items():
        if name == "signal":
            continue
        values = variable.values
        if values.dtype.kind in _RAW_KINDS:
            values = values.astype(values.dtype.newbyteorder("<"))
        entry: dict[str, Any] = {"dims": variable.dims, "dtype": values.dtype.str, "attrs": variable.attrs}
        entry["is_coordinate"] = name in recording.coords
        if name == "time":
            grid = _fit_time_grid(values)
            residuals = _view_as_unsigned(values) - _view_as_unsigned(
                _compute_grid_times(grid, np.arange(len(values)), values.dtype)
            )
            entry |= {"grid": grid, "is_exact": not residuals.any()}
            arrays += [residuals] * bool(residuals.any())
        elif name == "channel" and values.dtype.kind in "iuUO":
            entry["is_names"] = True
        elif values.dtype.kind in "UO":
            entry["values"] = values.ravel().tolist()
        elif values.dtype.kind in _RAW_KINDS:
            arrays.append(values)
        else:
            raise WorkbenchError(f"{name} holds {values.dtype} values, which cannot be stored; drop it first")
        variables[str(name)] = entry
    return variables, b"".join(array.tobytes() for array in arrays)


def deserialize_variables(
    variables: dict[str, Any], sizes: dict[str, int], channel_names: Any, attachment: bytes
) -> xr.Dataset:
    """Return the Dataset that `serialize_variables` was given, without its signal."""
    arrays, dataset = io.BytesIO(attachment), xr.Dataset()
    for name, entry in variables.items():
        dtype, shape = np.dtype(entry["dtype"]), [sizes[dim] for dim in entry["dims"]]
        validate_size(shape, name, max(dtype.itemsize, 8))
        size = math.prod(shape) * dtype.itemsize
        if "grid" in entry:
            values = _compute_grid_times(entry["grid"], np.arange(shape[0]), dtype)
            if not entry["is_exact"]:
                _view_as_unsigned(values)[:] += _view_as_unsigned(np.frombuffer(arrays.read(size), dtype))
        elif "is_names" in entry or "values" in entry:
            values = np.array(entry.get("values", channel_names), dtype)
        else:
            values = np.frombuffer(arrays.read(size), dtype).copy()
        group = dataset.coords if entry["is_coordinate"] else dataset
        group[name] = entry["dims"], values.reshape(shape), entry["attrs"]
    return dataset
