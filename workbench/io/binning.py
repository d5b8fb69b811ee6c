"""Bin spike times into spike counts."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import SECONDS_PER_UNIT, get_valid_step_mask
from workbench.core.validation import validate_size
from workbench.io.options import ReadOptions
from workbench.io.selection import find_channel_indices

_COUNT_UNITS = "spikes per bin"
_BLOCK_SIZE = 2**14
_OVERLAP_TOLERANCE = 1e-3  # of a bin: a smaller overlap is a rounding error


class Spikes(NamedTuple):
    time: np.ndarray  # seconds
    unit: np.ndarray  # indices into `names`
    names: Sequence[str]
    trial: np.ndarray | None = None  # trial indices, if the times are relative to each trial's start

    @classmethod
    def from_trains(cls, trains: Sequence[np.ndarray], names: Sequence[str]) -> "Spikes":
        unit = np.repeat(np.arange(len(trains)), [train.size for train in trains])
        return cls(np.concatenate([train.ravel() for train in trains] or [np.empty(0)]), unit, names)

    @classmethod
    def from_labels(cls, time: np.ndarray, unit: np.ndarray, source: str) -> "Spikes":
        if time.size != unit.size:
            raise WorkbenchError(f"{source} has {time.size:,} spike times but {unit.size:,} unit labels")
        labels, unit_indices = np.unique(unit.ravel(), return_inverse=True)
        return cls(time.ravel(), unit_indices, [str(label).removesuffix(".0") for label in labels])

    def select(self, indexer: np.ndarray) -> "Spikes":
        trial = None if self.trial is None else self.trial[indexer]
        return Spikes(self.time[indexer], self.unit[indexer], self.names, trial)


def is_binned(recording: xr.Dataset) -> bool:
    """Return whether the signal holds spike counts, whose times are the left edges of bins."""
    return recording["signal"].attrs.get("units") == _COUNT_UNITS


def require_bin_width(options: ReadOptions, source: str) -> float:
    """Return `options.bin_width`; raise if it is not set."""
    if options.bin_width is None:
        raise WorkbenchError(f"{source} holds spike times; choose bins in seconds, such as bin_width=0.02")
    return options.bin_width


def convert_spike_times(
    time: np.ndarray, options: ReadOptions, source: str, units: str | None = None
) -> np.ndarray:
    """Return `time` in seconds, from its `units` or else from `options.rate`."""
    if units in SECONDS_PER_UNIT:
        return time if units == "s" else time * np.float64(SECONDS_PER_UNIT[units])
    if options.rate:
        return time.astype(float) / options.rate
    if len(time) and not (time[:1000] % 1).any() and not (time % 1).any():
        raise WorkbenchError(
            f"the spike times in {source} are whole numbers, so they may count samples; give the sampling "
            "rate, such as rate=30000, or rate=1000 for milliseconds, or rate=1 for seconds"
        )
    return time


def _compute_edge_tolerance(span: np.ndarray, width: float) -> float:
    """Return the rounding error allowed below a bin edge: in floating point, 0.3 / 0.1 < 3."""
    return min(max(1e-9, 4 * float(np.spacing(np.abs(span).max()))), width / 1000)


def _count_indices(
    index_blocks: Iterable[np.ndarray], spike_count: int, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the histogram of flat indices in the narrowest unsigned dtype, with bounded temporaries."""
    size = math.prod(shape)
    if size <= 4 * spike_count < 2**32:
        counts = np.zeros(size, np.uint32)
        for block in index_blocks:
            np.add.at(counts, block, np.uint32(1))
        return counts.astype(np.min_scalar_type(counts.max())).reshape(shape)
    index_dtype = np.uint32 if size < 2**32 else np.int64
    nonzero_indices, nonzero_counts = np.unique(
        np.concatenate([block.astype(index_dtype) for block in index_blocks]), return_counts=True
    )
    dense = np.zeros(size, np.min_scalar_type(nonzero_counts.max(initial=0)))
    dense[nonzero_indices] = nonzero_counts
    return dense.reshape(shape)


def _select_units(spikes: Spikes, options: ReadOptions) -> Spikes:
    if not options.channels:
        return spikes
    indices = find_channel_indices(spikes.names, options.channels)
    new_indices = np.full(len(spikes.names), -1)
    new_indices[indices] = np.arange(len(indices))
    spikes = spikes._replace(unit=new_indices[spikes.unit], names=[spikes.names[index] for index in indices])
    return spikes.select(spikes.unit >= 0)


