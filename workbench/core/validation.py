"""Validation of users' arrays, integers, sizes and stored format versions."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import psutil

from workbench.core.backend import to_numpy
from workbench.core.errors import WorkbenchError

AXES = ("trial", "time", "channel", "feature")
MAX_VALUES = 2_000_000_000  # of 8 bytes each; the limit is higher for narrower dtypes

_COVARIANCE_TOLERANCE = 1e-9


def validate_integers(minimum: int, **values: Any) -> None:
    """Raise unless every keyword argument is an integer of at least `minimum`."""
    for name, value in values.items():
        if not isinstance(value, Integral) or int(value) < minimum:
            raise WorkbenchError(f"{name}={value!r} must be a whole number, at least {minimum}")


def validate_format_version(kind: str, version: int, latest_version: int) -> None:
    """Raise if a stored `kind` of object has a newer format than this release reads."""
    if version > latest_version:
        raise WorkbenchError(
            f"this {kind} has format {version}, but this release reads up to {latest_version}; "
            "upgrade the workbench"
        )


def validate_size(
    shape: Sequence[int],
    name: str,
    itemsize: int = 8,
    advice: str = "select less with channels= or time_range=",
) -> None:
    """Raise, before allocation, if an array of `shape` exceeds MAX_VALUES or the available memory."""
    byte_count = math.prod(int(length) for length in shape) * itemsize
    if byte_count > 8 * MAX_VALUES:
        reason = f"more than the limit of {8 * MAX_VALUES // itemsize:,} values"
    elif byte_count > 2**28 and byte_count > (available := psutil.virtual_memory().available):
        reason = f"which needs {byte_count / 1e9:.1f} GB when {available / 1e9:.1f} GB of memory is free"
    else:
        return
    raise WorkbenchError(f"{name} has shape {tuple(map(int, shape))}, {reason}; {advice}")


def to_numeric_array(values: Any, name: str) -> np.ndarray:
    """Return `values` as an array of real numbers in its own dtype. Masked entries become NaN."""
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = to_numpy(values)
        if array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError):
        raise WorkbenchError(f"{name} is not a rectangular array of numbers") from None
    if array.dtype.kind not in "biuf":
        raise WorkbenchError(f"{name} holds {array.dtype.name} values, not real numbers")
    return array


def reject_infinities(values: np.ndarray, name: str, axes: Sequence[Any] = AXES) -> None:
    """Raise if `values` holds an infinity, and give its index along each of `axes`."""
    if values.dtype.kind == "f" and (is_infinite := np.isinf(values)).any():
        index = np.unravel_index(is_infinite.argmax(), values.shape)
        location = ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=False)) or "index 0"
        raise WorkbenchError(f"{name} is infinite at {location}; mark missing values with NaN")


def to_float_array(values: Any, name: str, dtype: Any = np.float64, *, allow_nan: bool = False) -> np.ndarray:
    """Return `values` as finite floats, or NaN too if `allow_nan`. The result may share their memory."""
    array = to_numeric_array(values, name)
    if array.dtype != dtype:
        try:
            with np.errstate(over="raise"):
                array = array.astype(dtype)
        except FloatingPointError:
            raise WorkbenchError(f"{name} holds a value too large for {dtype}; scale it down") from None
    if allow_nan:
        reject_infinities(array, name, ["index"] * array.ndim)
    elif not np.isfinite(array).all():
        raise WorkbenchError(f"{name} holds NaN or infinity; every entry must be finite")
    return array


def validate_shape(
    values: Any,
    name: str,
    shape: tuple[int, ...],
    *,
    time_varying: bool = False,
    expand_diagonal: bool = False,
) -> np.ndarray:
    """Return a finite, read-only float64 copy of `values` with `shape`.

    Axes of length 1 may be omitted. `time_varying` allows a leading time axis. With `expand_diagonal`,
    a scalar or a vector is the diagonal of a square matrix.
    """
    array = to_float_array(values, name).copy()
    if expand_diagonal and array.shape in ((), shape[:1]):
        array = np.eye(shape[0]) * array
    elif array.ndim < len(shape) and array.squeeze().shape == tuple(size for size in shape if size != 1):
        array = array.reshape(shape)
    if array.shape != shape and not (time_varying and array.shape[1:] == shape and len(array)):
        expected = f"{shape}, or that with a leading time axis" if time_varying else str(shape)
        raise WorkbenchError(f"{name} has shape {array.shape}; this model needs {expected}")
    array.flags.writeable = False
    return array


def is_diagonal(matrices: np.ndarray) -> bool:
    return np.count_nonzero(matrices) == np.count_nonzero(np.diagonal(matrices, 0, -2, -1))


def validate_covariance(
    values: Any, name: str, size: int, *, time_varying: bool = False, allow_singular: bool = True
) -> np.ndarray:
    """Return a (size, size) covariance from a matrix, its diagonal or a scalar.

    Symmetry and definiteness are tested on the correlations, so they do not depend on units.
    """
    matrices = validate_shape(values, name, (size, size), time_varying=time_varying, expand_diagonal=True)
    variances = np.diagonal(matrices, 0, -2, -1)
    if (variances < 0).any():
        raise WorkbenchError(
            f"{name} is not a covariance: it has the negative variance {variances.min():.3g}"
        )
    if is_diagonal(matrices):
        min_eigenvalue = float(variances.min() > 0)
    else:
        sd = np.sqrt(np.where(variances > 0, variances, 1))
        correlations = matrices / (sd[..., None] * sd[..., None, :])
        if np.abs(correlations - correlations.swapaxes(-1, -2)).max() > _COVARIANCE_TOLERANCE:
            raise WorkbenchError(f"{name} is not a covariance: it is not symmetric")
        min_eigenvalue = np.linalg.eigvalsh(correlations).min()
    if min_eigenvalue < -_COVARIANCE_TOLERANCE:
        raise WorkbenchError(f"{name} is not a covariance: it has a negative eigenvalue")
    if min_eigenvalue < 1e-13 and not allow_singular:
        raise WorkbenchError(f"{name} is singular; give every channel a positive noise variance")
    return matrices
