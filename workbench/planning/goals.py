"""The scales of the study's cost, whether each channel reaches its goal, and the cause if one does not."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list

GOAL_TOLERANCE = 0.05  # relative to the initial distance
_NEGLIGIBLE_ACTION_COST = 1e-8


def compute_input_scales(inputs: np.ndarray) -> np.ndarray:
    """Return half the range of each column of `inputs`; for a constant column, its magnitude or 1."""
    return replace_zero_scales(np.ptp(inputs, axis=0) / 2, inputs[0])


def replace_zero_scales(scales: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return `scales`, with the magnitude of its level, or else 1, for each constant column."""
    return np.where(scales > 1e-12 * np.abs(levels), scales, np.where(levels != 0, np.abs(levels), 1))


def compute_tolerances(start: np.ndarray, goal: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the largest final error at which each channel has reached its goal."""
    return GOAL_TOLERANCE * np.maximum(np.abs(goal - start), scales)


def find_miss_cause(reaches_goal: Callable[[bool, float], bool], horizon: int, action_cost: float) -> str:
    """Return the constraint whose removal lets a plan reach the goal.

    `reaches_goal(is_bounded, action_cost)` plans again, and returns whether every channel reached its goal.
    """
    negligible_cost = min(action_cost, _NEGLIGIBLE_ACTION_COST)
    relaxations = (
        (True, negligible_cost, f"action_cost={action_cost:g} outweighs the remaining error"),
        (False, action_cost, f"the bounds are too narrow for horizon={horizon}"),
        (False, negligible_cost, f"both the bounds and action_cost={action_cost:g} limit the actions"),
    )
    for is_bounded, cost, cause in relaxations:
        try:
            if reaches_goal(is_bounded, cost):
                return cause
        except WorkbenchError:  # a relaxed problem can exceed the solver's limits
            continue
    return f"the model's inputs cannot move the steered channels there together within horizon={horizon}"


def describe_miss(result: xr.Dataset) -> str:
    """Return a clause with the missed channels and the cause. Results from before 0.3.0 have neither."""
    if "miss_cause" not in result:
        return ""
    is_missed = ~result["channel_reached"].sel(planner="optimal").values
    names = format_name_list(result["steered"].values[is_missed].tolist())
    return f" for {names}, because {result['miss_cause'].item()}"
