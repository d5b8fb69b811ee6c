"""Convert wide, long, spike-time and DeepLabCut tables to recordings."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.recording import AUXILIARY_AXES
from workbench.core.threads import map_in_threads, split_work
from workbench.core.time_grid import (
    compute_grid_indices,
    find_late_timestamps,
    interpolate_grid_times,
    is_regular,
)
from workbench.core.validation import validate_size
from workbench.io.binning import find_trial_spans
from workbench.io.options import ReadOptions
from workbench.io.provenance import add_notes
from workbench.io.tables.columns import Table, infer_role
from workbench.io.tables.delimited import find_valueless_rows, read_text_table, validate_column_names
from workbench.io.tables.labels import encode_labels, encode_trials
from workbench.io.tables.poses import group_keypoints, mask_unreliable_points, sort_keypoint_columns
from workbench.io.tables.roles import Roles, assign_roles
from workbench.io.tables.spike_times import convert_spike_table, is_spike_table
from workbench.io.tables.timestamps import parse_times

_MAX_CELLS_PER_ROW = 1000  # limits the sparsity of a large recording
_SUMMARY_LABELS = ("total", "sum", "mean", "average")


def _get_steps_from_row_order(
    table: Table, options: ReadOptions, groups: list[np.ndarray]
) -> tuple[np.ndarray, int]:
    """Return each row's step index and the step count, for a table without a time column."""
    rows = table.frame.index
    if groups:
        step = pd.Series(0, rows).groupby(groups).cumcount().to_numpy()
        if len(step) > 1 and not step.any():
            raise WorkbenchError(
                f"each row of {table.source} has a channel or trial of its own, which leaves one time step; "
                "choose dims=channel,time if columns are time steps, or name the column that counts it with "
                "time_column="
            )
        return step, step.max() + 1
    interior_empty_rows = [row for row in table.empty_rows if rows[0] < row < rows[-1]]
    if interior_empty_rows and options.empty_rows is None:
        raise WorkbenchError(
            f"{table.row_noun} {interior_empty_rows[0]} of {table.source} is empty and there is no time "
            "column, so it may be a missing step or only spacing; choose empty_rows=missing or "
            "empty_rows=skip"
        )
    gaps = np.sort([*table.missing_rows, *(table.empty_rows if options.empty_rows == "missing" else ())])
    step = np.arange(len(rows))
    return step + np.searchsorted(gaps, rows) if len(gaps) else step, len(rows) + len(gaps)


def _snap_to_grid(time: np.ndarray, jitter: float, roles: Roles) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's step index on a regular grid, and the grid's times."""
    if is_regular(time):
        return np.arange(len(time), dtype=np.int32), time
    if not (roles.trial or roles.channel) and (time[1:] >= time[:-1]).all():
        with suppress(WorkbenchError):  # the general path below names the line of a repeated time
            step = compute_grid_indices(time)
            if late_count := np.count_nonzero(find_late_timestamps(time, step)):
                roles.notes.append(f"Timestamps in a burst after a stall ({late_count:,}) are interpolated.")
            return step, interpolate_grid_times(time, step)
    changes = np.flatnonzero(np.concatenate([[True], time[1:] != time[:-1]]))  # long tables repeat each time
    unique_times, codes = np.unique(time[changes], return_inverse=True)
    # Times that were computed apart for each trial or channel differ in their last digits, or jitter.
    intervals = np.diff(unique_times)
    tolerance = max(jitter, min(1e-6 * intervals.max(initial=0), 1e-7))
    is_new_step = np.concatenate([[True], intervals > tolerance])
    grid_indices = compute_grid_indices(unique_times[is_new_step])
    step = np.repeat(grid_indices[np.cumsum(is_new_step) - 1][codes], np.diff(changes, append=len(time)))
    return step, interpolate_grid_times(unique_times[is_new_step], grid_indices)


def _get_steps_from_times(
    table: Table, roles: Roles, trial: np.ndarray | None, options: ReadOptions
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return each row's step index, and the `time` and `onset` coordinates."""
    assert roles.time is not None
    time, attrs = parse_times(table, roles, options)
    coords, jitter = {}, 0.0
    is_integer = attrs.get("units") == "steps" and not (time % 1).any()
    if infer_role(roles.time) == "index" and attrs["units"] == "steps":  # R numbers its rows from 1
        time, attrs = (time - (time.min() == 1), attrs) if is_integer else (time, {})
    spans = None if trial is None else find_trial_spans(time, trial)
    if spans is not None and np.ptp(spans, axis=1).any():
        time, coords["onset"] = np.round(time - spans[trial, 0], 9), ("trial", spans[:, 0])
        jitter = 0.2 * np.median(np.diff(np.unique(time[trial == np.ptp(spans, axis=1).argmax()])))
    try:
        step, grid = _snap_to_grid(time, jitter, roles)
    except WorkbenchError:
        if not options.resample_rate or roles.trial or roles.channel:
            raise
        (grid, step), attrs = np.unique(time, return_inverse=True), attrs | {"irregular": "true"}
    return step, coords | {"time": ("time", grid.astype(int) if is_integer else grid, attrs)}


