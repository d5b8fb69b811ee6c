"""95% confidence intervals from replicates. Replicates that are not finite are ignored."""

from typing import NamedTuple

import numpy as np
import scipy  # which imports a submodule when it is first used


class Interval(NamedTuple):
    """An estimate and its 95% confidence limits, which are NaN with fewer than two replicates."""

    estimate: float
    low: float = np.nan
    high: float = np.nan


def _build_interval(estimate: float, replicates: np.ndarray, standard_error_scale: float) -> Interval:
    if (count := len(replicates)) < 2:
        return Interval(estimate)
    quantile = scipy.special.stdtrit(count - 1, 0.975)
    margin = quantile * replicates.std(ddof=1) / np.sqrt(count) * standard_error_scale
    return Interval(estimate, estimate - margin, estimate + margin)


def compute_t_interval(replicates: np.ndarray) -> Interval:
    """Return the mean of independent `replicates`, with its Student's t interval."""
    replicates = replicates[np.isfinite(replicates)]
    return _build_interval(replicates.mean() if len(replicates) else np.nan, replicates, 1)


def compute_jackknife_sd(estimates: np.ndarray) -> np.ndarray:
    """Return the standard error from leave-one-out `estimates`, which are stacked on the first axis."""
    return np.sqrt(len(estimates) - 1) * estimates.std(axis=0)


def compute_jackknife_interval(replicates: np.ndarray, estimate: float) -> Interval:
    """Return the full data's `estimate`, with a t interval from its leave-one-block-out `replicates`."""
    replicates = replicates[np.isfinite(replicates)]
    return _build_interval(estimate, replicates, len(replicates) - 1)