def _build_count_recording(
    spikes: Spikes,
    get_bin_indices: Callable[[slice], np.ndarray],
    start_time: float,
    shape: tuple[int, int, int],
    width: float,
    source: str,
) -> xr.Dataset:
    """Count spikes into `shape`. `get_bin_indices` maps a cache-sized slice of the spikes to their bins."""
    description = f"{source} at bin_width={width:g}"
    validate_size(shape, description, itemsize=1)
    validate_size(shape[1:2], description, itemsize=32)  # the time coordinate and its validation

    def get_flat_indices(start: int) -> np.ndarray:
        block = slice(start, start + _BLOCK_SIZE)
        step = (
            get_bin_indices(block)
            if spikes.trial is None
            else get_bin_indices(block) + spikes.trial[block] * float(shape[1])
        )
        return step.astype(np.int64) * shape[2] + spikes.unit[block]

    counts = _count_indices(
        map(get_flat_indices, range(0, len(spikes.time) or 1, _BLOCK_SIZE)), len(spikes.time), shape
    )
    time = np.round(start_time + width * np.arange(shape[1]), 12)
    return xr.Dataset(
        {"signal": (("trial", "time", "channel"), counts, {"units": _COUNT_UNITS})},
        {"time": ("time", time, {"units": "s"}), "channel": list(spikes.names)},
    )


def _validate_spike_times(spikes: Spikes, source: str) -> Spikes:
    """Return `spikes` with finite float64 times."""
    if not len(spikes.time):
        raise WorkbenchError(f"{source} holds no spikes")
    if not np.isfinite(spikes.time).all():
        unit = spikes.names[spikes.unit[np.isfinite(spikes.time).argmin()]]
        raise WorkbenchError(f"a spike time of unit {unit} in {source} is missing or infinite")
    if spikes.time.dtype == np.float32:
        # Use the upper bound of each rounding interval, so that a spike on an edge stays in its bin.
        return spikes._replace(time=spikes.time + np.abs(np.spacing(spikes.time)).astype(float) / 2)
    return spikes._replace(time=spikes.time.astype(float, copy=False))


def bin_spikes(spikes: Spikes, options: ReadOptions, source: str) -> xr.Dataset:
    """Return spike counts in left-closed bins, labelled by their left edge.

    Bins lie on multiples of the width, from the first spike to the last, or else tile `time_range`, or
    `align_window` around each of the times in `options.events`.
    """
    if options.align_window:
        return _bin_around_events(spikes, options, source)
    width, spikes = require_bin_width(options, source), _validate_spike_times(spikes, source)
    span = np.array([spikes.time.min(), spikes.time.max()])
    origin = options.time_range[0] if options.time_range else 0.0
    shift = _compute_edge_tolerance(span, width) - origin
    first_bin, last_bin = np.floor((span + shift) / width)
    if options.time_range:
        start, stop = options.time_range
        if last_bin < 0 or span[0] >= stop:
            raise WorkbenchError(
                f"time_range={start:g},{stop:g} holds no spikes; they run from {span[0]:.10g} to "
                f"{span[1]:.10g} s"
            )
        first_bin, last_bin = 0, _count_whole_bins(stop - start, width) - 1
    trial_count = 1 if spikes.trial is None else int(spikes.trial.max()) + 1
    spikes = _select_units(spikes, options)

    def get_bin_indices(block: slice) -> np.ndarray:
        return np.floor((spikes.time[block] + shift) / width) - first_bin

    if options.time_range:
        bin_indices = get_bin_indices(slice(None))
        spikes = spikes.select((bin_indices >= 0) & (bin_indices <= last_bin))
    shape = (trial_count, int(min(last_bin - first_bin + 1, 1e18)), len(spikes.names))
    return _build_count_recording(spikes, get_bin_indices, origin + first_bin * width, shape, width, source)


def _count_whole_bins(duration: np.ndarray | float, width: float) -> np.ndarray:
    bin_counts = np.floor(np.asarray(duration) / width + 1e-6)
    if bin_counts.max() < 1:
        raise WorkbenchError(f"bin_width={width:g} is longer than the {np.max(duration):g} s to be binned")
    return np.maximum(bin_counts, 0)


