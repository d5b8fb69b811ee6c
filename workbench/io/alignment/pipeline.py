"""Apply the read options that follow a reader: selection, alignment, resampling, joins and `min_rate`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count, format_name_list
from workbench.core.recording import AUXILIARY_AXES, as_recording, get_sampling_interval
from workbench.core.results import is_result
from workbench.io.alignment.events import Events, read_events
from workbench.io.alignment.joining import JoinedData, join_by_position, join_by_time, read_joined_data
from workbench.io.alignment.resampling import Resampler, cut_epochs, resample_recording
from workbench.io.alignment.session_times import (
    MAX_SPAN_RATIO,
    get_seconds_per_unit,
    has_clock,
    make_units_error,
)
from workbench.io.binning import is_binned
from workbench.io.options import JOINED_OPTIONS, ReadOptions
from workbench.io.provenance import add_manifest, add_notes
from workbench.io.selection import load_values, select_subset
from workbench.io.sources import open_source


def _get_reader_options(options: ReadOptions, events: Events | None) -> ReadOptions:
    """Return the options for the recording's own reader, in which `events` is an array of seconds."""
    changes: dict[str, Any] = {}
    for name in AUXILIARY_AXES:
        if getattr(options, name) is not None:
            changes[f"{name.removesuffix('s')}_column"] = None
    if events is not None:
        changes |= {"events": events.time, "time_range": None, "condition_column": None}
    return options.replace(**changes)


def _is_aligned(recording: xr.Dataset, events: Events, window: tuple[float, float]) -> bool:
    """Return whether the reader has cut these trials, as it does when it bins spike times."""
    if "onset" not in recording.coords or not np.array_equal(recording["onset"].values, events.time):
        return False
    time, step = recording["time"].values, get_sampling_interval(recording)
    return bool(math.isclose(time[0], window[0], abs_tol=1e-9) and 0 < window[1] - time[-1] < 2 * step)


def _align_trials(recording: xr.Dataset, events: Events, options: ReadOptions) -> xr.Dataset:
    """Return a labelled trial for each event whose window holds data."""
    window = options.align_window
    if not _is_aligned(recording, events, window):
        if (trial_count := recording.sizes.get("trial", 1)) > 1:
            raise WorkbenchError(
                f"align_to= needs a continuous recording, but this one has {trial_count:,} trials; select a "
                "part of each with time_range=, or read a table whole with trial_column=none"
            )
        resampler = Resampler(recording, options.resample_rate, "align_to")
        offset = float(recording["onset"][0]) if "onset" in recording.coords else 0.0
        scale = get_seconds_per_unit(recording, "align_to")
        is_implausible = np.ptp(events.time) > MAX_SPAN_RATIO * np.ptp(resampler.span)
        if not events.has_units and (is_implausible or scale != 1):
            raise make_units_error(events.source, events.time, resampler.span)
        recording = cut_epochs(resampler, events.time - offset * scale, window)
    recording = recording.assign_coords(
        {name: ("trial", values) for name, values in (events.labels | {"onset": events.time}).items()}
    )
    has_data, notes = (
        recording["signal"].notnull().values.reshape(len(events.time), -1).any(axis=1),
        events.notes,
    )
    if not has_data.any():
        raise WorkbenchError(
            f"no event in {events.source} ({events.time.min():.10g} to {events.time.max():.10g} s) has data "
            f"in align_window={window}; check that both are in seconds on one clock"
        )
    if not has_data.all():
        notes = [
            *notes,
            f"Left out, for lack of data in the window: {format_count((~has_data).sum(), 'trial')}.",
        ]
        recording = recording.isel(trial=has_data)
    if overlap_count := np.count_nonzero(np.diff(np.sort(events.time[has_data])) < np.ptp(window) - 1e-9):
        notes = [*notes, f"Windows that overlap the next, and so share data with it: {overlap_count:,}."]
    return add_notes(recording, *notes)


def _drop_inactive_units(recording: xr.Dataset, min_rate: float) -> xr.Dataset:
    counts = recording["signal"]
    if not is_binned(recording) and ("feature" in counts.dims or ((counts < 0) | (counts % 1 > 0)).any()):
        raise WorkbenchError(f"min_rate={min_rate:g} is for spike counts, and this signal holds other values")
    width = get_sampling_interval(recording) * get_seconds_per_unit(recording, "min_rate")
    rates = counts.sum(("trial", "time"), dtype=float) / (counts.count(("trial", "time")).clip(1) * width)
    if (is_active := rates.values >= min_rate * (1 - 1e-9)).all():
        return recording
    if not is_active.any():
        raise WorkbenchError(
            f"no unit reaches min_rate={min_rate:g}; the highest rate is {rates.values.max():.3g} spikes/s"
        )
    names = recording["channel"].values
    note = (
        f"Units below min_rate={min_rate:g} spikes/s are left out ({(~is_active).sum():,} of "
        f"{len(names):,}: {format_name_list(names[~is_active])})."
    )
    return add_notes(recording.assign_coords(channel=names).isel(channel=is_active), note)


def _join_untimed_data(
    recording: xr.Dataset, pending: list[JoinedData]
) -> tuple[xr.Dataset, list[JoinedData]]:
    """Join by position what cannot be joined by time, if its shape matches. Return the rest too."""
    remaining = []
    for joined in pending:
        has_times = has_clock(recording) and has_clock(joined.recording)
        if has_times or (extended := join_by_position(recording, joined)) is None:
            remaining.append(joined)
        else:
            recording = extended
    return recording, remaining


def _transform_recording(dataset: Any, events: Events | None, options: ReadOptions) -> xr.Dataset:
    recording = select_subset(dataset, options.replace(time_range=None))
    if recording["signal"].size == 0:
        return recording
    if options.resample_rate and is_binned(recording):
        raise WorkbenchError(
            "resample_rate= is for sampled signals; bin the spike times again with bin_width="
        )
    pending = [
        read_joined_data(name, options) for name in AUXILIARY_AXES if getattr(options, name) is not None
    ]
    if paths := [
        getattr(options, name) for name in JOINED_OPTIONS if isinstance(getattr(options, name), str)
    ]:
        files = map(Path, [str(recording.attrs.get("source", "")), *paths])
        files_read = [path for path in files if path.is_absolute() and path.is_file()]
        recording = add_manifest(recording, files_read, *(joined.recording for joined in pending))
    recording, pending = _join_untimed_data(recording, pending)
    if events is not None:
        recording = _align_trials(recording, events, options)
    if options.time_range:
        recording = select_subset(recording, ReadOptions(time_range=options.time_range))
    if options.resample_rate and events is None:
        recording = resample_recording(recording, options.resample_rate)
    if pending or options.min_rate:
        recording, pending = _join_untimed_data(as_recording(load_values(recording)), pending)
    for joined in pending:
        recording = join_by_time(recording, joined)
    if options.min_rate:
        recording = _drop_inactive_units(recording, options.min_rate)
    return recording


@contextmanager
def open_transformed(data: Any, options: ReadOptions) -> Iterator[xr.Dataset]:
    """Yield `data` as a recording with every option applied, or a result as it is."""
    events = read_events(data, options) if options.align_window else None
    with open_source(data, _get_reader_options(options, events)) as dataset:
        yield dataset if is_result(dataset) else _transform_recording(dataset, events, options)
