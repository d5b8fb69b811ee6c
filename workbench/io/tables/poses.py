"""Pose tracking tables: keypoints with coordinates and a likelihood."""

import re
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.formatting import format_name_list
from workbench.io.options import DEFAULT_MIN_LIKELIHOOD, ReadOptions
from workbench.io.poses.likelihood import describe_masked_points, find_unreliable_points, validate_point_count
from workbench.io.tables.columns import Table
from workbench.io.tables.roles import Roles

_KEYPOINT_COLUMN = re.compile(r"(?:(.*)[ _.-])?(x|y|z|likelihood)", re.IGNORECASE)


def _find_keypoint_columns(table: Table) -> dict[str, list[str]]:
    """Return each keypoint's coordinate columns, by the name of its likelihood column."""
    keypoints: dict[str | None, dict[str, str]] = {}
    for match in filter(None, map(_KEYPOINT_COLUMN.fullmatch, table.frame.columns)):
        keypoints.setdefault(match[1], {})[match[2].lower()] = match[0]
    return {
        columns["likelihood"]: [columns[axis] for axis in "xyz" if axis in columns]
        for columns in keypoints.values()
        if {"x", "y", "likelihood"} <= columns.keys() and not table.is_text(columns["likelihood"])
    }


def mask_unreliable_points(table: Table, roles: Roles, options: ReadOptions) -> None:
    """Set to NaN, in `table`, the points that are undetected (likelihood <= 0) or below `min_likelihood`."""
    if not (keypoints := _find_keypoint_columns(table)):
        return
    threshold = DEFAULT_MIN_LIKELIHOOD if options.min_likelihood is None else options.min_likelihood
    masked_columns: dict[str, np.ndarray] = {}
    masked_count, point_count = 0, len(table.frame) * len(keypoints)
    for likelihood_column, columns in keypoints.items():
        likelihood = table.get_numbers(likelihood_column)
        if (is_unreliable := find_unreliable_points(likelihood, threshold)).any():
            masked_count += int(is_unreliable.sum())
            factor = np.array([1, np.nan]).take(is_unreliable.view(np.uint8))  # faster than np.where
            masked_columns |= {name: table.get_numbers(name) * factor for name in columns}
    validate_point_count(masked_count, point_count, threshold, table.source)
    roles.notes += describe_masked_points(masked_count, point_count, threshold)
    table.frame = pd.DataFrame(dict(table.frame.items()) | masked_columns, table.frame.index, copy=False)
    if not (table.keypoints or options.value_column):
        ignored = [name for name in roles.values if name in keypoints.keys() - set(options.channels or ())]
        roles.values = [name for name in roles.values if name not in ignored]
        if ignored:
            roles.notes.append(f"Likelihood columns set aside: {format_name_list(map(repr, ignored))}.")


def sort_keypoint_columns(table: Table, roles: Roles) -> None:
    """Order `roles.values` as every body part's coordinates, then the likelihoods. Absent ones are NaN."""
    name_by_keypoint = {table.keypoints[name]: name for name in roles.values}
    parts, coords = (list(dict.fromkeys(keypoint[axis] for keypoint in name_by_keypoint)) for axis in (0, 1))
    keypoints = sorted(product(parts, coords), key=lambda keypoint: keypoint[1] == "likelihood")
    roles.values = [name_by_keypoint.get(keypoint, " ".join(keypoint)) for keypoint in keypoints]
    table.keypoints = dict(zip(roles.values, keypoints, strict=True))
    table.frame = table.frame.assign(
        **{name: np.nan for name in roles.values if name not in name_by_keypoint.values()}
    )


def group_keypoints(recording: xr.Dataset, keypoints: dict[str, tuple[str, str]]) -> xr.Dataset:
    """View the sorted columns as (body part, coordinate), with `likelihood` as a separate variable."""
    parts, coords = (
        list(dict.fromkeys(keypoint[axis] for keypoint in keypoints.values())) for axis in (0, 1)
    )
    features, columns = [name for name in coords if name != "likelihood"], recording["signal"]
    points, likelihood = np.split(columns.values, [len(parts) * len(features)], axis=2)
    points = points.reshape(*columns.shape[:2], len(parts), len(features))
    variables = {"signal": ((*columns.dims, "feature"), points, {} if "z" in coords else {"units": "px"})}
    if likelihood.size:
        variables["likelihood"] = (columns.dims, likelihood, {})
    return recording.drop_dims("channel").assign(variables).assign_coords(channel=parts, feature=features)
