"""The residual of a dendrite on its soma, in compiled passes that let seeds run in parallel threads."""

import numpy as np

from workbench.bci.summary import VARIANCE_TOLERANCE
from workbench.core.compilation import jit

_kernel = jit(error_model="numpy")


@_kernel
def _center_columns(values: np.ndarray, is_observed: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Center the columns in place, with 0 where missing. Return their sums of squares before centring."""
    total, squares = np.zeros(len(count)), np.zeros(len(count))
    for i in range(len(values)):
        for j in range(len(count)):
            value = values[i, j] if is_observed[i, j] else 0.0
            total[j] += value
            squares[j] += value * value
    for j in range(len(count)):
        total[j] /= count[j]
    for i in range(len(values)):
        for j in range(len(count)):
            values[i, j] = values[i, j] - total[j] if is_observed[i, j] else 0.0
    return squares


@_kernel
def _dot_columns(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total = np.zeros(a.shape[1])
    for i in range(len(a)):
        for j in range(len(total)):
            total[j] += a[i, j] * b[i, j]
    return total


@_kernel
def _scale_columns(centred: np.ndarray, count: np.ndarray, raw_squares: np.ndarray) -> None:
    """Scale the columns to unit variance, or to 0 where their variance is rounding error in `raw_squares`."""
    scale = _dot_columns(centred, centred)
    for j, squares in enumerate(scale):
        scale[j] = np.sqrt(count[j] / squares) if squares > VARIANCE_TOLERANCE * raw_squares[j] else 0.0
    for i in range(len(centred)):
        for j in range(len(scale)):
            centred[i, j] *= scale[j]


@_kernel
def _regress_in_place(soma: np.ndarray, dendrite: np.ndarray, is_observed: np.ndarray) -> None:
    count = np.zeros(soma.shape[1])
    for i in range(len(soma)):
        for j in range(len(count)):
            count[j] += is_observed[i, j]
    for j in range(len(count)):
        count[j] = max(count[j], 1.0)
    _scale_columns(soma, count, _center_columns(soma, is_observed, count))
    raw_squares = _center_columns(dendrite, is_observed, count)
    slope = _dot_columns(soma, dendrite)
    for j in range(len(count)):
        slope[j] /= count[j]
    for i in range(len(soma)):
        for j in range(len(count)):
            dendrite[i, j] -= slope[j] * soma[i, j]
    _scale_columns(dendrite, count, raw_squares)


def compute_residuals(
    soma: np.ndarray, dendrite: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's soma and its dendrite's residual at `rows`, z-scored and 0 where missing."""
    s, d = (np.ascontiguousarray(values.take(rows, axis=0), float) for values in (soma, dendrite))
    _regress_in_place(s, d, ~(np.isnan(s) | np.isnan(d)))
    return s, d
