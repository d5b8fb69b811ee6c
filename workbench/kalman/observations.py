"""Reduce observations of any number of channels to evidence about the state (Jungbacker and Koopman 2015).

Whitened, y = C x + v becomes ỹ = C̃ x + N(0, I). A rotation then leaves at most one number for each
state that depends on x; the rest only add to the likelihood's constant.
"""

import numpy as np

from workbench.core.recording import get_valid_step_mask
from workbench.inference.linalg import (
    add_product,
    cholesky,
    kernel,
    multiply_matrices,
    set_zero,
    sum_row_squares,
    triangularise,
    write_row,
)
from workbench.inference.simd import (
    VECTOR_WIDTH,
    allocate_padded,
    as_writeable_contiguous,
    axpy,
    load_masked,
    load_vector,
    nan_to_zero,
    store_vector,
    sum_vector,
    unit_vector,
    zero_vector,
)
from workbench.inference.smoother import Evidence, map_slices

# Steps with the same channels share one rotation above both of these thresholds.
_MIN_SHARED_STEPS, _MIN_SHARED_OPERATIONS = 64, 100_000
_BLOCK_ROWS = 16  # small enough to stay in the CPU cache


def group_indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct non-negative label, in increasing order of label."""
    order = np.argsort(labels.astype(np.min_scalar_type(labels.max(initial=0))), kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []


class ObservationMask:
    """The channels observed at each step. It depends only on the data, so EM computes it once."""

    def __init__(self, y: np.ndarray, trial_lengths: np.ndarray) -> None:
        trial_count, step_count, channel_count = y.shape
        self.trial_lengths = trial_lengths
        self.is_valid = get_valid_step_mask(trial_lengths, step_count)  # false on padding
        self.pattern_index = np.zeros((trial_count, step_count), np.int64)  # into `patterns`
        self.patterns = np.ones((1, channel_count), bool)  # (pattern, channel); true is observed
        is_missing = np.isnan(y)
        if np.count_nonzero(is_missing):
            is_incomplete = is_missing.any(axis=2) & self.is_valid
            missing_rows = is_missing[is_incomplete]
            bits = np.packbits(missing_rows, axis=1)
            keys = bits.view(f"V{bits.shape[1]}" if bits.shape[1] > 2 else f"u{bits.shape[1]}").ravel()
            _, first_rows, index = np.unique(keys, return_index=True, return_inverse=True)
            self.pattern_index[is_incomplete] = index + 1
            self.patterns = np.concatenate([self.patterns, ~missing_rows[first_rows]])


@kernel
def _collapse_rows(
    y: np.ndarray,
    rows: np.ndarray,
    pattern_index: np.ndarray,
    C: np.ndarray,
    R: np.ndarray,
    offset: np.ndarray,
    channels: np.ndarray,
    augmented_R: np.ndarray,
    workspace: np.ndarray,
    W: np.ndarray,
    z: np.ndarray,
) -> float:
    """Collapse steps one at a time. R is (time or 1, 1, channel) when it is diagonal."""
    step_count, k, n = y.shape[1], W.shape[1], W.shape[2]
    triangle, whitened, deviance = workspace[:n], workspace[n:], 0.0
    for row in rows:
        trial, t = row // step_count, row % step_count
        C_t, R_t = C[min(t, len(C) - 1)], R[min(t, len(R) - 1)]
        observed_count = 0
        for channel in range(y.shape[2]):
            if not np.isnan(y[trial, t, channel]):
                channels[observed_count] = channel
                observed_count += 1
        for i in range(observed_count):
            channel = channels[i]
            scale = 1.0
            if len(R_t) == 1:
                scale = 1 / np.sqrt(R_t[0, channel])
                deviance += np.log(R_t[0, channel])
            residual = y[trial, t, channel] - offset[channel]
            for c in range(0, n + 1, VECTOR_WIDTH):
                augmented_row = axpy(residual, unit_vector(n - c), load_masked(C_t, channel, c, n - c))
                store_vector(whitened, i, c, axpy(scale, augmented_row, zero_vector()))
        if len(R_t) > 1:
            for i in range(observed_count):
                for j in range(observed_count):
                    augmented_R[i, j] = R_t[channels[i], channels[j]]
                for j in range(n + 1):
                    augmented_R[i, observed_count + j] = whitened[i, j]
                for j in range(observed_count + n + 1, augmented_R.shape[1]):
                    augmented_R[i, j] = 0.0
            cholesky(augmented_R[:observed_count])
            for i in range(observed_count):
                deviance += 2 * np.log(augmented_R[i, i])
                for j in range(n + 1):
                    whitened[i, j] = augmented_R[i, observed_count + j]
        reduced = whitened
        if observed_count > k:
            set_zero(triangle)
            triangularise(triangle, whitened[:observed_count])
            for i in range(observed_count):
                deviance += whitened[i, n] * whitened[i, n]
            reduced = triangle
        for i in range(min(observed_count, k)):
            for j in range(n):
                W[pattern_index[trial, t], i, j] = reduced[i, j]
            z[trial, t, i] = reduced[i, n]
        deviance += observed_count * np.log(2 * np.pi)
    return deviance


@kernel
def _project_rows(
    y: np.ndarray,
    rows: np.ndarray,
    offset_and_scale: np.ndarray,
    basis: np.ndarray,
    basis_transpose: np.ndarray,
    whitened: np.ndarray,
    reduced: np.ndarray,
    z: np.ndarray,
) -> float:
    """Write z = ((y − offset) scale) @ basis, and return the sum of squares orthogonal to the basis."""
    channel_count, residual_squares = y.shape[1], 0.0
    for start in range(0, len(rows), len(whitened)):
        block, squares, projected_squares = rows[start : start + len(whitened)], zero_vector(), 0.0
        for i, row in enumerate(block):
            for c in range(0, channel_count, VECTOR_WIDTH):
                centred = nan_to_zero(
                    axpy(-1.0, load_vector(offset_and_scale, 0, c), load_masked(y, row, c, channel_count - c))
                )
                value = axpy(load_vector(offset_and_scale, 1, c), centred, zero_vector())
                store_vector(whitened, i, c, value)
                squares = axpy(value, value, squares)
        multiply_matrices(reduced[: len(block)], whitened, basis)
        for i, row in enumerate(block):
            write_row(z, row, reduced, i)
            projected_squares += sum_row_squares(reduced, i)
        if projected_squares < 0.999 * sum_vector(squares):
            residual_squares += sum_vector(squares) - projected_squares
        elif len(basis_transpose) < channel_count:  # the difference would lose precision
            add_product(whitened[: len(block)], -1.0, reduced, basis_transpose)
            for i in range(len(block)):
                residual_squares += sum_row_squares(whitened, i)
    return residual_squares


def _collapse_shared_pattern(
    y: np.ndarray,
    rows: np.ndarray,
    is_observed: np.ndarray,
    C: np.ndarray,
    R: np.ndarray,
    offset: np.ndarray,
    W: np.ndarray,
    z: np.ndarray,
) -> float:
    """Collapse steps that observe the same channels, with one rotation. y and z have a row per step."""
    channels = np.flatnonzero(is_observed)
    observed_count, (p, n) = len(channels), C.shape
    if not observed_count:
        return 0.0
    if len(R) > 1:  # whiten first, which leaves independent channels
        R_factor = np.linalg.cholesky(R[np.ix_(channels, channels)])
        whitener, collapsed = np.linalg.inv(R_factor), np.empty((len(rows), z.shape[1]))
        whitened = (y[np.ix_(rows, channels)] - offset[channels]) @ whitener.T
        all_rows, all_channels = np.arange(len(rows)), np.ones(observed_count, bool)
        whitened_emission = whitener @ C[channels], np.ones((1, observed_count)), np.zeros(observed_count)
        deviance = _collapse_shared_pattern(
            whitened, all_rows, all_channels, *whitened_emission, W, collapsed
        )
        z[rows] = collapsed
        return float(deviance + 2 * len(rows) * np.log(R_factor.diagonal()).sum())
    k, offset_and_scale = min(observed_count, n), allocate_padded(2, p)
    offset_and_scale[:, :p] = offset, is_observed / np.sqrt(R[0])
    whitened_C = C[channels] * offset_and_scale[1, channels, None]
    rotation, W[:k] = np.linalg.qr(whitened_C) if observed_count > n else (np.eye(observed_count), whitened_C)
    basis, basis_transpose = allocate_padded(p, len(W)), allocate_padded(k, p)
    basis[channels, :k], basis_transpose[:, channels] = rotation, rotation.T

    def project_slice(part: slice) -> float:
        return _project_rows(
            y,
            rows[part],
            offset_and_scale,
            basis,
            basis_transpose,
            allocate_padded(_BLOCK_ROWS, p),
            allocate_padded(_BLOCK_ROWS, len(W)),
            z,
        )

    residual_squares = sum(map_slices(project_slice, len(rows), len(rows) * p * (k + 8) // 4))
    return float(residual_squares + len(rows) * np.log(2 * np.pi * R[0, channels]).sum())


def _partition_rows_by_frequency(
    pattern_index: np.ndarray, rows: np.ndarray, pattern_count: int, min_count: int
) -> tuple[list, np.ndarray]:
    """Return the rows of each pattern that occurs at least `min_count` times, and all other rows."""
    if len(rows) < min_count:
        return [], rows
    if pattern_count == 1:
        return [rows], rows[:0]
    pattern_index = pattern_index.ravel()[rows]
    is_common = (np.bincount(pattern_index) >= min_count)[pattern_index]
    common_rows = rows[is_common]
    return [common_rows[indices] for indices in group_indices_by_label(pattern_index[is_common])], rows[
        ~is_common
    ]


def collapse_observations(
    y: np.ndarray, mask: ObservationMask, C: np.ndarray, R: np.ndarray, offset: np.ndarray
) -> tuple[Evidence, float]:
    """Return the evidence in y = C x + offset + N(0, R), and the log-likelihood term that is constant in x.

    C is (time or 1, channel, state). R is (time or 1, channel, channel), or has one row if diagonal.
    """
    y, C, R, offset = map(as_writeable_contiguous, (y, C, R, offset))
    trial_count, step_count, p = y.shape
    n, k = C.shape[2], min(C.shape[1:])
    pattern_index, pattern_count = mask.pattern_index, len(mask.patterns)
    if len(C) > 1 or len(R) > 1:
        distinct_patterns, pattern_index = np.unique(
            pattern_index * step_count + np.arange(step_count), return_inverse=True
        )
        pattern_index, pattern_count = pattern_index.reshape(trial_count, step_count), len(distinct_patterns)
    W, z = np.zeros((pattern_count, k, n)), np.zeros((trial_count, step_count, k))

    operation_count = p * (n * n + R[0].size // 3) + 200  # to collapse one step
    min_count = max(_MIN_SHARED_STEPS, _MIN_SHARED_OPERATIONS // operation_count)
    common_rows, rare_rows = _partition_rows_by_frequency(
        pattern_index, mask.is_valid.ravel().nonzero()[0], pattern_count, min_count
    )
    deviance = 0.0
    for rows in common_rows:
        trial, t = divmod(int(rows[0]), step_count)
        is_observed, pattern_W = mask.patterns[mask.pattern_index[trial, t]], W[pattern_index[trial, t]]
        emission = C[min(t, len(C) - 1)], R[min(t, len(R) - 1)], offset
        deviance += _collapse_shared_pattern(
            y.reshape(-1, p), rows, is_observed, *emission, pattern_W, z.reshape(-1, k)
        )

    def collapse_slice(part: slice) -> float:
        augmented_R = allocate_padded(p, p + n + 1) if R.shape[1] > 1 else np.empty((0, 0))
        scratch = np.empty(p, np.int64), augmented_R, allocate_padded(p + n, n + 1)
        return _collapse_rows(y, rare_rows[part], pattern_index, C, R, offset, *scratch, W, z)

    if len(rare_rows):
        deviance += sum(map_slices(collapse_slice, len(rare_rows), len(rare_rows) * operation_count))
    return Evidence(W, pattern_index, z, mask.trial_lengths), -0.5 * deviance
