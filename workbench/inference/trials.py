"""The trials of one model as NumPy arrays, or those of a batch of models as tensors on a device.

Code above this module is written once for both. In its shapes, "..." is no axis for NumPy, and the model axis
on a device.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from workbench.core.backend import Array, Backend, get_namespace


class TrialGroups(NamedTuple):
    """Trials with the same length and gaps, which share a factorisation as the columns of one system."""

    trial_index: Array  # (model, group, column); unused columns refer to an empty trial
    column_index: Array  # (model, trial): into the flattened (group, column)


class Trials(NamedTuple):
    """Observations and their inputs."""

    y: Array  # (..., trial, time, channel)
    u: Array  # (..., trial, time, input)
    patterns: Array  # (..., pattern, channel); true is observed
    pattern_index: Array  # (..., trial, time); the pattern of padding has no observed channel
    length: Array  # (..., trial)
    groups: TrialGroups | None = None  # only on a device

    def select(self, trials: np.ndarray, step_count: int) -> "Trials":
        """Return the first `step_count` steps of `trials`, with only the patterns that they use."""
        used, index = np.unique(self.pattern_index[trials, :step_count], return_inverse=True)
        y, u = self.y[trials, :step_count], self.u[trials, :step_count]
        return Trials(y, u, self.patterns[used], index.reshape(y.shape[:2]), self.length[trials])

    def find_valid_steps(self) -> Array:
        """Return the (..., trial, time) mask that is false on padding."""
        steps = get_namespace(self.length).arange(self.y.shape[-2], device=self.length.device)
        return steps < self.length[..., None]


def stack_padded(
    arrays: Sequence[np.ndarray], backend: Backend, fill_value: float = 0, min_shape: Sequence[int] = ()
) -> Array:
    """Return `arrays` on the device along a new first axis, each padded at the end of its own axes."""
    shapes = [array.shape for array in arrays] + [(*min_shape, *[0] * (arrays[0].ndim - len(min_shape)))]
    shape, dtype = np.max(shapes, axis=0).tolist(), getattr(backend.xp, arrays[0].dtype.name)
    stack = backend.xp.full((len(arrays), *shape), fill_value, dtype=dtype, device=backend.device)
    for index, array in enumerate(arrays):
        stack[index, *map(slice, array.shape)] = backend.to_device(np.require(array, requirements=["C", "W"]))
    return stack


def _group_trials(trials: Trials, empty_trial: int) -> np.ndarray:
    """Return one model's `trial_index`. Large groups are divided, so most columns are used."""
    members = defaultdict(list)
    for trial in np.flatnonzero(trials.length):
        members[trials.pattern_index[trial, : trials.length[trial]].tobytes()].append(trial)
    width = -(-np.count_nonzero(trials.length) // max(len(members), 1)) or 1
    rows = [group[i : i + width] for group in members.values() for i in range(0, len(group), width)]
    return np.array([row + [empty_trial] * (width - len(row)) for row in rows or [[]]])


def stack_trials(batch: Sequence[Trials], backend: Backend) -> Trials:
    """Return the trials of each model on the device, followed by one or more empty trials of zeros."""
    shape = max(len(trials.y) for trials in batch) + 1, max(2, *(trials.y.shape[1] for trials in batch))
    padding_pattern = max(len(trials.patterns) for trials in batch)
    trial_indices = [_group_trials(trials, shape[0] - 1) for trials in batch]
    width, column_index = (
        max(index.shape[1] for index in trial_indices),
        np.zeros((len(batch), shape[0]), int),
    )
    for model, index in enumerate(trial_indices):
        column_index[model, index] = width * np.arange(len(index))[:, None] + np.arange(index.shape[1])
    y, u, patterns, pattern_index, length, _ = zip(*batch, strict=True)
    return Trials(
        stack_padded(y, backend, 0, shape),
        stack_padded(u, backend, 0, shape),
        stack_padded(patterns, backend, False, [padding_pattern + 1]),
        stack_padded(pattern_index, backend, padding_pattern, shape),
        stack_padded(length, backend, 0, shape[:1]),
        TrialGroups(stack_padded(trial_indices, backend, shape[0] - 1), backend.to_device(column_index)),
    )


def merge_axes(values: Array, first_axis: int) -> Array:
    """Return `values` with the negative `first_axis` and the next one as one axis, even if they are empty."""
    before, (outer, inner, *after) = values.shape[:first_axis], values.shape[first_axis:]
    return values.reshape(*before, outer * inner, *after)


def take_entries(table: Array, index: Array) -> Array:
    """Return table[index] of each model."""
    if isinstance(table, np.ndarray):
        return table[index] if isinstance(index, slice) else table.take(index, axis=0)
    models = get_namespace(table).arange(len(table), device=table.device)
    return table[models.reshape(-1, *[1] * (index.ndim - 1)), index]


def label_entries(index: Array, labels: Array, entry_count: int) -> Array:
    """Return the label (..., entry) of the steps that refer to each entry, which must agree, or else 0."""
    index, labels = merge_axes(index, -2), merge_axes(labels, -2)
    if isinstance(index, np.ndarray):
        entry_labels = np.zeros(entry_count, labels.dtype)
        entry_labels[index] = labels
        return entry_labels
    return labels.new_zeros(len(index), entry_count).scatter_(1, index, labels)


def sum_by_entry(rows: Array, index: Array, entry_count: int) -> Array:
    """Return the sum (..., entry, column) of the `rows` (..., row, column) that refer to each entry."""
    if isinstance(rows, np.ndarray):
        ones, column_starts = np.ones(len(rows), rows.dtype), np.arange(len(rows) + 1)
        return sparse.csc_array((ones, index, column_starts), (entry_count, len(rows))) @ rows
    totals = rows.new_zeros(len(rows), entry_count, rows.shape[2])
    return totals.scatter_add_(1, index[..., None].expand_as(rows), rows)


def sum_entries(table: Array, index: Array) -> Array:
    """Return the sum of the matrices `table` (..., entry, row, column) at `index` (..., step)."""
    if isinstance(table, np.ndarray):
        counts = np.bincount(index, minlength=1).astype(float)
        used = np.flatnonzero(counts)
        entries = used if 4 * len(used) < len(counts) else slice(len(counts))  # unused ones are not paged in
        return (counts[entries] @ merge_axes(table[entries], -2)).reshape(table.shape[1:])
    counts = sum_by_entry(table.new_ones(*index.shape, 1), index, table.shape[1])
    return (counts.mT @ merge_axes(table, -2)).reshape(len(table), *table.shape[2:])


def multiply_rows(rows: Array, matrices: Array) -> Array:
    """Return rows[..., trial, t] @ matrices[...], as one product for each model."""
    return (merge_axes(rows, -3) @ matrices).reshape(*rows.shape[:-1], matrices.shape[-1])


def dot_trials(a: Array, b: Array) -> Array:
    """Return the inner product of each trial of two (..., trial, time, column) arrays."""
    return get_namespace(a).linalg.vecdot(merge_axes(a, -2), merge_axes(b, -2))


def compute_outer_rows(C: Array) -> Array:
    """Return the flattened outer product of each row with itself, as (..., row, column × column)."""
    return merge_axes(C[..., :, None] * C[..., None, :], -2)
