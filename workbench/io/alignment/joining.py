"""Join behaviour or inputs from another file or object to a recording, by time or by position."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import (
    AUXILIARY_AXES,
    as_recording,
    flatten_features,
    get_sampling_interval,
    get_trial_lengths,
    get_valid_step_mask,
)
from workbench.core.results import is_result
from workbench.core.validation import validate_size
from workbench.io.alignment.interpolation import infer_angular_period, resample_columns
from workbench.io.alignment.session_times import (
    MAX_SPAN_RATIO,
    get_seconds_per_unit,
    get_session_times,
    has_clock,
    make_units_error,
)
from workbench.io.binning import is_binned
from workbench.io.options import ReadOptions
from workbench.io.provenance import add_notes
from workbench.io.selection import load_values, select_subset
from workbench.io.sources import open_source


class JoinedData(NamedTuple):
    name: str  # behaviour or inputs
    recording: xr.Dataset
    description: str


def read_joined_data(name: str, options: ReadOptions) -> JoinedData:
    """Read the file or object of the option `name`, with that option's columns and rate."""
    data, prefix = getattr(options, name), name.removesuffix("s")
    description = f"{name}={Path(data).name!r}" if isinstance(data, str) else f"{name}="
    shared = ("min_likelihood", "decimal", "date_order", "encoding")
    read_options = ReadOptions(
        channels=getattr(options, f"{prefix}_column"),
        rate=getattr(options, f"{prefix}_rate"),
        resample_rate=options.resample_rate or 1.0,  # readers then keep irregular timestamps
        **{key: getattr(options, key) for key in shared},
    )
    try:
        with open_source(data, read_options) as dataset:
            if is_result(dataset):
                raise WorkbenchError("this is a result, not a recording")
            recording = load_values(select_subset(dataset, read_options))
        if recording["time"].attrs.get("irregular"):
            recording = as_recording(recording.drop_vars("time")).assign_coords(time=recording["time"])
        else:
            recording = as_recording(recording)
    except WorkbenchError as error:
        message = str(error).replace("channels=", f"{prefix}_column=")
        raise WorkbenchError(
            f"{description} could not be joined: {message}. To give it other read options, open it with "
            "wb.load and pass the recording"
        ) from None
    return JoinedData(name, recording, description)


def _assign_values(recording: xr.Dataset, joined: JoinedData, values: np.ndarray, note: str) -> xr.Dataset:
    axis, signal = AUXILIARY_AXES[joined.name], flatten_features(joined.recording)
    notes = [
        note,
        *(f"{joined.description}: {line}" for line in joined.recording.attrs.get("notes", "").splitlines()),
    ]
    if joined.name in recording:
        notes.append(f"{joined.description} replaces the recording's own {joined.name}.")
    recording = recording.drop_vars(joined.name, errors="ignore").drop_dims(axis, errors="ignore")
    dims = ("trial", "time", axis)
    recording[joined.name] = (dims, values) if "trial" in recording.dims else (dims[1:], values[0])
    if "channel" in signal.coords and values.shape[2] == signal.sizes["channel"]:
        recording.coords[axis] = list(map(str, signal["channel"].values))
    if units := signal.attrs.get("units"):
        recording.coords[f"{axis}_units"] = (axis, [units] * values.shape[2])
    return add_notes(recording, *notes)


def join_by_position(recording: xr.Dataset, joined: JoinedData) -> xr.Dataset | None:
    """Return `recording` with one row of `joined` for each of its steps, or None if their counts differ."""
    values = flatten_features(joined.recording).values
    shape = (recording.sizes.get("trial", 1), recording.sizes["time"])
    if values.shape[:2] != shape and values.shape == (1, *shape):  # a (trial, time) array
        values = values[0, ..., None]
    if values.shape[:2] != shape:
        return None
    return _assign_values(recording, joined, values, f"{joined.description} is joined row by row.")


def _get_clock_offset(recording: xr.Dataset, joined: JoinedData) -> float:
    """Return the seconds from the recording's origin to that of `joined`, if its times are dates."""
    start, joined_start = (dataset["time"].attrs.get("start") for dataset in (recording, joined.recording))
    if joined_start is None:
        return 0.0
    if start is None or (pd.Timestamp(start).tz is None) != (pd.Timestamp(joined_start).tz is None):
        raise WorkbenchError(
            f"{joined.description} has dates, and the recording has none, or only one of them has a time "
            "zone; give both in seconds on one clock"
        )
    return (pd.Timestamp(joined_start) - pd.Timestamp(start)).total_seconds()


