"""Treat pose points that a tracker did not detect, or detected with low likelihood, as missing."""

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.io.options import DEFAULT_MIN_LIKELIHOOD, ReadOptions


def get_min_likelihood(options: ReadOptions, software: str = "") -> float | None:
    """Return the threshold. SLEAP has no default: its scores are not probabilities, and it omits low ones."""
    if options.min_likelihood is not None:
        return options.min_likelihood
    return None if "sleap" in software.lower() else DEFAULT_MIN_LIKELIHOOD


def find_unreliable_points(likelihood: np.ndarray, threshold: float) -> np.ndarray:
    """Return the mask of points below `threshold`, or undetected, with a likelihood of 0 or -1."""
    return likelihood < threshold if threshold > 0 else likelihood <= 0


def validate_point_count(masked_count: int, point_count: int, threshold: float, source: str) -> None:
    if masked_count == point_count:
        raise WorkbenchError(f"no point in {source} is detected with min_likelihood={threshold:g}")


def describe_masked_points(masked_count: int, point_count: int, threshold: float) -> list[str]:
    """Return a note on the masked points, if there are any."""
    note = (
        f"{masked_count:,} of {point_count:,} points are undetected or below min_likelihood={threshold:g}, "
        "and are missing values."
    )
    return [note] if masked_count else []
