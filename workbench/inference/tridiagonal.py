"""The moments of a batch of Gaussian chains that are given by their block-tridiagonal precisions.

NumPy arrays go through compiled block elimination, and torch tensors through cyclic reduction.
"""

from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array
from workbench.inference.cyclic_reduction import TridiagonalFactor
from workbench.inference.linalg import cholesky, copy_matrix, kernel, multiply_matrices
from workbench.inference.simd import allocate_padded, as_writeable_contiguous


class TridiagonalSolution(NamedTuple):
    mean: Array  # (model, time, state)
    cov: Array  # (model, time, state, state)
    cross: Array  # (model, time - 1, state, state): Cov(x[t + 1], x[t])
    log_determinant: Array  # (model,): of the precision; not finite if that is singular


@kernel
def _eliminate_forward(
    diagonal: np.ndarray, lower: np.ndarray, shift: np.ndarray, rows: np.ndarray, gram: np.ndarray,
    mean: np.ndarray, cov: np.ndarray, gain: np.ndarray,
) -> float:  # fmt: skip
    """Write p(x[t] | x[t+1]) = N(mean[t] + x[t+1] gain[t], cov[t]), and return the log-determinant."""
    n, log_determinant, product = len(rows), 0.0, 1.0
    for t in range(len(shift)):
        # `rows` is [Schur complement | lowerᵀ | shift | I], and `gram` holds the previous step's products.
        for i in range(n):
            for j in range(n):
                rows[i, j] = diagonal[t, i, j] - (gram[i, n + j] if t else 0.0)
                rows[i, n + j] = lower[t, j, i] if t < len(lower) else 0.0
                rows[i, 2 * n + 1 + j] = i == j
            rows[i, 2 * n] = shift[t, i] - (gram[i, 2 * n] if t else 0.0)
        cholesky(rows)
        multiply_matrices(gram, rows[:, n : 3 * n + 1].T, rows)
        for i in range(n):
            for j in range(n):
                cov[t, i, j] = gram[n + 1 + i, 2 * n + 1 + j]
            for j in range(n if t < len(lower) else 0):
                gain[t, i, j] = -gram[i, 2 * n + 1 + j]
            mean[t, i] = gram[n, 2 * n + 1 + i]
            product *= rows[i, i]
            if not 1e-100 < product < 1e100:
                log_determinant, product = log_determinant + 2 * np.log(product), 1.0
    return log_determinant + 2 * np.log(product)


@kernel
def _substitute_backward(scratch: np.ndarray, mean: np.ndarray, cov: np.ndarray, cross: np.ndarray) -> None:
    """Turn the conditional moments into marginal ones. `cross` holds the gains on entry."""
    n = mean.shape[1]
    gain, cross_cov, spread = scratch[0], scratch[1], scratch[2]
    for t in range(len(cross) - 1, -1, -1):
        copy_matrix(gain, cross[t])
        multiply_matrices(cross_cov, cov[t + 1], gain)
        multiply_matrices(spread, cross[t].T, cross_cov)
        for i in range(n):
            for j in range(n):
                mean[t, j] += mean[t + 1, i] * gain[i, j]
                cov[t, i, j] += spread[i, j]
                cross[t, i, j] = cross_cov[i, j]


def solve_tridiagonal(diagonal: Array, lower: Array, shift: Array) -> TridiagonalSolution:
    """Return the moments of exp(shiftᵀx − ½ xᵀΛx) for each model.

    Λ has the blocks `diagonal` (model, time, state, state) at (t, t), and `lower` at (t + 1, t).
    """
    if not isinstance(shift, np.ndarray):
        factor = TridiagonalFactor(diagonal, lower)
        mean = factor.solve(shift[..., None])[..., 0]
        return TridiagonalSolution(mean, *factor.compute_covariances(), factor.log_determinant)
    n, arrays = shift.shape[2], [as_writeable_contiguous(array) for array in (diagonal, lower, shift)]
    *moments, log_determinant = (np.empty(a.shape) for a in (shift, diagonal, lower, shift[:, 0, 0]))
    rows, gram = allocate_padded(n, 3 * n + 1), allocate_padded(2 * n + 1, 3 * n + 1)
    for model in range(len(shift)):
        outputs = [array[model] for array in moments]
        log_determinant[model] = _eliminate_forward(*(array[model] for array in arrays), rows, gram, *outputs)
        _substitute_backward(allocate_padded(3, n, n), *outputs)
    return TridiagonalSolution(moments[0], moments[1], moments[2], log_determinant)
