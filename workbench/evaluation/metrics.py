"""Measures of prediction and classification."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def divide_or_nan(numerator: Any, denominator: Any) -> np.ndarray:
    """Return the ratio where `denominator` is positive, and NaN elsewhere."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_stratified_auroc(strata: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Return the AUROC over the pairs within each (positive scores, negative scores). Ties count as half."""
    concordant_count = pair_count = 0.0
    for positives, negatives in strata:
        ordered = np.sort(negatives)
        concordant_count += sum(ordered.searchsorted(positives, side).sum() for side in ("left", "right")) / 2
        pair_count += len(positives) * len(negatives)
    return float(divide_or_nan(concordant_count, pair_count))


def compute_auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return the probability that a positive scores above a negative. Ties count as half."""
    return compute_stratified_auroc([(positives, negatives)])


def compute_r2(observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the R² of each column on the last axis, over the entries where neither array is NaN."""
    axes = tuple(range(observed.ndim - 1))
    is_scored = ~np.isnan(residual := observed - predicted)
    mean = divide_or_nan(np.sum(observed, axes, where=is_scored), is_scored.sum(axes))
    total = np.sum((observed - mean) ** 2, axes, where=is_scored)
    return 1 - divide_or_nan(np.sum(residual**2, axes, where=is_scored), total)
