"""Assign timestamps, which may be jittered, rounded or have gaps, to a regular grid."""

import numpy as np

from workbench.core.errors import WorkbenchError

_JITTER_TOLERANCE = 0.1  # of a step
_MAX_GRID_GROWTH = 1000  # grid steps for each timestamp
_CLOCK_TOLERANCE = 0.25  # of a step, for the intervals of a free-running clock
_CLOCK_WINDOW = 50  # intervals over which such a clock must keep its rate
_CHUNK_SIZE = 2**15  # timestamps that fit in the CPU cache


def is_regular(time: np.ndarray) -> bool:
    """Return whether `time` increases in equal steps."""
    shortest, longest = np.inf, 0.0
    for start in range(0, len(time) - 1, _CHUNK_SIZE):
        intervals = np.diff(time[start : start + _CHUNK_SIZE + 1].astype(float, copy=False))
        shortest, longest = np.minimum(shortest, intervals.min()), np.maximum(longest, intervals.max())
        if not longest < (1 + _JITTER_TOLERANCE) * shortest:
            return False
    return bool(np.isfinite(time[:1]).all())


def estimate_sampling_interval(intervals: np.ndarray) -> float:
    """Return the mean of the `intervals` that are not gaps."""
    return float(intervals[intervals <= 1.7 * np.median(intervals)].mean())


def _is_linear(time: np.ndarray, step_counts: np.ndarray) -> bool:
    """Return whether timestamps that are `step_counts` steps apart stay near one straight line."""
    if len(time) <= 10:
        return False
    index = np.concatenate([[0], np.cumsum(step_counts)])
    index, time = index - index.mean(), time - time.mean()
    residual = time * (index @ index) / (index @ time) - index
    return bool(np.ptp(residual) < (0.7 if len(time) > 50 else 0.4))  # few timestamps can align by chance


def _has_short_outliers(step_counts: np.ndarray) -> bool:
    """Return whether the shortest intervals are outliers. Between real gaps, they would be consecutive."""
    is_short = step_counts == 1
    typical_count = np.count_nonzero(np.abs(step_counts / np.median(step_counts) - 1) < _CLOCK_TOLERANCE)
    is_isolated = is_short.mean() < 0.05 or not (is_short[1:] & is_short[:-1]).any()
    is_majority = typical_count > max(2 * is_short.sum(), len(step_counts) / 2)
    return bool(typical_count >= 20 and is_majority and is_isolated)


def _count_clock_steps(intervals: np.ndarray) -> np.ndarray | None:
    """Return the step counts of a clock with jitter, dropped frames and stalls, or None if it is not one.

    After a stall, a camera's buffered frames are timestamped in a burst. They fill the steps of the stall.
    """
    is_single_step = np.abs(intervals - np.median(intervals)) < _CLOCK_TOLERANCE * np.median(intervals)
    if len(intervals) < _CLOCK_WINDOW or is_single_step.mean() < 0.5:
        return None
    lengths = intervals / intervals[is_single_step].mean()
    residuals = lengths - np.rint(lengths)
    is_on_grid = (np.abs(residuals) < _CLOCK_TOLERANCE) & (lengths > 0.5)
    drift = np.cumsum(np.concatenate([[0], residuals * is_on_grid]))
    max_drift = np.abs(drift[_CLOCK_WINDOW:] - drift[:-_CLOCK_WINDOW]).max()
    if is_on_grid.mean() < 0.95 or max_drift > _JITTER_TOLERANCE * _CLOCK_WINDOW:
        return None
    # Round each run of irregular intervals cumulatively, so that it keeps its total duration.
    carry = np.cumsum(np.concatenate([[0], residuals]))
    run_start = np.maximum.accumulate(np.arange(len(carry)) * np.concatenate([[True], is_on_grid]))
    corrections = np.diff(np.rint(carry - carry[run_start]))
    step_counts = np.rint(lengths) + corrections * ~is_on_grid
    gap_counts = np.cumsum(np.concatenate([[0], step_counts - 1]))
    shifts = gap_counts - np.minimum.accumulate(gap_counts[::-1])[::-1]
    is_burst = np.concatenate([lengths < 1 - _CLOCK_TOLERANCE, [False]])
    has_jitter = residuals[is_single_step].std() > 1e-3  # on an exact clock, a burst is a duplicate row
    if shifts[0] or shifts[~(is_burst & has_jitter)].any():
        return None
    return step_counts - np.diff(shifts)


def _count_steps(time: np.ndarray) -> np.ndarray:
    """Return the number of grid steps between consecutive timestamps."""
    intervals = np.diff(time)
    if intervals.all():
        # 512 Hz written to the millisecond has some intervals of 1 ms, which must not set the step.
        step_counts = np.rint(intervals / estimate_sampling_interval(intervals)).clip(1)
        if _is_linear(time, step_counts):
            return step_counts
    if (clock_step_counts := _count_clock_steps(intervals)) is not None:
        return clock_step_counts
    if not intervals.all():
        raise WorkbenchError(f"the time {time[intervals.argmin()]:.10g} appears twice")
    step = intervals[intervals < 1.5 * intervals.min()].mean()
    step_counts = np.rint(intervals / step)
    is_off_grid = np.abs(intervals / step - step_counts) > _JITTER_TOLERANCE
    if _has_short_outliers(step_counts):
        step, is_off_grid = np.median(intervals), step_counts == 1
    elif not is_off_grid.any() or _is_linear(time, step_counts):
        return step_counts
    index = is_off_grid.argmax()
    raise WorkbenchError(
        f"the times lie on no regular grid: {time[index]:.10g} to {time[index + 1]:.10g} is not a whole "
        f"number of steps of {step:.6g}; resample the recording first"
    )


def compute_grid_indices(time: np.ndarray) -> np.ndarray:
    """Return the index of each increasing timestamp on a regular grid that starts at the first."""
    if is_regular(time):
        return np.arange(len(time))
    step_counts = _count_steps(time := time.astype(float, copy=False))
    if step_counts.sum() > _MAX_GRID_GROWTH * len(time):
        index = step_counts.argmax()
        raise WorkbenchError(
            f"the times jump from {time[index]:.10g} to {time[index + 1]:.10g} in steps of "
            f"{np.ptp(time) / step_counts.sum():.6g}; split the recording into trials there"
        )
    return np.concatenate([[0], np.cumsum(step_counts)]).astype(np.int64)


def find_late_timestamps(time: np.ndarray, grid_indices: np.ndarray) -> np.ndarray:
    """Return the mask of timestamps in a burst: those less than half a step before the next."""
    is_late = np.zeros(len(time), bool)
    is_late[1:-1] = np.diff(time[1:]) < 0.5 * (time[-1] - time[0]) / max(grid_indices[-1], 1)
    return is_late


def interpolate_grid_times(time: np.ndarray, grid_indices: np.ndarray) -> np.ndarray:
    """Return the time of every grid step, interpolated where its timestamp is absent or late."""
    is_reliable = ~find_late_timestamps(time, grid_indices)
    if grid_indices[-1] < len(time) and is_reliable.all():
        return time
    steps = np.arange(grid_indices[-1] + 1)
    return np.interp(steps, grid_indices[is_reliable], time[is_reliable]).astype(time.dtype)
