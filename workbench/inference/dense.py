"""Batched factorisations of NumPy arrays or torch tensors.

Raising an error on a GPU would need a host round trip, so there a matrix that cannot be factorised gives
values that are not finite. They reach the objective, which callers read every few iterations.
"""

import numpy as np

from workbench.core.backend import Array, get_namespace


def make_identity(matrices: Array) -> Array:
    """Return one identity matrix with the size, dtype and device of `matrices`."""
    return get_namespace(matrices).eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def compute_cholesky(matrices: Array) -> Array:
    """Return the lower-triangular L with L Lᵀ = `matrices`."""
    if isinstance(matrices, np.ndarray):
        return np.linalg.cholesky(matrices)
    import torch

    factor, status = torch.linalg.cholesky_ex(matrices)
    return factor.masked_fill_(status[..., None, None] != 0, torch.nan)


def invert_cholesky(matrices: Array) -> tuple[Array, Array]:
    """Return L⁻¹, where L Lᵀ = `matrices`, and the log-determinant of `matrices`."""
    xp, factor = get_namespace(matrices), compute_cholesky(matrices)
    log_determinant = 2 * xp.sum(xp.log(xp.linalg.diagonal(factor)), axis=-1)
    if xp is np:
        return np.linalg.inv(factor), log_determinant
    import torch

    identity = make_identity(factor).expand_as(factor)
    return torch.linalg.solve_triangular(factor, identity, upper=False), log_determinant


def invert_positive_definite(matrices: Array) -> tuple[Array, Array]:
    """Return the inverse and the log-determinant."""
    inverse_factor, log_determinant = invert_cholesky(matrices)
    return inverse_factor.mT @ inverse_factor, log_determinant


def solve_linear(matrices: Array, right_hand_sides: Array) -> Array:
    """Return X with `matrices` X = `right_hand_sides`. Both have the same number of axes."""
    if isinstance(matrices, np.ndarray):
        return np.linalg.solve(matrices, right_hand_sides)
    import torch

    return torch.linalg.solve_ex(matrices, right_hand_sides).result
