"""The points of a sweep, and their outcomes as one Dataset."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.grid import Grid, expand_grid, format_point, validate_grid
from workbench.core.settings import format_value
from workbench.core.study import Study
from workbench.io.export import write_csv
from workbench.io.netcdf import dump_netcdf
from workbench.io.options import ReadOptions
from workbench.io.output_file import OutputFile, PathLike

_DIAGNOSTIC_VARIABLES = (
    "failure",
    "fit_seconds",
    "fit_device",
)  # the variables that are not metrics


class PointOutcome(NamedTuple):
    metrics: dict[str, float]
    failure: str = ""
    seconds: float = math.nan
    device: str = ""


def validate_sweep_grid(study: Study, grid: Mapping[str, Any], fixed_settings: Mapping[str, Any]) -> Grid:
    """Return the validated axes. An invalid combination of values fails only its own point, later."""
    for name in grid.keys() & ReadOptions.get_parameters():
        raise WorkbenchError(f"{name} sets how the recording is read, which a sweep does only once")
    return validate_grid(study.settings, grid, fixed_settings)


def _build_coordinate(values: list[Any]) -> list[Any]:
    return values if all(isinstance(value, Real) for value in values) else list(map(format_value, values))


def _make_variable_name(metric: str, used_names: Iterable[str]) -> str:
    """Return a name for `metric` that netCDF accepts and that is not among `used_names`."""
    name = re.sub(r"[/\x00-\x1f\x7f]|^\W|\s$", "_", metric)[:60] or "figure"
    while name in used_names:
        name += "_result"
    return name


def build_sweep_dataset(grid: Grid, outcomes: Sequence[PointOutcome]) -> xr.Dataset:
    """Return one variable for each metric, with its name as `long_name`. A failed point is NaN."""
    shape = tuple(map(len, grid.values()))

    def build_variable(values: list[Any], **attrs: Any) -> tuple:
        return tuple(grid), np.reshape(values, shape), attrs

    variables: dict[str, tuple] = {}
    for metric in dict.fromkeys(name for outcome in outcomes for name in outcome.metrics):
        values = [outcome.metrics.get(metric, math.nan) for outcome in outcomes]
        name = _make_variable_name(metric, {*grid, *_DIAGNOSTIC_VARIABLES, *variables})
        variables[name] = build_variable(values, long_name=metric)
    variables |= {
        "failure": build_variable([outcome.failure for outcome in outcomes]),
        "fit_seconds": build_variable([outcome.seconds for outcome in outcomes], units="s", varies=1),
        "fit_device": build_variable([outcome.device for outcome in outcomes], varies=1),
    }
    counts = {"points": len(outcomes), "failed": sum(bool(outcome.failure) for outcome in outcomes)}
    attrs = {"grid": json.dumps(grid), "headline": json.dumps(counts)}
    return xr.Dataset(variables, {name: _build_coordinate(values) for name, values in grid.items()}, attrs)


def get_metric_variables(sweep: xr.Dataset) -> list[xr.DataArray]:
    return [variable for name, variable in sweep.data_vars.items() if name not in _DIAGNOSTIC_VARIABLES]


def describe_failures(sweep: xr.Dataset) -> list[str]:
    """Return one line for each failed point."""
    point_failures = zip(
        expand_grid(json.loads(sweep.attrs["grid"])), sweep["failure"].values.ravel(), strict=True
    )
    return [f"{format_point(point)} failed: {failure}" for point, failure in point_failures if failure]


def make_sweep_output(path: PathLike | None, inputs: Sequence[PathLike], overwrite: bool) -> OutputFile:
    """Return the validated output of a sweep: netCDF, by default as sweep.nc, or CSV."""
    suffix = Path(path or "sweep.nc").suffix.lower()
    if suffix not in (".nc", ".csv"):
        raise WorkbenchError(f"{Path(path or '').name} must end in .nc or .csv")
    kind = "sweep" if suffix == ".nc" else None
    return OutputFile(
        path, kind, inputs, overwrite=overwrite, default_name="sweep.nc", companion_suffixes=(".html",)
    )


def write_sweep(sweep: xr.Dataset, output: OutputFile) -> None:
    """Write the sweep as netCDF, or as CSV with a row for each point."""
    with output.write() as temporary_path:
        if output.path.suffix.lower() == ".csv":
            write_csv(sweep.to_dataframe(list(json.loads(sweep.attrs["grid"]))), temporary_path)
        else:
            dump_netcdf(sweep, temporary_path)
