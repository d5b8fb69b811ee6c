"""The expected signal given the observed values, and its variance where values are missing."""

from collections.abc import Iterator

import numpy as np

from workbench.inference.smoother import Posterior
from workbench.kalman.observations import group_indices_by_label
from workbench.kalman.parameters import Parameters, apply_matrices, compute_projected_variance
from workbench.kalman.sequences import Sequences


def _iterate_noise_regressions(
    model: Parameters, data: Sequences
) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]]:
    """Yield, for each pattern under a full R, the regression of the missing noise on the observed noise.

    Each item is the (trial, time) index, the observed channels' mask, and (missing, observed) coefficients.
    """
    if model.has_diagonal_noise:
        return
    labels = data.mask.pattern_index
    if "R" in model.varying:
        labels = labels * labels.shape[1] + np.arange(labels.shape[1])
    for rows in group_indices_by_label(labels.ravel()):
        is_observed = data.mask.patterns[data.mask.pattern_index.flat[rows[0]]]
        if not is_observed.all():
            index = np.unravel_index(rows, labels.shape)
            R = model.get_at_step("R", int(index[1][0]))[is_observed]
            yield index, is_observed, np.linalg.solve(R[:, is_observed], R[:, ~is_observed]).T


def compute_expected_signal(model: Parameters, data: Sequences, posterior: Posterior) -> np.ndarray:
    """Return E[C x + D u + d] as (trial, time, channel), plus the expected noise of each missing value."""
    mean = apply_matrices(model.get_with_time_axis("C"), posterior.mean)
    mean += model.compute_offset("D", "d", data.u)
    for index, is_observed, coefficients in _iterate_noise_regressions(model, data):
        values = mean[index]
        values[:, ~is_observed] += (data.y[index] - values)[:, is_observed] @ coefficients.T
        mean[index] = values
    return mean


def compute_imputation_variance(model: Parameters, data: Sequences, posterior: Posterior) -> np.ndarray:
    """Return each value's posterior variance under a time-invariant `model`. It is 0 where observed."""
    used_indices, cov_index = np.unique(posterior.cov_index, return_inverse=True)
    cov = posterior.cov[used_indices]
    variance = (compute_projected_variance(model.C, cov) + model.R.diagonal())[cov_index]
    for index, is_observed, coefficients in _iterate_noise_regressions(model, data):
        missing = np.flatnonzero(~is_observed)
        loading = model.C[missing] - coefficients @ model.C[is_observed]
        noise = model.R.diagonal()[missing] - (coefficients * model.R[missing][:, is_observed]).sum(axis=1)
        signal = np.einsum("ci,tij,cj->tc", loading, cov[cov_index[index]], loading, optimize=True)
        variance[index[0][:, None], index[1][:, None], missing] = signal + noise
    variance *= np.isnan(data.y)
    return variance
