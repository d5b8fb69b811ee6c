"""Describe how a pinned result differs from the current one."""

import json
from pathlib import Path
from typing import Any

import xarray as xr

from workbench.core.settings import format_value


def _get_request_values(result: xr.Dataset) -> dict[str, Any]:
    return json.loads(result.attrs["read_options"]) | json.loads(result.attrs["settings"])


def _list_differences(pinned: xr.Dataset, result: xr.Dataset) -> list[str]:
    """Return the source, read options and settings of `pinned` that differ from those of `result`."""
    pinned_values, current_values = _get_request_values(pinned), _get_request_values(result)
    differences = [
        f"{name} {format_value(pinned_values.get(name))}"
        for name in pinned_values | current_values
        if pinned_values.get(name) != current_values.get(name)
    ]
    if (source := pinned.attrs["source"]) != result.attrs["source"]:
        differences.insert(0, Path(source).name or "the simulation")
    return differences


def describe_pin(pinned: xr.Dataset, result: xr.Dataset) -> str:
    if differences := _list_differences(pinned, result):
        return f"Pinned, and underlined above: {', '.join(differences)}."
    return "Pinned. Change a setting or the recording, to compare."
