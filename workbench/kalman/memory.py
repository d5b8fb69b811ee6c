"""Bounds on the memory of a fit: the most states and threads, and the refusal of what will not fit."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import psutil

from workbench.core.errors import WorkbenchError
from workbench.core.threads import get_thread_count, limit_blas_threads, map_in_threads
from workbench.kalman.sequences import Sequences

Item = TypeVar("Item")
Value = TypeVar("Value")

_MAX_STATES = 320
_BYTES_PER_THREAD_VALUE = 100  # about four times the use, so that threads leave most of the memory free
_STEPS_TO_CONVERGE = 50  # typical of the covariance recursion, from a trial's start or a gap
_MAX_COMPUTED_COVARIANCE_VALUES, _MAX_RESERVED_COVARIANCE_VALUES = 2**25, 2**29
_WORKSPACE_BYTES = 10**8  # for cross-validation and the backtest, which use a bounded part of the recording


def _count_covariance_steps(data: Sequences) -> tuple[int, int]:
    """Return the steps for which the smoother reserves a covariance, and about how many it computes.

    Trials with the same length and gaps share their covariances, which are computed until they converge.
    """
    index, lengths = data.mask.pattern_index, data.trial_lengths
    groups = {
        row[:length].tobytes(): row[:length] for row, length in zip(index, lengths, strict=True)
    }.values()
    computed = (
        min(len(row), _STEPS_TO_CONVERGE * (1 + int(np.count_nonzero(np.diff(row))))) for row in groups
    )
    return max(sum(map(len, groups)), 1), max(int(sum(computed)), 1)


def compute_state_limit(data: Sequences) -> int:
    """Return the most states that keep the smoother's covariances for `data` to about a gigabyte."""
    reserved_count, computed_count = _count_covariance_steps(data)
    value_count = min(
        _MAX_COMPUTED_COVARIANCE_VALUES / computed_count, _MAX_RESERVED_COVARIANCE_VALUES / reserved_count
    )
    return min(_MAX_STATES, int(value_count**0.5))


def validate_memory(data: Sequences, state_count: int, extra_bytes: int = 0) -> None:
    """Raise if the study of `data` with `state_count` states needs more than the available memory.

    `extra_bytes` is what the observation model needs beyond the Gaussian one.
    """
    trial_count, step_count, channel_count = data.y.shape
    bytes_per_value = 18 + 8 * (len(data.mask.patterns) > 1) + 16 * (data.u.shape[2] > 0)
    required = (
        trial_count * step_count * (bytes_per_value * channel_count + 80 * state_count + 32)
        + 40 * _count_covariance_steps(data)[1] * state_count**2
        + 48 * channel_count**2
        + _WORKSPACE_BYTES
        + extra_bytes
    )
    if required > (available := psutil.virtual_memory().available):
        raise WorkbenchError(
            f"a signal of shape {data.y.shape} needs about {required / 1e9:,.1f} GB with "
            f"states={state_count}, but {available / 1e9:,.1f} GB of memory is free; "
            "select less with channels= or time_range="
        )


def map_within_memory(
    function: Callable[[Item], Value], items: Sequence[Item], value_count: int
) -> list[Value]:
    """Return `function` of each item, in as many threads as the free memory allows.

    One call works on copies of an array of `value_count` values.
    """
    batch_size = psutil.virtual_memory().available // (_BYTES_PER_THREAD_VALUE * max(value_count, 1))
    if min(batch_size, get_thread_count(), len(items)) <= 1:
        return list(map(function, items))
    with limit_blas_threads():
        batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
        return [value for batch in batches for value in map_in_threads(function, batch)]
