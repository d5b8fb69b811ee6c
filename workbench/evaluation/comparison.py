"""Intervals of a ratio of sums over blocks, and the comparison of the first method with the best baseline."""

from collections.abc import Mapping, Sequence

import numpy as np

from workbench.core.study import Score
from workbench.evaluation.conclusions import describe_comparison
from workbench.evaluation.intervals import compute_jackknife_interval
from workbench.evaluation.metrics import divide_or_nan

MAX_BLOCK_COUNT = 20  # of consecutive steps or trials, which the jackknife treats as independent


def estimate_ratios(sums: np.ndarray, counts: np.ndarray, exponent: float = 1.0) -> dict[str, np.ndarray]:
    """Return (Σ sums / Σ counts) ** exponent for `sums` (method, block), with 95% jackknife intervals.

    The keys are suffixes: "" for the estimate, "_low", "_high", and "_margin" for the half-width of the
    interval of the difference from the first method. Methods share their blocks, so it is usually narrower.
    """
    with np.errstate(invalid="ignore"):  # an unstable baseline has infinite error
        totals = sums.sum(axis=1)
        values = divide_or_nan(totals, counts.sum()) ** exponent
        replicates = divide_or_nan(totals[:, None] - sums, counts.sum() - counts) ** exponent
        _, low, high = np.array(list(map(compute_jackknife_interval, replicates, values))).T
        margins = [compute_jackknife_interval(row - replicates[0], 0).high for row in replicates]
    return {"": values, "_low": low, "_high": high, "_margin": np.array(margins)}


def describe_paired_comparison(
    scores: Sequence[Score], margins: Mapping[str, float], *, higher_is_better: bool = False
) -> str:
    """Compare the first of `scores` with the best baseline. Within that baseline's margin, they are level."""
    return describe_comparison(scores, scores[0].metric, higher_is_better=higher_is_better, margins=margins)