def _reject_duplicate_rows(table: Table, roles: Roles, flat_indices: np.ndarray, size: int) -> None:
    is_filled = np.zeros(size, bool)
    is_filled[flat_indices] = True
    if np.count_nonzero(is_filled) == len(flat_indices):
        return
    duplicate_index = pd.Series(flat_indices).duplicated().argmax()
    original_row = table.frame.index[(flat_indices == flat_indices[duplicate_index]).argmax()]
    labels = "".join(
        f", {name} {table.frame[name].iloc[duplicate_index]}" for name in (*roles.trial, *roles.channel)
    )
    raise WorkbenchError(
        f"{table.describe_row(duplicate_index)} repeats the time "
        f"{table.frame[roles.time].iloc[duplicate_index]}{labels} of {table.row_noun} {original_row}; remove "
        "one, or name the column that distinguishes them with trial_column= or channel_column="
    )


def _stack_columns(table: Table, columns: list[str]) -> np.ndarray:
    values = np.empty((len(table.frame), len(columns)))
    arrays = [table.get_numbers(name) for name in columns]
    block_size = max(2**15 // len(columns), 1024)  # rows that stay in the cache while columns are interleaved

    def fill_rows(row_range: slice) -> None:
        for start in range(row_range.start, row_range.stop, block_size):
            span = slice(start, min(start + block_size, row_range.stop))
            rows = values[span]
            for column, array in enumerate(arrays):
                rows[:, column] = array[span]
            if np.isinf(rows).any():
                row, column = np.argwhere(np.isinf(rows))[0]
                raise WorkbenchError(
                    f"{table.describe_row(start + row)} is infinite in the column {columns[column]!r}; "
                    "leave the cell empty if it is missing"
                )

    map_in_threads(fill_rows, split_work(len(values), 2 * values.size))
    return values


def _pivot_table(table: Table, roles: Roles, options: ReadOptions) -> xr.Dataset:
    """Return a recording with each row's values at its trial, step and, in a long table, channel."""
    trial, coords = encode_trials(table, roles)
    channel, channel_names = encode_labels(table, roles.channel) if roles.channel else (None, [""])
    if roles.time is None:
        step, step_count = _get_steps_from_row_order(
            table, options, [codes for codes in (trial, channel) if codes is not None]
        )
    else:
        step, time_coords = _get_steps_from_times(table, roles, trial, options)
        step_count, coords = len(time_coords["time"][1]), coords | time_coords
    shape = (1 if trial is None else int(trial.max()) + 1, int(step_count), len(channel_names))
    size = shape[0] * shape[1] * shape[2]
    validate_size((*shape, len(roles.values)), f"{table.source} with its gaps filled")
    if size > max(_MAX_CELLS_PER_ROW * len(step), 10**7):
        raise WorkbenchError(
            f"{table.source} has {len(step):,} rows for {size:,} combinations of trial, time and channel; "
            "check channel_column= and trial_column=, or give bin_width= if these are spike times"
        )
    trial_step_indices = step if trial is None else trial.astype(np.int64) * step_count + step
    flat_indices = (
        trial_step_indices if channel is None else trial_step_indices * np.int64(len(channel_names)) + channel
    )
    is_ordered = len(flat_indices) == size and bool((flat_indices[1:] > flat_indices[:-1]).all())
    if not is_ordered:
        _reject_duplicate_rows(table, roles, flat_indices, size)

    def scatter_columns(
        columns: list[str], indices: np.ndarray, leading_shape: tuple[int, ...]
    ) -> np.ndarray:
        values = _stack_columns(table, columns)
        if not is_ordered or indices is not flat_indices:
            values, rows = np.full((int(np.prod(leading_shape)), len(columns)), np.nan), values
            values[indices] = rows
        return values.reshape(*leading_shape, len(columns))

    recording = _build_signal(
        table, roles, scatter_columns(roles.values, flat_indices, shape), channel_names
    ).assign_coords(coords)
    for name, columns in roles.auxiliary.items():
        axis = AUXILIARY_AXES[name]
        recording[name] = (("trial", "time", axis), scatter_columns(columns, trial_step_indices, shape[:2]))
        recording.coords[axis] = columns
    if trial is not None:
        length = np.zeros(shape[0], np.int64)
        np.maximum.at(length, trial, step + 1)
        if length.min() < step_count:
            recording.coords["length"] = ("trial", length)
    return recording


def _build_signal(table: Table, roles: Roles, values: np.ndarray, channels: list[str]) -> xr.Dataset:
    units = {table.units.get(name) for name in roles.values}
    attrs = {"units": units.pop()} if len(units) == 1 and all(units) else {}
    axes = ("trial", "time", "channel", "feature")
    if not roles.channel:
        coords = {"channel": roles.values} if table.has_header else {}
        return xr.Dataset({"signal": (axes[:3], values[:, :, 0], attrs)}, coords)
    if len(roles.values) == 1:
        return xr.Dataset({"signal": (axes[:3], values[..., 0], attrs)}, {"channel": channels})
    return xr.Dataset({"signal": (axes, values, attrs)}, {"channel": channels, "feature": roles.values})


def _convert_transposed_table(table: Table) -> xr.Dataset:
    """Convert a table with one row for each channel, an optional name column and optional header times."""
    columns, coords = list(table.frame.columns), {}
    if table.is_text(columns[0]) or infer_role(columns[0]) in ("index", "channel"):
        codes, names = encode_labels(table, [columns.pop(0)])
        if len(names) < len(codes):
            raise WorkbenchError(
                f"{table.describe_row(pd.Series(codes).duplicated().argmax())} repeats a channel"
            )
        coords["channel"] = np.array(names)[codes]
    if not columns:
        raise WorkbenchError(f"there are no data: {table.source} has no columns of numbers")
    time = pd.to_numeric(pd.Series(columns).str.replace(",", "."), errors="coerce")
    if not time.hasnans:
        coords["time"] = time.to_numpy()
    return xr.Dataset({"signal": (("time", "channel"), _stack_columns(table, columns).T.copy())}, coords)


def _reject_summary_row(table: Table) -> None:
    for name, cells in table.frame.select_dtypes(exclude="number").items():
        if (
            str(last_cell := cells.iloc[-1]).strip(" :").lower() in _SUMMARY_LABELS
            and (cells == last_cell).sum() == 1
        ):
            raise WorkbenchError(
                f"{table.describe_row(-1)} has {last_cell!r} in the column {name!r}, so it is a summary; "
                "remove it"
            )


def convert_table(table: Table, options: ReadOptions) -> xr.Dataset:
    """Detect the layout of `table` and return it as a recording."""
    if table.frame.empty:
        raise WorkbenchError(f"there are no data: {table.source} has no rows of numbers")
    if options.dims == ["channel", "time"]:
        return _convert_transposed_table(table)
    if options.dims not in (None, ["time", "channel"]):
        raise WorkbenchError(
            f"dims={','.join(options.dims)} must be time,channel or channel,time for a table"
        )
    row_count, column_count = table.frame.shape
    if not (table.has_header or options.dims or options.bin_width) and column_count > row_count:
        raise WorkbenchError(
            f"{table.source} has no header, {row_count} rows and {column_count} columns, and the time axis "
            "is ambiguous; choose dims=channel,time or dims=time,channel"
        )
    _reject_summary_row(table)
    if options.condition_column:
        column = table.find_column(options.condition_column, "condition_column")
        others = [name for name in table.frame.columns if name != column and name.lower() == "condition"]
        table.frame = table.frame.drop(columns=others).rename(columns={column: "condition"})
    roles = assign_roles(table, options)
    metadata = {"time_column": roles.time} if roles.time and table.has_header else {}
    if is_spike_table(table, roles, options):
        return add_notes(convert_spike_table(table, roles, options).assign_attrs(metadata), *roles.notes)
    if options.layout == "long" and not roles.channel:
        raise WorkbenchError(
            f"name the column of {table.source} that holds the channels with channel_column="
        )
    if not roles.values:
        raise WorkbenchError(
            f"{table.source} has no column of numbers to fit among "
            f"{format_name_list(map(repr, table.frame.columns))}; name one with value_column=, or give "
            "bin_width= if these are spike times"
        )
    mask_unreliable_points(table, roles, options)
    if options.channels and table.has_header and not roles.channel and not table.keypoints:
        requested = set(options.channels)
        if requested <= set(roles.values):
            roles.values = [name for name in roles.values if name in requested]
    if table.keypoints:
        sort_keypoint_columns(table, roles)
    recording = _pivot_table(table, roles, options).assign_attrs(metadata)
    return add_notes(
        group_keypoints(recording, table.keypoints) if table.keypoints else recording, *roles.notes
    )


def convert_dataframe(frame: pd.DataFrame, options: ReadOptions, source: str = "the table") -> xr.Dataset:
    """Return `frame` as a recording. Its index is treated as columns, unless it is the default range."""
    keypoints = {}
    if isinstance(frame.columns, pd.MultiIndex):
        is_deeplabcut = frame.columns.names[-1] == "coords"
        levels = [list(map(str, column[is_deeplabcut:])) for column in frame.columns]
        keypoints = (
            {" ".join(labels): (" ".join(labels[:-1]), labels[-1]) for labels in levels}
            if is_deeplabcut
            else {}
        )
        frame = frame.set_axis([" ".join(column) for column in levels], axis=1)
    names = [str(name).strip() for name in frame.columns]
    if not frame.index.equals(pd.RangeIndex(len(frame))) or any(frame.index.names):
        names = [*(str(name or "") for name in frame.index.names), *names]
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.set_axis(validate_column_names(names, source), axis=1).set_axis(pd.RangeIndex(len(frame)))
    missing_rows = find_valueless_rows(frame)
    frame = frame.drop(index=missing_rows) if len(missing_rows) else frame
    table = Table(
        source, frame, decimal=options.decimal, keypoints=keypoints, missing_rows=missing_rows.tolist()
    )
    return convert_table(table, options)


@contextmanager
def open_text_table(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    yield convert_table(read_text_table(path, options), options)
