"""Validation of spike counts, and the sparse block that the codec takes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.core.errors import WorkbenchError

LocationFormatter = Callable[[int, int], str]  # formats (step, channel) for an error message


def format_position(step: int, channel: int) -> str:
    return f"step {step}, channel {channel}"


def to_count_array(counts: Any) -> np.ndarray:
    """Return `counts` as a real array, without rounding large integers. Masked entries become NaN."""
    if np.ma.is_masked(counts):
        counts = counts.astype(float).filled(np.nan)
    try:
        array = np.asarray(counts)
        if array.dtype == float and isinstance(counts, list | tuple) and (array >= 2**53).any():
            array = np.array(counts, object)  # NumPy has rounded the large integers
        if array.dtype == object:
            integers = array.astype(np.uint64)
            array = integers if (integers == array).all() else array
    except (TypeError, ValueError, OverflowError):
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise WorkbenchError("spike counts must be a rectangular array of whole numbers from 0 to 2**64 - 1")
    return array


def _validate_counts(values: np.ndarray, format_index: Callable[[int], str]) -> None:
    invalid_masks = {}
    if values.dtype.kind in "if":
        invalid_masks["negative"] = values < 0
    if values.dtype.kind == "f":
        invalid_masks["missing"] = np.isnan(values)
        invalid_masks["too large"] = values >= np.float64(2**64)
        invalid_masks["fractional"] = values != np.floor(values)
    for reason, is_invalid in invalid_masks.items():
        if is_invalid.any():
            index = int(is_invalid.argmax())
            raise WorkbenchError(
                f"the value at {format_index(index)} is {reason} ({values[index]}); "
                "spike counts are whole numbers from 0 up"
            )


def find_nonzero_bins(
    rows: np.ndarray, first_step: int = 0, format_location: LocationFormatter = format_position
) -> tuple[np.ndarray, ...]:
    """Return the step, channel and count of each nonzero bin, in time order. Raise for an invalid count."""
    step, channel = np.divmod(np.flatnonzero(rows if rows.dtype == bool else rows != 0), rows.shape[1])
    values = rows[step, channel]
    _validate_counts(
        values, lambda index: format_location(first_step + int(step[index]), int(channel[index]))
    )
    return step, channel, values.astype(np.uint64)


class SparseBlock(NamedTuple):
    """Channel c has 1 + excess[i] spikes in bin steps[i], for i in range(offsets[c], offsets[c + 1])."""

    step_count: int
    offsets: np.ndarray
    steps: np.ndarray
    excess: np.ndarray

    @classmethod
    def from_bins(
        cls, shape: tuple[int, int], step: np.ndarray, channel: np.ndarray, count: np.ndarray
    ) -> Self:
        step_count, channel_count = shape
        order = np.argsort(channel.astype(np.min_scalar_type(channel_count)), kind="stable")  # a radix sort
        offsets = np.zeros(channel_count + 1, np.int64)
        np.cumsum(np.bincount(channel, minlength=channel_count), out=offsets[1:])
        return cls(
            step_count, offsets, step.astype(np.int32)[order], (count[order] - np.uint64(1)).view(np.int64)
        )

    @property
    def counts(self) -> np.ndarray:
        return self.excess.view(np.uint64) + np.uint64(1)

    def write_dense(self, output: np.ndarray) -> np.ndarray:
        """Write the counts into the zeroed (time, channel) array `output`, and return it."""
        output[self.steps, np.repeat(np.arange(output.shape[1]), np.diff(self.offsets))] = self.counts
        return output
