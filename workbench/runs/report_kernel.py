"""What a report's kernel runs around the notebook. It imports no plotting library."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from IPython import get_ipython

import workbench
from workbench.core.registry import get_study


def disable_display() -> None:
    """Disable this kernel's rich output, so that plots are rendered only once, into the report."""
    formatter = get_ipython().display_formatter
    formatter.active_types, formatter.format = [], lambda *args, **options: ({}, {})


def reuse_result(result: xr.Dataset) -> None:
    """Make this kernel's first `workbench.run` of the result's study return that result."""
    run = workbench.run

    def run_or_reuse(study: Any, *arguments: Any, **keywords: Any) -> xr.Dataset:
        if get_study(study).name != result.attrs["study"]:
            return run(study, *arguments, **keywords)
        workbench.run = run
        return result

    workbench.run = run_or_reuse  # type: ignore[assignment]


def defer_views() -> None:
    """Make `workbench.view` return its result, which the process that started the kernel draws."""
    workbench.view = lambda result: result


def save_outputs(result: xr.Dataset, outputs: Mapping[int, Any], path: str) -> None:
    """Pickle `result`, and the results among the cells' `outputs`."""
    viewed_results = {count: output for count, output in outputs.items() if isinstance(output, xr.Dataset)}
    with Path(path).open("wb") as file:
        pickle.dump((result, viewed_results), file, pickle.HIGHEST_PROTOCOL)
