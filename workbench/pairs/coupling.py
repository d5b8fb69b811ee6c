"""The map of predictive coupling, and the significance test of its pairs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import polygamma, softmax, stdtr

from workbench.evaluation.intervals import compute_jackknife_sd

_MAX_PRIOR_DOF = 20


def _moderate_variance(variance: np.ndarray, dof: int) -> tuple[np.ndarray, float]:
    """Shrink each pair's variance towards its row's and column's, as far as they agree (Smyth 2004)."""
    prior_variance = np.outer(variance.mean(axis=1), variance.mean(axis=0)) / max(variance.mean(), 1e-30)
    is_positive = variance > 0
    if not is_positive.any():
        return variance, dof
    excess = np.log(variance[is_positive] / prior_variance[is_positive]).var() - polygamma(1, dof / 2)
    candidates = np.linspace(0.5, _MAX_PRIOR_DOF, 100)
    prior_dof = candidates[abs(polygamma(1, candidates / 2) - excess).argmin()]
    return (prior_dof * prior_variance + dof * variance) / (prior_dof + dof), dof + prior_dof


def _compute_p_values(resampled: np.ndarray) -> np.ndarray:
    """Return two-sided jackknife p-values for a mean of 0. A pair with no variance gets 1."""
    variance = compute_jackknife_sd(resampled).astype(float) ** 2
    np.fill_diagonal(variance, 0)
    variance, dof = _moderate_variance(variance, len(resampled) - 1)
    return 2 * stdtr(dof, -abs(resampled.mean(axis=0)) / np.sqrt(np.where(variance > 0, variance, np.inf)))


def control_false_discoveries(p_values: np.ndarray) -> np.ndarray:
    """Return Benjamini and Hochberg's q-values. Importing scipy.stats would take a tenth of a small study."""
    order, q_values = p_values.argsort()[::-1], np.empty(len(p_values))
    q_values[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return q_values


def compute_q_values(
    resampled: np.ndarray, time_reversed: np.ndarray | None, coupling: np.ndarray, rate: float
) -> np.ndarray:
    """Return each pair's q-value, from the full-rank fits without each fold in turn.

    The test is on the full-rank weights because a low-rank fit to noise looks stable. A pair that the
    model uses with the other sign, or not at all, gets 1.

    Signals that parcels share without delay make them predict each other equally in both directions of
    time. A pair's weight must therefore also exceed its weight in `time_reversed`. That one-sided test
    is corrected over the pairs that pass the first at the false discovery `rate`.
    """
    estimate, q_values = resampled.mean(axis=0), np.ones(coupling.shape)
    is_tested = (estimate != 0) & ~np.eye(len(estimate), dtype=bool)
    q_values[is_tested] = control_false_discoveries(_compute_p_values(resampled)[is_tested])
    if time_reversed is not None:
        asymmetry, is_selected = resampled - time_reversed, q_values <= rate
        tail = _compute_p_values(asymmetry) / 2
        p_values = np.where(asymmetry.mean(axis=0) * estimate > 0, tail, 1 - tail)
        p_values[is_selected] = control_false_discoveries(p_values[is_selected])
        q_values = np.maximum(q_values, p_values)
    return np.where(estimate * coupling > 0, q_values, 1)


def compute_partial_correlation(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the partial correlations of standardised (time, parcel) `blocks`, with a zero diagonal.

    The covariance is shrunk towards the identity with the weight of one step for each parcel.
    """
    scatter = sum((block.T @ block for block in blocks), np.zeros(()))
    precision = np.linalg.inv(scatter + len(scatter) * np.eye(len(scatter)))
    scale = np.sqrt(precision.diagonal())
    return np.where(np.eye(len(scale)), 0, -precision / np.outer(scale, scale)).astype(np.float32)


def _multiply_factors(left: np.ndarray, right: np.ndarray, targets: Any, sources: Any) -> np.ndarray:
    rows, columns = (np.atleast_1d(np.arange(len(left))[index]) for index in (targets, sources))
    return (left[rows] @ right[..., columns, :].swapaxes(-1, -2)) * (rows[:, None] != columns)


def _label_block(result: xr.Dataset, values: np.ndarray, targets: Any, sources: Any) -> xr.DataArray:
    names = result["parcel"].values
    coords = {"target": np.atleast_1d(names[targets]), "source": np.atleast_1d(names[sources])}
    return xr.DataArray(values, coords, ("target", "source"))


def coupling_map(
    result: xr.Dataset, targets: Any = ..., sources: Any = ..., *, sd: bool = False
) -> xr.DataArray:
    """Compute a block of the coupling map from its factors.

    A value is the change in the target's prediction when the source is one SD higher at every lag.

    Parameters
    ----------
    result : xarray.Dataset
        A result of the pairs study.
    targets, sources : int, slice or sequence of int, optional
        Parcel indices. By default, all parcels.
    sd : bool, default False
        Whether to return the jackknife standard deviation of the coupling instead.

    Returns
    -------
    xarray.DataArray
        Shape (target, source), in training SDs of the target per training SD of the source.
    """
    left, right = result["coupling_factors"].values
    if sd:
        values = compute_jackknife_sd(
            _multiply_factors(left, result["resampled_sources"].values, targets, sources)
        )
        values = values.astype(np.float32)  # the factors' precision, which sets a rerun's tolerance
    else:
        values = _multiply_factors(left, right, targets, sources)
    return _label_block(result, values, targets, sources)


def softmax_map(result: xr.Dataset) -> xr.DataArray:
    """Compute the row-wise softmax of L·Rᵀ/√rank. It is almost uniform, and the model does not use it.

    Parameters
    ----------
    result : xarray.Dataset
        A result of the pairs study.

    Returns
    -------
    xarray.DataArray
        Shape (target, source). Each row sums to 1.
    """
    left, right = result["coupling_factors"].values
    return _label_block(result, softmax(left @ right.T / left.shape[1] ** 0.5, axis=1), ..., ...)


def build_map_dataset(
    names: np.ndarray,
    factors: np.ndarray,
    resampled_sources: np.ndarray | None,
    resampled: np.ndarray | None,
    time_reversed: np.ndarray | None,
    rate: float,
    dense: bool,
) -> xr.Dataset:
    pair = ("target", "source")
    result = xr.Dataset(
        {"coupling_factors": (("factor", "parcel", "rank"), factors.astype(np.float32))},
        {"factor": ["target", "source"], "parcel": names, "target": names, "source": names},
    )
    coupling = coupling_map(result)
    q = (
        np.ones(coupling.shape)
        if resampled is None
        else compute_q_values(resampled, time_reversed, coupling.values, rate)
    )
    result["q_value"] = pair, q.astype(np.float32), {"varies": 1}
    result["significant"] = pair, q <= rate
    result["confidence"] = pair, np.floor(100 * (1 - q)).astype(np.uint8), {"units": "%", "varies": 1}
    if resampled_sources is not None:
        result["resampled_sources"] = ("resample", "parcel", "rank"), resampled_sources
    if dense:
        result["coupling"] = coupling
        if resampled_sources is not None:
            result["coupling_sd"] = coupling_map(result, sd=True)
    return result
