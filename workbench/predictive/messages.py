"""Prediction errors, and their weighting, gating, clipping, combination and integration."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.backend import Array
from workbench.core.errors import WorkbenchError
from workbench.core.validation import to_float_array
from workbench.inference.dense import make_identity, solve_linear


class PredictionError(NamedTuple):
    """One layer's state. Each field has shape (sample, unit).

    Parameters
    ----------
    prediction : numpy.ndarray
        The top-down prediction from the layer above.
    value : numpy.ndarray
        The layer's value.
    precision : numpy.ndarray
        π, or the diagonal of a full Π. It is 0 for a missing input.
    raw : numpy.ndarray
        ε = value − prediction.
    weighted : numpy.ndarray
        Π ε.
    """

    prediction: Array
    value: Array
    precision: Array
    raw: Array
    weighted: Array


class Precision:
    """Π for a batch: diagonals (sample, unit) or matrices (sample, unit, unit). The sample axis may be 1."""

    def __init__(self, xp: Any, values: Array) -> None:
        self.xp, self.values, self.is_full = xp, values, values.ndim == 3
        self.diagonal = xp.linalg.diagonal(values) if self.is_full else values

    @property
    def sqrt_diagonal(self) -> Array:
        """√π, which converts an error to standard deviations."""
        return self.xp.sqrt(self.diagonal)

    def weight_errors(self, error: Array) -> Array:
        if self.is_full:
            return (self.values @ error[..., None])[..., 0]
        return self.values * error

    def multiply(self, matrix: Array) -> Array:
        return self.values @ matrix if self.is_full else self.values[..., None] * matrix

    def compute_log_determinant(self) -> Array:
        """Return log|Π| over the observed units."""
        xp, is_missing = self.xp, self.diagonal == 0
        if self.is_full:
            return xp.linalg.slogdet(_fill_with_identity(xp, self.values, is_missing))[1]
        return xp.log(self.values + is_missing).sum(-1)

    def marginalize(self, is_missing: Array) -> "Precision":
        """Return the precision of the observed units, with the missing ones integrated out."""
        xp = self.xp
        if self.is_full:
            return Precision(xp, invert_submatrices(xp, invert_matrices(self.values), is_missing))
        return Precision(xp, self.values * ~is_missing)


def _fill_with_identity(xp: Any, matrices: Array, is_missing: Array) -> Array:
    return xp.where(is_missing[:, :, None] | is_missing[:, None, :], make_identity(matrices), matrices)


def invert_matrices(matrices: Array) -> Array:
    """Return the inverse of each matrix. On torch, a singular matrix gives values that are not finite."""
    if isinstance(matrices, np.ndarray):
        return np.linalg.inv(matrices)
    return solve_linear(matrices, make_identity(matrices).expand_as(matrices))


def invert_submatrices(xp: Any, matrices: Array, is_missing: Array) -> Array:
    """Return each sample's inverse over the observed rows and columns, with zeros elsewhere."""
    return invert_matrices(_fill_with_identity(xp, matrices, is_missing)) * ~is_missing[:, :, None]


def gate_errors(error: Array, precision: Precision, threshold: float) -> Array:
    """Zero the errors with √π |ε| below `threshold`, which is in standard deviations."""
    return error * (precision.sqrt_diagonal * abs(error) >= threshold)


def clip_errors(error: Array, precision: Precision, limit: float) -> Array:
    """Limit √π |ε| to `limit`."""
    ratio = precision.sqrt_diagonal * abs(error) / limit
    return error / precision.xp.maximum(ratio, precision.xp.ones_like(ratio))


def combine(errors: Any, precisions: Any) -> np.ndarray:
    """Return the precision-weighted mean Σ π ε / Σ π of several errors.

    Parameters
    ----------
    errors : array_like, shape (estimate, ...)
        Errors in one variable.
    precisions : array_like
        Positive precisions, with the shape of the leading axes of `errors`.

    Returns
    -------
    numpy.ndarray
        The mean over the first axis.
    """
    errors, precisions = to_float_array(errors, "errors"), to_float_array(precisions, "precisions")
    if not precisions.ndim or not precisions.size or precisions.shape != errors.shape[: precisions.ndim]:
        raise WorkbenchError(f"errors has shape {errors.shape} but precisions has {precisions.shape}")
    if precisions.min() <= 0:
        raise WorkbenchError(f"precisions holds {precisions.min():g}; each must be positive")
    precisions = precisions.reshape(precisions.shape + (1,) * (errors.ndim - precisions.ndim))
    return (precisions * errors).sum(axis=0) / precisions.sum(axis=0)


def integrate(errors: Sequence[Array], window: int, tau: float) -> Array:
    """Return the mean of the latest errors, weighted by exp(−age / tau).

    Parameters
    ----------
    errors : sequence of numpy.ndarray
        Errors of one shape, oldest first.
    window : int
        The number of steps to average.
    tau : float
        The time constant, in steps.

    Returns
    -------
    numpy.ndarray
        The weighted mean, with the shape of one error.
    """
    if not (len(errors) and window >= 1 and tau > 0):
        raise WorkbenchError(f"window={window} and tau={tau} must be positive, with at least one error")
    weights = [math.exp(-age / tau) for age in range(min(window, len(errors)))]
    total = sum(weights)
    return sum(weight / total * errors[-1 - age] for age, weight in enumerate(weights))
