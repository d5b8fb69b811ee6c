"""Linear regression."""

import numpy as np

_RIDGE_PENALTY = 1e-8  # per sample; it only keeps collinear regressors solvable


def fit_ridge(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients (output, regressor) and the residual covariance (output, output).

    `x` is (sample, regressor), with columns of about unit scale, and `y` is (sample, output).
    """
    coefficients = np.linalg.solve(x.T @ x + _RIDGE_PENALTY * len(x) * np.eye(x.shape[1]), x.T @ y).T
    residual = y - x @ coefficients.T
    return coefficients, residual.T @ residual / len(x)
