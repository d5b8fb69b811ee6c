"""Initial parameters for EM."""

import numpy as np
from scipy.linalg import block_diag, eigh

from workbench.inference.regression import fit_ridge
from workbench.kalman.model import StateSpace
from workbench.kalman.sequences import Sequences


def initialize_from_pca(
    data: Sequences, state_count: int, full_noise: bool, min_noise: np.ndarray
) -> StateSpace:
    """Return a model whose states are the principal components of the z-scored channels.

    Where there are few channels, delayed copies are appended, so that components can represent velocities.
    """
    is_valid, (_, step_count, p), n = data.mask.is_valid, data.y.shape, state_count
    step = np.nonzero(is_valid)[1]
    y = data.y[is_valid]
    y[np.isnan(y)] = 0
    # A channel whose noise floor exceeds its unit variance must not determine the components.
    scale = np.sqrt(np.maximum(min_noise, 1))
    y /= scale
    delays = range(1, min(-(-2 * n // p), step_count))
    rows = np.hstack([y, *(np.roll(y, k, axis=0) * (step >= k)[:, None] for k in delays)]) if delays else y
    size = rows.shape[1]
    variances, axes = eigh(rows.T @ rows / len(rows), subset_by_index=(max(size - n, 0), size - 1))
    # A sign convention, so that the states do not flip between machines.
    axes = axes * np.where(np.cos(np.arange(size)) @ axes < 0, -1, 1)
    components = rows @ (axes / np.sqrt(np.maximum(variances, 1e-8)))[:, ::-1]

    z, is_transition = np.column_stack([components, data.u[is_valid], np.ones(len(y))]), step[1:] > 0
    dynamics, Q = fit_ridge(z[:-1][is_transition], z[1:, :n][is_transition])
    # Blocks of channels bound the size of the residuals.
    blocks = [fit_ridge(z, block) for block in np.array_split(y, 1 if full_noise else min(p, 8), axis=1)]
    emission, R = np.vstack([block[0] for block in blocks]), block_diag(*(block[1] for block in blocks))
    emission, R = emission * scale[:, None], R * np.outer(scale, scale)
    A = dynamics[:, :n] / max(1, np.abs(np.linalg.eigvals(dynamics[:, :n])).max())
    B, D = (dynamics[:, n:-1], emission[:, n:-1]) if data.u.shape[2] else (None, None)
    return StateSpace(
        A=A, B=B, b=dynamics[:, -1], Q=Q + 0.01 * np.eye(n), P0=1,
        C=emission[:, :n], D=D, d=emission[:, -1],
        R=(R if full_noise else np.diag(R.diagonal())) + np.diag(np.maximum(min_noise, 0.1)),
    )  # fmt: skip
