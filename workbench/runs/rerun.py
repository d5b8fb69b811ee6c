"""Recompute a stored result, and compare the two."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from packaging.version import Version

from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress
from workbench.core.registry import get_study
from workbench.core.results import hash_recording, is_sweep, validate_result
from workbench.io.loading import load
from workbench.io.options import JOINED_OPTIONS
from workbench.io.relocation import get_option_paths, relocate_inputs
from workbench.runs.compute import compute_result, load_recording

RELATIVE_TOLERANCES = {"float64": 1e-6, "float32": 1e-4}  # of each variable's largest value


class RerunComparison(NamedTuple):
    input_changed: bool
    differences: dict[str, str]
    method_changes: dict[str, str]  # by release, since the result was computed


def _describe_difference(expected: np.ndarray, actual: np.ndarray) -> str | None:
    if expected.shape != actual.shape:
        return f"shape {expected.shape} became {actual.shape}"
    if expected.dtype.kind != "f":
        unequal_count = np.count_nonzero(expected != actual)
        return f"{unequal_count} of {expected.size} values differ" if unequal_count else None
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    is_different = ~np.isclose(
        expected,
        actual,
        rtol=0,
        atol=RELATIVE_TOLERANCES.get(expected.dtype.name, 1e-2) * scale,
        equal_nan=True,
    )
    if missing_count := np.count_nonzero(np.isnan(expected) != np.isnan(actual)):
        return f"{missing_count} of {expected.size} values are missing in only one"
    return (
        f"differs by up to {np.abs(expected[is_different] - actual[is_different]).max():.3g}"
        if is_different.any()
        else None
    )


def compare_results(expected: xr.Dataset, actual: xr.Dataset) -> dict[str, str]:
    """Describe each variable of `expected` that differs in `actual`, except those marked `varies`."""
    differences = {
        str(name): _describe_difference(variable.values, actual[name].values)
        if name in actual
        else "is no longer computed"
        for name, variable in expected.data_vars.items()
        if not variable.attrs.get("varies")
    }
    return {name: text for name, text in differences.items() if text}


def rerun_result(result: xr.Dataset, data: str | None, progress: Progress, **paths: str) -> RerunComparison:
    """Recompute `result` and compare. `data` and `paths` replace its source and joined files."""
    attrs = validate_result(result).attrs
    if is_sweep(result):
        raise WorkbenchError("this is a sweep, and rerun takes one fit's result; use `workbench sweep`")
    study, source = get_study(attrs["study"]), data or attrs["source"] or None
    if source == "memory":
        raise WorkbenchError("this result came from data in memory; save them to a file and pass --data FILE")
    if not data and source and Path(source).is_absolute() and not os.path.lexists(source):
        raise WorkbenchError(f"the input {source} no longer exists; give its new path with --data FILE")
    if data:  # joined files may have moved with it
        attrs = attrs | relocate_inputs(attrs, Path(data).expanduser().absolute().parent)
    read_options = json.loads(attrs["read_options"]) | paths
    for name, path in get_option_paths(read_options).items():
        if name in JOINED_OPTIONS and not os.path.lexists(Path(path).expanduser()):
            raise WorkbenchError(f"the input {path} no longer exists; give its new path with --{name} FILE")
    recording = load_recording(study, source, read_options)
    device = "cpu" if attrs["device"] == "cpu" else "auto"  # a GPU rounds differently, but may not be here
    settings = study.settings(**(json.loads(attrs["settings"]) | {"device": device}))
    recomputed = compute_result(study, recording, settings, progress)
    release = Version(json.loads(attrs["versions"])["neuro-workbench"])
    return RerunComparison(
        recomputed.attrs["source_hash"] != attrs["source_hash"],
        compare_results(result, recomputed),
        {version: change for version, change in study.method_changes.items() if Version(version) > release},
    )


def verify_source_content(result: xr.Dataset) -> list[str]:
    """Return why the source differs from the fitted data, if it does. In-memory edits keep its name."""
    source = result.attrs["source"]
    try:
        source_hash = hash_recording(load(source, **json.loads(result.attrs["read_options"])))
    except (WorkbenchError, OSError) as error:
        return [f"{source} cannot be read again ({error})"]
    if source_hash == result.attrs["source_hash"]:
        return []
    return [f"{source} does not hold the data that were fitted; save edited data, and run on that file"]
