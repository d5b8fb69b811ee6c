"""Trajectories of a linear dynamical system, sampled or predicted without observations."""

import numpy as np

from workbench.core.compilation import jit
from workbench.inference.simd import as_writeable_contiguous


def factor_covariance(cov: np.ndarray) -> np.ndarray:
    """Return L with L Lᵀ = cov. `cov` may be singular, or have variances of very different scales."""
    sd = np.sqrt(np.diagonal(cov, 0, -2, -1))
    scale = np.where(sd > 0, sd, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(cov / (scale[..., None] * scale[..., None, :]))
    return (
        sd[..., None]
        * (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[..., None, :])
        @ eigenvectors.swapaxes(-1, -2)
    )


@jit()
def _propagate(A: np.ndarray, initial_states: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    x = np.empty_like(offsets)
    for trial in range(len(x)):
        for i in range(x.shape[2]):
            x[trial, 0, i] = initial_states[trial, i]
        for t in range(x.shape[1] - 1):
            for i in range(x.shape[2]):
                total = offsets[trial, t, i]
                for j in range(x.shape[2]):
                    total += A[min(t, len(A) - 1), i, j] * x[trial, t, j]
                x[trial, t + 1, i] = total
    return x


def propagate_states(A: np.ndarray, initial_states: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return x, where x[trial, t+1] = A[t] x[trial, t] + offsets[trial, t]. A's time axis may be 1."""
    return _propagate(*map(as_writeable_contiguous, (A, initial_states, offsets)))
