"""The square-root Kalman filter and smoother passes, for trials that share their covariances.

The state is written x = mean + ε @ root, with ε standard normal. The predict and update steps are
orthogonal transformations of ε, so no state covariance is inverted or subtracted: variances stay
positive, and singular covariances need no special case. Means are rows, one for each trial.

For smoothing, the state is augmented with the previous step's ε:

    [x[t] | ε[t-1]] = [mean | ε[t-1]'s mean] + ε[t] @ [root | lag_root] + [0 | standard normal @ noise]
"""

import math
from typing import NamedTuple

import numpy as np

from workbench.inference.linalg import (
    add_product,
    cholesky,
    copy_matrix,
    has_converged,
    inline_kernel,
    internal_kernel,
    invert_triangle,
    kernel,
    macro_kernel,
    multiply_matrices,
    multiply_triangle,
    read_row,
    set_identity,
    set_zero,
    sum_row_squares,
    transpose,
    triangularise,
    write_row,
)
from workbench.inference.simd import VECTOR_WIDTH, allocate_padded, assume_contiguous_rows, load_scalar

_EMPTY = np.empty((0, 0, 0))


class Workspace(NamedTuple):
    """Scratch arrays, and the forward pass's output for the backward pass. Converged steps share a slot."""

    matrices: np.ndarray  # (9, 2 state, ·); 3, 4 and 6 must keep their zeros between forward passes
    rows: np.ndarray  # (4, trial, ·)
    slot: np.ndarray  # (time,): each step's index into `roots` and `noise`
    roots: np.ndarray  # (slot, state, ·): [root | lag_root]
    noise: np.ndarray  # (slot, state, ·)
    means: np.ndarray  # (time, trial, ·): [mean | previous ε's mean]


def allocate_workspace(
    step_count: int, trial_count: int, n: int, k: int, smoothing: bool
) -> tuple[np.ndarray, ...]:
    """Return the fields of a `Workspace` as a plain tuple, which numba unboxes much faster."""
    # Rows of an odd number of cache lines avoid cache-set conflicts along a column.
    vector_count = (math.ceil(k / VECTOR_WIDTH) + math.ceil(2 * n / VECTOR_WIDTH)) | 1
    scratch = (
        allocate_padded(9, 2 * n, vector_count * VECTOR_WIDTH),
        allocate_padded(4, trial_count, 2 * n),
        np.empty(step_count, np.int64),
    )
    if not smoothing:
        return *scratch, _EMPTY, _EMPTY, _EMPTY
    return (
        *scratch,
        allocate_padded(step_count, n, 2 * n),
        allocate_padded(step_count, n, n),
        allocate_padded(step_count, trial_count, 2 * n),
    )


@internal_kernel
def _write_product(out: np.ndarray, a: np.ndarray, b: np.ndarray, scratch: np.ndarray) -> None:
    """Set out = aᵀ b, where `out` has no padding."""
    multiply_matrices(scratch, a.T, b)
    for i in range(len(out)):
        write_row(out, i, scratch, i)


@internal_kernel
def _write_gram(out: np.ndarray, root: np.ndarray, scratch: np.ndarray) -> None:
    """Set out = rootᵀ root. Blocks above the diagonal are copied from those below it."""
    n = len(out)
    if n <= 2 * VECTOR_WIDTH:
        _write_product(out, root, root, scratch)
        return
    for c in range(0, n, VECTOR_WIDTH):
        multiply_matrices(scratch[c:, c : c + VECTOR_WIDTH], root[:, c:].T, root[:, c:])
    for i in range(n):
        for j in range(i - i % VECTOR_WIDTH + VECTOR_WIDTH, n):
            scratch[np.uintp(i), np.uintp(j)] = load_scalar(scratch, j, i)
    for i in range(n):
        write_row(out, i, scratch, i)


@internal_kernel
def _set_root(out: np.ndarray, covariance: np.ndarray) -> None:
    copy_matrix(out, covariance)
    cholesky(out)


@inline_kernel
def _compute_log_determinant(upper: np.ndarray) -> float:
    """Return log det(upper), whose diagonal is at least 1, with as few logarithms as overflow allows."""
    total, product = 0.0, 1.0
    for j in range(len(upper)):
        product *= load_scalar(upper, j, j)
        if product > 1e100:
            total, product = total + np.log(product), 1.0
    return total + np.log(product)


