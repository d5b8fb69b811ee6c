"""The pose estimates of the ndx-pose extension: one series for each keypoint, with a confidence."""

import numpy as np
from pynwb import TimeSeries

from workbench.io.options import ReadOptions
from workbench.io.poses.likelihood import describe_masked_points, find_unreliable_points, get_min_likelihood


def group_pose_series(series: dict[str, TimeSeries]) -> dict[str, list[str]]:
    """Return the names of the keypoint series, by the name of their PoseEstimation."""
    groups: dict[str, list[str]] = {}
    for name, item in series.items():
        if item.neurodata_type == "PoseEstimationSeries" and item.parent.name not in series:
            groups.setdefault(item.parent.name, []).append(name)
    return groups


def _get_threshold(series: TimeSeries, options: ReadOptions) -> float | None:
    if getattr(series, "confidence", None) is None or len(series.confidence) != len(series.data):
        return None
    return get_min_likelihood(options, getattr(series.parent, "source_software", None) or "")


def find_unreliable_rows(series: TimeSeries, options: ReadOptions) -> np.ndarray | None:
    """Return the mask of rows whose confidence is too low, or None if no threshold applies."""
    threshold = _get_threshold(series, options)
    return None if threshold is None else find_unreliable_points(series.confidence[:], threshold)


def describe_unreliable_rows(series: list[TimeSeries], options: ReadOptions) -> list[str]:
    """Return a note on the points of `series` that are masked."""
    thresholds = [threshold for item in series if (threshold := _get_threshold(item, options)) is not None]
    masks = [mask for item in series if (mask := find_unreliable_rows(item, options)) is not None]
    if not masks:
        return []
    is_unreliable = np.concatenate(masks)
    return describe_masked_points(int(is_unreliable.sum()), len(is_unreliable), thresholds[0])