def bin_trials(spikes: Spikes, windows: np.ndarray, options: ReadOptions, source: str) -> xr.Dataset:
    """Return counts in the whole bins of each (start, stop) window. `time_range` is relative to its start."""
    width, spikes = (
        require_bin_width(options, source),
        _select_units(_validate_spike_times(spikes, source), options),
    )
    spikes = spikes.select(np.argsort(spikes.time, kind="stable"))
    tolerance, (start_offset, stop_offset) = (
        _compute_edge_tolerance(windows, width),
        options.time_range or (0.0, np.inf),
    )
    start = windows[:, 0] + start_offset
    length = _count_whole_bins(np.minimum(windows[:, 1], windows[:, 0] + stop_offset) - start, width)
    validate_size((len(start), length.max(), len(spikes.names)), f"{source} at bin_width={width:g}", 1)
    begin, end = np.searchsorted(spikes.time, [start - tolerance, start + length * width - tolerance])
    trial = np.repeat(np.arange(len(start)), end - begin)
    spikes = spikes.select(np.concatenate([np.arange(*edges) for edges in zip(begin, end, strict=True)]))
    bin_indices = np.floor((spikes.time - start[trial] + tolerance) / width).clip(0, length[trial] - 1)
    shape = (len(start), int(length.max()), len(spikes.names))
    recording = _build_count_recording(
        spikes._replace(trial=trial), bin_indices.__getitem__, start_offset, shape, width, source
    )
    recording = recording.assign_coords(onset=("trial", windows[:, 0]))
    if length.min() == length.max():
        return recording
    recording = recording.assign_coords(length=("trial", length.astype(np.int64)))
    return mask_counts(recording, ~get_valid_step_mask(length, int(length.max()))[..., None])


def _bin_around_events(spikes: Spikes, options: ReadOptions, source: str) -> xr.Dataset:
    """Return a trial for each event. Bins beyond the spikes, by more than their longest gap, are NaN."""
    if spikes.trial is not None and spikes.trial.any():
        raise WorkbenchError(
            f"align_to= needs times on the session's clock, but those in {source} restart in each trial; "
            "select a part of each trial with time_range="
        )
    windows = options.events[:, None] + np.array([0, options.align_window[1]])
    options = options.replace(time_range=options.align_window)
    recording = bin_trials(spikes._replace(trial=None), windows, options, source)
    time = np.sort(spikes.time, kind="stable").astype(float, copy=False)
    margin = max(np.diff(time).max(initial=0), options.bin_width)
    observed = np.array([[time[0] - margin, time[-1] + margin]])
    bin_starts = options.events[:, None] + recording["time"].values
    return mask_counts(recording, find_unobserved_bins(observed, bin_starts, options.bin_width)[..., None])


def find_overlaps(intervals: np.ndarray, begin: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return whether each closed range [begin, end] overlaps one of the half-open `intervals`."""
    starts, stops = np.sort(intervals, axis=0).T
    return np.searchsorted(starts, end, side="right") > np.searchsorted(stops, begin, side="right")


def find_overlapping_bins(intervals: np.ndarray, bin_starts: np.ndarray, width: float) -> np.ndarray:
    """Return the mask of bins that overlap one of the (start, stop) rows of `intervals`."""
    tolerance = _OVERLAP_TOLERANCE * width
    return find_overlaps(intervals, bin_starts + tolerance, bin_starts + width - tolerance)


def find_unobserved_bins(observed: np.ndarray, bin_starts: np.ndarray, width: float) -> np.ndarray:
    """Return the mask of bins that are not wholly within the union of the `observed` intervals."""
    starts, stops = np.sort(observed, axis=0).T
    gaps = np.column_stack([[-np.inf, *stops], [*starts, np.inf]])
    return find_overlapping_bins(
        gaps[gaps[:, 1] - gaps[:, 0] > _OVERLAP_TOLERANCE * width], bin_starts, width
    )


def mask_counts(recording: xr.Dataset, is_missing: np.ndarray) -> xr.Dataset:
    """Return `recording` with NaN where `is_missing`. Counts stay integers if nothing is missing."""
    if not is_missing.any():
        return recording
    signal = recording["signal"]
    validate_size(signal.shape, "the spike counts", itemsize=4)
    values = signal.values.astype(np.float32)
    np.copyto(values, np.nan, where=is_missing)
    return recording.assign(signal=signal.copy(data=values))


def find_trial_spans(time: np.ndarray, trial: np.ndarray) -> np.ndarray | None:
    """Return each trial's first and last time if the trials are disjoint in time, or else None."""
    first, last = np.full((2, trial.max() + 1), [[np.inf], [-np.inf]])
    np.minimum.at(first, trial, time)
    np.maximum.at(last, trial, time)
    order = np.argsort(first)
    return (
        np.column_stack([first, last])
        if len(order) > 1 and (first[order][1:] > last[order][:-1]).all()
        else None
    )