def _split_series(recording: xr.Dataset, joined: JoinedData) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the seconds and values of `joined`: one pair on the session's clock, or one for each trial."""
    other, trial_count = joined.recording, recording.sizes["trial"]
    time = get_session_times(other, get_seconds_per_unit(other, joined.name)) + _get_clock_offset(
        recording, joined
    )
    values, lengths = flatten_features(other).values, get_trial_lengths(other)
    has_session_clock = [data.sizes["trial"] == 1 or "onset" in data.coords for data in (recording, other)]
    if all(has_session_clock):
        is_valid = get_valid_step_mask(lengths, values.shape[1])
        time, rows = np.unique(time[is_valid], return_index=True)
        return [(time, values[is_valid][rows])]
    labels, joined_labels = (data["trial"].values.tolist() for data in (recording, other))
    if not all("trial" in data.coords for data in (recording, other)):
        labels, joined_labels = list(range(trial_count)), list(range(len(values)))
    if (
        any(has_session_clock)
        or not set(labels) <= set(joined_labels)
        or len(set(joined_labels)) < len(values)
    ):
        raise WorkbenchError(
            f"the trials of {joined.description} ({len(values):,}) do not match the recording's "
            f"({trial_count:,}); give both the same trial labels, or give both times on the session's clock"
        )
    trials = pd.Index(joined_labels).get_indexer(labels)
    return [(time[0, : lengths[trial]], values[trial, : lengths[trial]]) for trial in trials]


def _validate_overlap(recording: xr.Dataset, joined: JoinedData, time: np.ndarray, span: Any) -> None:
    is_unitless = "units" not in joined.recording["time"].attrs
    is_implausible = (
        len(time) > 1 and np.median(np.diff(time)) >= 1 and np.ptp(time) > MAX_SPAN_RATIO * np.ptp(span)
    )
    if is_unitless and (is_implausible or get_seconds_per_unit(recording, joined.name) != 1):
        raise make_units_error(joined.description, time, span)
    if time[0] > span[1] or time[-1] < span[0]:
        raise WorkbenchError(
            f"{joined.description} runs from {time[0]:.10g} to {time[-1]:.10g} s, and the recording from "
            f"{span[0]:.10g} to {span[1]:.10g} s; give both times on one clock"
        )


def join_by_time(recording: xr.Dataset, joined: JoinedData) -> xr.Dataset:
    """Return the canonical `recording` with `joined` resampled at its steps."""
    if not has_clock(joined.recording):
        raise WorkbenchError(
            f"{joined.description} has no times, and its (trial, time) shape "
            f"{joined.recording['signal'].shape[:2]} differs from the recording's "
            f"{recording['signal'].shape[:2]}; add a time column, or give its sampling rate with "
            f"{joined.name.removesuffix('s')}_rate="
        )
    scale, signal = get_seconds_per_unit(recording, joined.name), flatten_features(joined.recording)
    step_times, width = get_session_times(recording, scale), get_sampling_interval(recording) * scale
    validate_size((*recording["signal"].shape[:2], signal.shape[2]), joined.description)
    series = _split_series(recording, joined)
    all_times = np.unique(np.concatenate([time for time, _ in series]))
    _validate_overlap(recording, joined, all_times, (step_times.min(), step_times.max() + width))
    periods = [
        infer_angular_period(str(name), signal.attrs.get("units", ""), signal.values[..., index])
        for index, name in enumerate(signal["channel"].values)
    ]
    values = np.concatenate(
        [resample_columns(*pair, periods, step_times, width, is_binned(recording)) for pair in series]
    )
    is_valid = get_valid_step_mask(get_trial_lengths(recording), values.shape[1])
    values[~is_valid] = np.nan
    note = f"{joined.description} is resampled at the recording's steps"
    if missing_count := np.count_nonzero(np.isnan(values).any(axis=2) & is_valid):
        note += f", and has missing values in {missing_count:,} of {is_valid.sum():,}"
    return _assign_values(recording, joined, values, f"{note}.")
