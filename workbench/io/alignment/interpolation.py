"""Evaluate timestamped variables, such as behaviour, at the steps of a recording."""

from collections.abc import Sequence

import numpy as np

from workbench.io.names import split_words

_MAX_GAP = 2.5  # sampling intervals: nothing is interpolated across a longer gap
_MIN_COVERAGE = 0.5  # of a step, for its mean
_MAX_DISCRETE_LEVELS = 16
_PERIOD_BY_UNITS = dict.fromkeys(("rad", "radian", "radians"), 2 * np.pi) | dict.fromkeys(
    ("deg", "degree", "degrees"), 360.0
)
_ANGLE_WORDS = {"angle", "heading", "hd", "direction", "orientation", "azimuth", "yaw", "phase", "theta"}


def infer_angular_period(name: str, units: str, values: np.ndarray) -> float | None:
    """Return 2π or 360 if the units, or the name and the range of `values`, identify a wrapped angle."""
    words, finite = split_words(name), values[np.isfinite(values)]
    if not len(finite):
        return None
    extent = np.ptp(finite)
    if period := _PERIOD_BY_UNITS.get(units.lower() or "".join(words[-1:])):
        return period if extent < 1.01 * period else None
    periods = (2 * np.pi, 360.0) if _ANGLE_WORDS.intersection(words) else ()
    return next((period for period in periods if 0.9 * period < extent < 1.01 * period), None)


def interpolate_values(
    time: np.ndarray, values: np.ndarray, query_times: np.ndarray, period: float | None
) -> np.ndarray:
    """Interpolate (time, column) `values` linearly, along the shorter arc of a `period`. Gaps are NaN."""
    next_index = np.searchsorted(time, query_times).clip(1, len(time) - 1)
    interval = time[next_index] - time[next_index - 1]
    weight = (query_times - time[next_index - 1]) / np.maximum(interval, 1e-12)
    before, after = values[next_index - 1], values[next_index]
    interpolated = before + (after - before) * weight[..., None]
    if period:
        lower_bound = np.where(np.minimum(before, after) < 0, -period / 2, 0)
        arc = (after - before + period / 2) % period - period / 2
        wrapped = (before + arc * weight[..., None] - lower_bound) % period + lower_bound
        interpolated = np.where(np.abs(after - before) > period / 2, wrapped, interpolated)
    max_interval = _MAX_GAP * np.nanmedian(np.diff(time))
    interpolated[~((weight > 0) & (weight < 1) & (interval < max_interval))] = np.nan
    is_on_sample = np.minimum(np.abs(weight), np.abs(weight - 1)) < 1e-6
    return np.where(is_on_sample[..., None], values[next_index - (weight < 0.5)], interpolated)


def _average_segments(
    time: np.ndarray, first: np.ndarray, last: np.ndarray, max_gap: float, starts: np.ndarray, width: float
) -> np.ndarray:
    """Return the mean over each [start, start + width) of the lines from `first` to `last` between `time`."""
    duration = np.diff(time)
    is_valid = np.isfinite(first + last) & (duration < max_gap) & (duration > 0)
    first, slope = np.where(is_valid, [first, (last - first) / np.where(is_valid, duration, 1)], 0)
    edges = np.stack([starts, starts + width]).clip(time[0], time[-1])
    index = (np.searchsorted(time, edges, side="right") - 1).clip(max=len(duration) - 1)
    elapsed = edges - time[index]

    def integrate(whole: np.ndarray, partial: np.ndarray) -> np.ndarray:
        return np.diff(np.concatenate([[0], np.cumsum(whole)])[index] + partial, axis=0)[0]

    area = integrate(
        (first + slope * duration / 2) * duration, (first[index] + slope[index] * elapsed / 2) * elapsed
    )
    coverage = integrate(is_valid * duration, is_valid[index] * elapsed)
    return area / np.where(coverage >= (_MIN_COVERAGE - 1e-6) * width, coverage, np.nan)


def _is_discrete(values: np.ndarray) -> bool:
    """Return whether `values` take a few levels, as a trigger, a state or a stimulus intensity does."""
    finite = values[np.isfinite(values)]
    if len(np.unique(finite[:: len(finite) // 1000 + 1])) > _MAX_DISCRETE_LEVELS:
        return False
    return len(np.unique(finite)) <= np.clip(len(finite) // 3, 2, _MAX_DISCRETE_LEVELS)


def _hold_values(
    time: np.ndarray, values: np.ndarray, starts: np.ndarray, width: float, is_change_log: bool
) -> np.ndarray:
    """Return each step's mean of `values`, which hold until the next sample, or the next change."""
    interval = np.median(np.diff(time)) if not is_change_log else max(starts.max() - time[-1], 0) + width
    max_gap = np.inf if is_change_log else _MAX_GAP * interval
    means = _average_segments(np.append(time, time[-1] + interval), values, values, max_gap, starts, width)
    # Cumulative sums leave rounding errors in the steps that hold one level.
    held = values[(np.searchsorted(time, starts + width / 2) - 1).clip(0)]
    return np.where(np.abs(means - held) < 1e-6 * np.nanmax(np.abs(values), initial=1), held, means)


def _resample_continuous(
    time: np.ndarray, values: np.ndarray, centres: np.ndarray, width: float, period: float | None
) -> np.ndarray:
    interval = np.median(np.diff(time))
    if width < 1.5 * interval:
        return interpolate_values(time, values[:, None], centres, period)[..., 0]

    def average(samples: np.ndarray) -> np.ndarray:
        return _average_segments(
            time, samples[:-1], samples[1:], _MAX_GAP * interval, centres - width / 2, width
        )

    if not period:
        return average(values)
    phase, lower_bound = values * (2 * np.pi / period), -period / 2 if (values < 0).any() else 0
    mean = np.arctan2(average(np.sin(phase)), average(np.cos(phase))) * (period / (2 * np.pi))
    return (mean - lower_bound) % period + lower_bound


def resample_columns(
    time: np.ndarray,
    values: np.ndarray,
    periods: Sequence[float | None],
    step_times: np.ndarray,
    width: float,
    is_binned: bool,
) -> np.ndarray:
    """Return (time, column) `values` at steps of `width`: averaged if they are sampled faster than that.

    `step_times` are the left edges of bins if `is_binned`, and otherwise instants. Discrete columns hold
    their level. If every row changes a level, the rows are a log of changes and hold across any gap.
    """
    values = values.astype(float, copy=False)
    is_discrete, has_values = [_is_discrete(column) for column in values.T], ~np.isnan(values).all(axis=1)
    if len(time) < 2 or not has_values.any():
        return np.full((*step_times.shape, values.shape[1]), np.nan)
    is_change_log = all(is_discrete) and bool(np.diff(values[has_values], axis=0).any(axis=1).all())
    if is_change_log:
        time, values = time[has_values], values[has_values]
    columns = [
        _hold_values(time, column, step_times, width, is_change_log)
        if is_held and not period
        else _resample_continuous(time, column, step_times + is_binned * width / 2, width, period)
        for column, period, is_held in zip(values.T, periods, is_discrete, strict=True)
    ]
    return np.stack(columns, axis=-1)
