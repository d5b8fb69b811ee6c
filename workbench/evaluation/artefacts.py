"""The screen that treats isolated gross artefacts, such as a logger's −9999, as missing."""

from functools import cache

import numpy as np
import xarray as xr

from workbench.core.formatting import format_count, format_name_list
from workbench.core.recording import flatten_features, get_trial_lengths, get_valid_step_mask

# An artefact is this many times farther from its channel's median than the farthest inlier.
MIN_GAP_RATIO = 10
MIN_COUNT_GAP_RATIO = 1000  # for a high value among counts, where a burst can fill one bin
MIN_STEP_RATIO = 2  # to the largest change in one step of the same feature in another channel
MAX_ARTEFACT_FRACTION = 0.01
MAX_RUN_STEPS = 3

_MIN_VALUES = 20
_SAMPLE_SIZE = 1000
_MAX_BATCHED_STEPS = 2000


def _find_candidate_channels(rows: np.ndarray) -> np.ndarray:
    """Return the columns whose range exceeds MIN_GAP_RATIO / 2 times a subsample's interquartile range."""
    sample = np.sort(rows[:: -(-len(rows) // _SAMPLE_SIZE)].astype(float), axis=0)  # NaN sorts last
    counts = np.count_nonzero(~np.isnan(sample), axis=0)
    low, high = np.take_along_axis(sample, (np.outer([0.25, 0.75], counts)).astype(int), axis=0)
    full_range = np.fmax.reduce(rows, axis=0).astype(float) - np.fmin.reduce(rows, axis=0)
    return np.flatnonzero(~(full_range <= MIN_GAP_RATIO / 2 * (high - low)))


def _get_max_outlier_count(value_count: np.ndarray | int) -> np.ndarray:
    return np.maximum(MAX_RUN_STEPS, np.int64(MAX_ARTEFACT_FRACTION * value_count))


def _has_gap(values: np.ndarray) -> np.ndarray:
    """Return whether each row's absolute deviations have a gap of MIN_GAP_RATIO among the largest."""
    values = np.sort(values)  # NaN sorts last
    counts = np.count_nonzero(~np.isnan(values), axis=1, keepdims=True)
    median = np.take_along_axis(values, np.hstack([counts - 1, counts]) // 2, axis=1).mean(1, keepdims=True)
    deviations = np.sort(np.abs(values - median))
    is_gap = (deviations[:, 1:] > MIN_GAP_RATIO * deviations[:, :-1]) & (deviations[:, :-1] > 0)
    return (is_gap & (np.arange(1, values.shape[1]) >= counts - _get_max_outlier_count(counts))).any(axis=1)


def _find_outliers(values: np.ndarray) -> np.ndarray:
    """Return the mask of gross outliers among one channel's observed `values`."""
    if len(values) < _MIN_VALUES:
        return np.zeros(len(values), bool)
    deviations = np.abs(values - (median := np.median(values)))
    tail_size = 1 + _get_max_outlier_count(len(values))
    tail = np.sort(np.partition(deviations, -tail_size)[-tail_size:])
    gaps = np.flatnonzero((tail[1:] > MIN_GAP_RATIO * tail[:-1]) & (tail[:-1] > 0))
    if not len(gaps):
        return np.zeros(len(values), bool)
    max_inlier_deviation = tail[gaps[0]]
    is_outlier = deviations > max_inlier_deviation
    inliers = values[~is_outlier]
    if inliers.min() >= 0 and not (inliers % 1).any():  # counts
        return is_outlier & ((values < 0) | (deviations > MIN_COUNT_GAP_RATIO * max_inlier_deviation))
    if np.quantile(inliers, 0.75) == median:  # sparse events, such as deconvolved calcium, have no scale
        return is_outlier & (values < median)
    return is_outlier


def _find_largest_step(values: np.ndarray, is_valid_step: np.ndarray) -> float:
    """Return the largest change in one step between the inliers of `values`, (trial, time, channel)."""
    largest_step = 0.0
    for channel in np.moveaxis(values, 2, 0):
        channel = np.where(is_valid_step, channel.astype(float), np.nan)
        # A sentinel such as -9999 is an extreme, but is no outlier if it is frequent.
        is_inlier = (channel > np.fmin.reduce(channel, None)) & (channel < np.fmax.reduce(channel, None))
        is_inlier[is_inlier.copy()] = ~_find_outliers(channel[is_inlier])
        largest_step = np.nanmax(np.abs(np.diff(np.where(is_inlier, channel, np.nan))), initial=largest_step)
    return largest_step


def _find_channel_artefacts(values: np.ndarray, is_valid_step: np.ndarray) -> np.ndarray:
    """Return the (trial, step) rows of one channel's outliers that are in runs of at most MAX_RUN_STEPS."""
    is_observed = is_valid_step & ~np.isnan(values)
    is_outlier = _find_outliers(values[is_observed])
    positions = np.flatnonzero(is_observed)[is_outlier]
    trials, steps = np.divmod(positions, values.shape[1])
    # A run ends at an inlier or at the end of its trial, but not at a missing value.
    run_ids = np.cumsum(~is_outlier)[is_outlier] + trials
    return np.column_stack([trials, steps])[np.bincount(run_ids)[run_ids] <= MAX_RUN_STEPS]


def mask_artefacts(recording: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the recording with NaN for its artefacts, and a table of them, which is empty if it has none.

    Lazy recordings, and those with trials too short to show that a value is isolated, are not screened.
    """
    if recording["signal"].chunks or recording.sizes["time"] <= MAX_RUN_STEPS:
        return recording, xr.Dataset()
    signal = flatten_features(recording)
    values = signal.values
    is_valid_step = get_valid_step_mask(get_trial_lengths(recording), values.shape[1])
    rows = values.reshape(-1, values.shape[2])
    candidates = _find_candidate_channels(rows)
    if len(rows) <= _MAX_BATCHED_STEPS:  # many short channels are slow to examine one at a time
        candidates = candidates[_has_gap(rows.T[np.ix_(candidates, is_valid_step.ravel())].astype(float))]
    feature_count = recording["signal"].sizes.get("feature", 0)

    @cache
    def get_min_deviation(feature: int) -> float:
        return MIN_STEP_RATIO * _find_largest_step(values[..., feature::feature_count], is_valid_step)

    indices = []
    for channel in candidates:
        channel_values = values[..., channel].astype(float)
        positions = _find_channel_artefacts(channel_values, is_valid_step)
        if feature_count and len(positions):  # a part at rest may briefly move as abruptly as the others do
            deviations = np.abs(channel_values[*positions.T] - np.nanmedian(channel_values[is_valid_step]))
            positions = positions[deviations > get_min_deviation(channel % feature_count)]
        indices += [(trial, step, channel) for trial, step in positions]
    if not indices:
        return recording, xr.Dataset()
    trials, steps, channels = np.transpose(sorted(indices))
    table = {
        "artefact_trial": ("artefact", signal["trial"].values[trials]),
        "artefact_time": ("artefact", signal["time"].values[steps], signal["time"].attrs),
        "artefact_channel": ("artefact", signal["channel"].values[channels]),
        "artefact_value": ("artefact", values[trials, steps, channels]),
    }
    masked = values.astype(np.result_type(np.float32, values.dtype))
    masked[trials, steps, channels] = np.nan
    masked_signal = recording["signal"].copy(deep=False, data=masked.reshape(recording["signal"].shape))
    return recording.assign(signal=masked_signal), xr.Dataset(table)


def describe_artefacts(table: xr.Dataset) -> str:
    """Return a sentence that lists the first few rows of a table from `mask_artefacts`."""
    columns = (table[f"artefact_{name}"].values for name in ("value", "channel", "trial", "time"))
    entries = [
        f"{value:.6g} in channel {channel} at trial {trial}, time {time:.8g}"
        for value, channel, trial, time in zip(*columns, strict=True)
    ]
    count = format_count(len(entries), "isolated artefact")
    return f"Artefact screening masked {count}: {format_name_list(entries, limit=2)}."
