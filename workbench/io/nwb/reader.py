"""Read the units or one time series of an NWB session, with its behaviour and trials."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pynwb import NWBHDF5IO, NWBFile, TimeSeries
from pynwb.behavior import SpatialSeries

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.recording import (
    AUXILIARY_AXES,
    as_recording,
    get_sampling_interval,
    get_valid_step_mask,
    stack_trials,
)
from workbench.core.time_grid import estimate_sampling_interval
from workbench.core.validation import validate_size
from workbench.io.alignment.session_times import get_session_times
from workbench.io.nwb.poses import describe_unreliable_rows, group_pose_series
from workbench.io.nwb.series import find_time_series, open_signal, resample_series, sort_timestamps
from workbench.io.nwb.session import get_container_path, read_invalid_times
from workbench.io.nwb.units import bin_units, find_units_tables
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.provenance import add_notes
from workbench.io.selection import convert_steps_to_seconds, load_values, select_subset

_TRIAL_COLUMNS = ("condition", "split", "segment")


def _is_behaviour(series: TimeSeries) -> bool:
    module_name = get_container_path(series)[0].lower()
    return isinstance(series, SpatialSeries) or module_name in ("behavior", "behaviour")


def _split_into_trials(series: xr.Dataset, windows: np.ndarray, options: ReadOptions) -> xr.Dataset:
    """Return the samples in each (start, stop) window. `time_range` is relative to its start."""
    series = convert_steps_to_seconds(select_subset(series, ReadOptions(channels=options.channels)))
    time, (start_offset, stop_offset) = series["time"].values, options.time_range or (0.0, np.inf)
    interval = estimate_sampling_interval(np.diff(time[:10_000]))
    edges = [windows[:, 0] + start_offset, np.minimum(windows[:, 1], windows[:, 0] + stop_offset)]
    begin, end = np.searchsorted(time, np.array(edges) - 1e-6 * interval)
    if not (has_samples := end > begin).any():
        raise WorkbenchError("no trial overlaps this series; layout=continuous reads it whole")
    validate_size((has_samples.sum(), (end - begin).max(), series["signal"].size // len(time)), "the signal")
    trials = [
        as_recording(series.isel(time=slice(*pair)))
        for pair in zip(begin[has_samples], end[has_samples], strict=True)
    ]
    interval = (
        get_sampling_interval(max(trials, key=lambda trial: trial.sizes["time"]))
        if (end - begin).max() > 1
        else interval
    )
    # Pad with NaN where a series starts or resumes after the start of a trial.
    delay_steps = (
        np.floor((time[begin[has_samples]] - edges[0][has_samples]) / interval + 1e-6).astype(int).clip(0)
    )
    parts = [trial["signal"].values[0] for trial in trials]
    for index in np.flatnonzero(delay_steps):
        parts[index] = np.concatenate(
            [np.full((delay_steps[index], *parts[index].shape[1:]), np.nan), parts[index]]
        )
    values, length = stack_trials(parts)
    coords = {name: coordinate for name, coordinate in trials[0].coords.items() if name != "time"} | {
        "time": ("time", np.round(start_offset + interval * np.arange(length.max()), 12), {"units": "s"}),
        "onset": ("trial", time[begin[has_samples]] - delay_steps * interval - start_offset),
        "trial": np.flatnonzero(has_samples),
    }
    if length.min() < length.max():
        coords["length"] = ("trial", length)
    signal = (trials[0]["signal"].dims, values, series["signal"].attrs)
    recording = xr.Dataset({"signal": signal}, coords, series.attrs)
    if has_samples.all():
        return recording
    return add_notes(recording, f"Trials outside the series ({np.count_nonzero(~has_samples)}) are left out.")


def _add_auxiliary_variable(
    recording: xr.Dataset,
    name: str,
    series: list[TimeSeries],
    bin_width: float | None,
    options: ReadOptions,
    path: Path,
) -> xr.Dataset:
    step_starts, intervals = get_session_times(recording), np.diff(recording["time"].values[:10_000])
    width = bin_width or (estimate_sampling_interval(intervals) if len(intervals) else 0.0)
    resampled = [resample_series(item, step_starts, width, bool(bin_width), options, path) for item in series]
    values, axis = np.concatenate([values for values, _ in resampled], axis=2), AUXILIARY_AXES[name]
    if "length" in recording.coords:
        values[~get_valid_step_mask(recording["length"].values, values.shape[1])] = np.nan
    units = [item.unit for item, (_, names) in zip(series, resampled, strict=True) for _ in names]
    coords = {axis: [text for _, names in resampled for text in names], f"{axis}_units": (axis, units)}
    return recording.assign({name: (("trial", "time", axis), values)}).assign_coords(coords)


def _choose_signal(
    session: NWBFile, unit_tables: list[str], series: dict[str, TimeSeries], options: ReadOptions, source: str
) -> str:
    poses = group_pose_series(series)
    names = [*unit_tables, *poses, *series]
    if options.variable:
        if options.variable not in names:
            raise make_option_error("variable", options.variable, "series", names)
        return options.variable
    if not names:
        raise WorkbenchError(f"{source} holds no units and no sampled time series")
    stimulus_ids = [id(item) for item in session.stimulus.values()]
    neural = [
        name
        for name in (*unit_tables, *series)
        if name not in series or not (_is_behaviour(series[name]) or id(series[name]) in stimulus_ids)
    ]
    if unit_tables and options.bin_width:
        neural = ["units"] if "units" in unit_tables else unit_tables
    if len(candidates := neural or list(poses) or names) == 1:
        return candidates[0]
    hint = ", and bin_width= for the units" if unit_tables else ""
    raise WorkbenchError(f"{source} holds {format_name_list(names, 30)}; choose one with variable={hint}")


def _open_keypoints(keypoints: list[TimeSeries], options: ReadOptions, path: Path) -> xr.Dataset:
    """Return the series of one PoseEstimation as the channels of a recording."""
    parts = [load_values(open_signal(item, options, path)).rename(channel="feature") for item in keypoints]
    if any(not part["time"].equals(parts[0]["time"]) for part in parts):
        raise WorkbenchError(f"the keypoints in {path.name} have different times; choose one with variable=")
    recording = xr.concat(parts, "channel", join="exact").transpose("time", "channel", "feature")
    return recording.assign_coords(channel=[item.name for item in keypoints])


def _read_trial_windows(trials: Any, source: str) -> np.ndarray:
    windows = np.column_stack([trials["start_time"][:], trials["stop_time"][:]])
    if not np.isfinite(windows).all():
        raise WorkbenchError(f"a trial in {source} has no start or stop; layout=continuous ignores trials")
    if (windows[:, 1] <= windows[:, 0]).all():
        raise WorkbenchError(f"no trial in {source} stops after it starts; layout=continuous ignores trials")
    return windows


def _add_trial_labels(recording: xr.Dataset, trials: Any, options: ReadOptions) -> xr.Dataset:
    rows, coords = recording["trial"].values, {}
    columns = {name: name for name in _TRIAL_COLUMNS if name in trials.colnames}
    if options.condition_column:
        if options.condition_column not in trials.colnames:
            raise make_option_error("condition_column", options.condition_column, "column", trials.colnames)
        columns["condition"] = options.condition_column
    for name, column in columns.items():
        labels = [", ".join(map(str, label)) if np.ndim(label) else label for label in trials[column][:]]
        coords[name] = ("trial", np.array(labels)[rows])
    recording = recording.assign_coords(coords | {"trial": trials.id[:][rows]})
    return add_notes(recording, "Cut into the session's trials; layout=continuous keeps it whole.")


def _find_default_behaviour(series: dict[str, TimeSeries], path: Path) -> tuple[list[str], list[str]]:
    """Return the names of the behaviour series with usable timestamps, and a note for each other one."""
    names, notes = [], []
    for name in (name for name, item in series.items() if _is_behaviour(item)):
        try:
            if series[name].timestamps is not None:
                sort_timestamps(series[name], path)
            names.append(name)
        except WorkbenchError as error:
            notes.append(f"Left out of the behaviour: {error}.")
    return names, notes


def _build_recording(session: NWBFile, options: ReadOptions, path: Path) -> xr.Dataset:
    series, unit_tables = find_time_series(session), find_units_tables(session)
    signal_name = _choose_signal(session, list(unit_tables), series, options, path.name)
    is_continuous = options.layout == "continuous" or options.align_window
    trials = session.trials if session.trials and not is_continuous else None
    windows = None if trials is None else _read_trial_windows(trials, path.name)
    read_series = []
    if signal_name in unit_tables:
        container, bin_width = unit_tables.pop(signal_name), options.bin_width
        recording = bin_units(container, windows, options, path)
    else:
        keypoints = group_pose_series(series).get(signal_name)
        read_series = [series.pop(name) for name in keypoints or [signal_name]]
        container, bin_width = read_series[0], None
        recording = (
            _open_keypoints(read_series, options, path)
            if keypoints
            else open_signal(container, options, path)
        )
        recording = recording if windows is None else _split_into_trials(recording, windows, options)
    if trials is not None:
        recording = _add_trial_labels(recording, trials, options)
    behaviour, notes = (
        (options.behaviour_column, []) if options.behaviour_column else _find_default_behaviour(series, path)
    )
    auxiliary = {"behaviour": behaviour, "inputs": options.input_column or []}
    for name, names in auxiliary.items():
        if absent := [text for text in names if text not in series]:
            raise make_option_error(f"{name.removesuffix('s')}_column", absent[0], "series", series)
        if names:
            if "trial" not in recording.dims:
                recording = convert_steps_to_seconds(select_subset(recording, options))
            recording = _add_auxiliary_variable(
                recording, name, [series[text] for text in names], bin_width, options, path
            )
    read_series += [series[name] for name in {*behaviour, *auxiliary["inputs"]}]
    notes += describe_unreliable_rows(read_series, options)
    if interval_count := len(read_invalid_times(container)):
        notes.append(f"The intervals in invalid_times ({interval_count:,}) are missing values.")
    if unused := [
        name for name in (*unit_tables, *series) if not any(name in names for names in auxiliary.values())
    ]:
        notes.append(f"Read {signal_name}; variable= can choose {format_name_list(unused, 12)}.")
    return add_notes(recording, *notes)


@contextmanager
def open_nwb(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    with NWBHDF5IO(path, "r") as file:
        try:
            session = file.read()
        except Exception as error:  # hdmf raises many kinds, some its own
            raise WorkbenchError(f"{path.name} is not a readable NWB file: {str(error)[-200:]}") from error
        yield _build_recording(session, options, path)
