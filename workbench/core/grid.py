"""Grids of settings, for sweeps."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.settings import Options, coerce_value, format_value

MAX_POINTS = 100_000

Grid = dict[str, list[Any]]


def validate_grid(settings: type[Options], grid: Mapping[str, Any], fixed_names: Iterable[str] = ()) -> Grid:
    """Return the distinct, coerced values of each axis. Values are validated singly, not in combination."""
    if not grid:
        raise WorkbenchError("a sweep needs a grid, such as seed=0,1,2")
    parameters, axes = settings.get_parameters(), {}
    for name, values in grid.items():
        if name not in parameters:
            raise make_choice_error("setting", name, parameters)
        if name in (*fixed_names, "device"):
            raise WorkbenchError(f"{name} is fixed for this sweep, so it cannot also be in the grid")
        is_sequence = isinstance(values, Iterable) and not isinstance(values, str)
        items = itertools.islice(values, MAX_POINTS + 1) if is_sequence else [values]
        coerced = (coerce_value(parameters[name], item) for item in items)
        axes[name] = list({format_value(value): value for value in coerced}.values())
        if not axes[name]:
            raise WorkbenchError(f"the grid gives no values for {name}")
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise WorkbenchError(f"the grid has more than the limit of {MAX_POINTS:,} points")
    return axes


def expand_grid(grid: Grid) -> list[dict[str, Any]]:
    """Return every combination of values, with the last axis varying fastest."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def format_point(point: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={format_value(value)}" for name, value in point.items())