@macro_kernel
def run_forward_pass(
    chain: tuple,
    W: np.ndarray,
    pattern_index: np.ndarray,
    z: np.ndarray,
    trials: np.ndarray,
    smoothing: bool,
    tolerance: float,
    workspace: Workspace,
    mean: np.ndarray,
    cov: np.ndarray,
    innovation: np.ndarray,
    log_evidence: np.ndarray,
) -> None:
    """Filter `trials`, given z[t] = W[pattern_index[t]] x[t] + unit noise.

    Trial len(z) + i is a response: it starts from unit vector i, and its z and its drift are 0.
    """
    A, Q, drift, m0, P0 = chain
    n, k, matrices = mean.shape[2], z.shape[2], assume_contiguous_rows(workspace.matrices)
    state_column, width = -(-k // VECTOR_WIDTH) * VECTOR_WIDTH, 2 * n if smoothing else n
    gains, joint, propagated = (
        matrices[0, :k, : state_column + width],
        matrices[1, :n, : state_column + width],
        matrices[2, :n, :width],
    )
    state, root = joint[:, state_column:], joint[:, state_column : state_column + n]
    A_transposed, W_transposed, Q_root = matrices[3, :n, :n], matrices[4, :n, :k], matrices[5, :n, :n]
    whitener, previous_root, scratch = matrices[6, :k, :k], matrices[7, :n, :n], matrices[8, :n, :n]
    rows = assume_contiguous_rows(workspace.rows)
    current_means, previous_means, residual, whitened = (
        rows[0, :, :width],
        rows[1, :, :width],
        rows[2, :, :k],
        rows[3, :, :k],
    )
    is_time_invariant = len(A) == 1 and len(Q) == 1
    slot, converged, half_log_det = -1, False, 0.0

    for t in range(len(pattern_index)):
        same_pattern = t > 0 and pattern_index[t] == pattern_index[t - 1]
        if not (converged and same_pattern):
            slot += 1
            if not same_pattern:
                transpose(W_transposed, W[pattern_index[t]])
            if 0 < t <= len(A):
                transpose(A_transposed, A[t - 1])
            if 0 < t <= len(Q):
                _set_root(Q_root, Q[t - 1])

            # Predict: [[Q_root, 0], [root Aᵀ, I]] → [[root, lag_root], [0, noise]]
            if t == 0:
                _set_root(state, P0)
            else:
                set_identity(propagated, n)
                add_product(propagated[:, :n], 1.0, root, A_transposed)
                copy_matrix(state, Q_root)
                triangularise(state, propagated)
            converged = is_time_invariant and same_pattern and has_converged(root, previous_root, tolerance)
            if t + 1 < len(pattern_index) and pattern_index[t + 1] == pattern_index[t]:
                copy_matrix(previous_root, root)

            # Update, with S = [root | lag_root]: [[I, 0], [root Wᵀ, S]] → [[whitener⁻¹, gains], [0, S]]
            multiply_triangle(joint[:, :k], root, W_transposed)
            set_zero(gains[:, state_column:])
            set_identity(gains[:, :k], np.intp(0))
            triangularise(gains, joint)
            invert_triangle(whitener, gains)
            half_log_det = _compute_log_determinant(gains)
            if smoothing:
                copy_matrix(workspace.roots[slot], state)
                copy_matrix(workspace.noise[slot], propagated[:, n:])
            else:
                _write_gram(cov[slot], root, scratch)
        workspace.slot[t] = slot

        current_means, previous_means = previous_means, current_means
        for row, trial in enumerate(trials):
            if trial >= len(z):
                set_identity(current_means[row : row + 1], trial - len(z) if t == 0 else width)
                set_zero(residual[row : row + 1])
                continue
            if t == 0:
                read_row(current_means, row, m0, min(trial, len(m0) - 1))
            else:
                read_row(current_means, row, drift[min(trial, len(drift) - 1)], min(t, drift.shape[1]) - 1)
            read_row(residual, row, z[trial], t)
        if t > 0:
            add_product(current_means[:, :n], 1.0, previous_means, A_transposed)
        add_product(residual, -1.0, current_means, W_transposed)
        multiply_matrices(whitened, residual, whitener)
        add_product(current_means, 1.0, whitened, gains[:, state_column:])
        for row, trial in enumerate(trials):
            if smoothing:
                write_row(workspace.means[t], row, current_means, row)
            else:
                write_row(mean[trial], t, current_means, row)
            if len(innovation):
                write_row(innovation[trial], t, whitened, row)
            log_evidence[trial] -= 0.5 * sum_row_squares(whitened, row) + half_log_det


@macro_kernel
def run_backward_pass(
    step_count: int,
    trials: np.ndarray,
    tolerance: float,
    workspace: Workspace,
    mean: np.ndarray,
    cov: np.ndarray,
    cross: np.ndarray,
) -> None:
    """Smooth `trials`, and overwrite `workspace.slot` with each step's index into `cov` and `cross`."""
    n, matrices = mean.shape[2], assume_contiguous_rows(workspace.matrices)
    smoothed, stacked, epsilon_root = matrices[0, :n, : 2 * n], matrices[1, :, :n], matrices[2, :n, :n]
    root, lag_root = smoothed[:, :n], smoothed[:, n:]
    previous_state_root, previous_root, scratch = (
        matrices[5, :n, :n],
        matrices[7, :n, :n],
        matrices[8, :n, :n],
    )
    set_identity(epsilon_root, np.intp(0))  # the root of Cov(ε[t]), given every observation
    cov_index, converged, later_slot, never_converged = (
        -1,
        False,
        -1,
        workspace.slot[step_count - 1] == step_count - 1,
    )

    for t in range(step_count - 1, -1, -1):
        slot = workspace.slot[t]
        if not (converged and t > 0 and later_slot == slot == workspace.slot[t - 1]):
            cov_index = t if never_converged else cov_index + 1
            multiply_triangle(smoothed, epsilon_root, workspace.roots[slot])
            _write_gram(cov[cov_index], root, scratch)
            if t > 0:
                if len(cross):
                    multiply_matrices(previous_state_root, lag_root, workspace.roots[workspace.slot[t - 1]])
                    _write_product(cross[cov_index], root, previous_state_root, scratch)
                may_converge = workspace.slot[t - 1] == slot
                if may_converge:
                    copy_matrix(previous_root, epsilon_root)
                set_zero(epsilon_root)
                copy_matrix(stacked[:n], lag_root)
                copy_matrix(stacked[n:], workspace.noise[slot])
                triangularise(epsilon_root, stacked)
                converged = may_converge and has_converged(epsilon_root, previous_root, tolerance)
        later_slot, workspace.slot[t] = slot, cov_index

        if t < step_count - 1:
            add_product(workspace.means[t], 1.0, workspace.means[t + 1, :, n:], workspace.roots[slot])
        for row, trial in enumerate(trials):
            write_row(mean[trial], t, workspace.means[t], row)


@kernel
def run_passes(
    chain: tuple,
    evidence: tuple,
    groups: np.ndarray,
    smoothing: bool,
    tolerance: float,
    workspace_arrays: tuple,
    posterior: tuple,
) -> None:
    """Run the passes for each row of `groups`: its offset in `cov`, followed by its trial indices."""
    W, pattern_index, z, length = evidence
    mean, cov, cross, cov_index, innovation, log_evidence = posterior
    workspace = Workspace(*workspace_arrays)
    for index in range(len(groups)):
        cov_offset, trials = groups[index, 0], groups[index][1:]
        step_count = length[trials[0]]
        patterns = pattern_index[trials[0]][:step_count]
        group_cov = cov[cov_offset:]
        run_forward_pass(
            chain, W, patterns, z, trials, smoothing, tolerance, workspace, mean, group_cov, innovation,
            log_evidence,
        )  # fmt: skip
        if smoothing:
            run_backward_pass(step_count, trials, tolerance, workspace, mean, group_cov, cross[cov_offset:])
        for trial in trials:
            for t in range(step_count):
                cov_index[trial, t] = cov_offset + workspace.slot[t]
