"""A sweep over many recordings, in which `data` is an axis of the grid and each worker reads its own."""

import functools
import glob
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import param
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.grid import MAX_POINTS
from workbench.core.progress import Progress
from workbench.core.results import compute_metrics
from workbench.core.settings import StudySettings
from workbench.core.study import Study
from workbench.io.names import make_natural_sort_key
from workbench.io.output_file import detect_output_kind
from workbench.runs.compute import call_study, load_recording

_OUTPUT_KINDS = ("result", "sweep", "model", "report", "sweep plot", "run")


def _expand_sources(values: Any) -> list[str]:
    """Return the distinct paths and example names. A glob gives its matches, except earlier outputs."""
    sources = []
    for value in itertools.islice(values, MAX_POINTS + 1) if _is_sequence(values) else [values]:
        if not isinstance(value, str | os.PathLike):
            raise WorkbenchError(f"data in a grid must be paths or example names, not {type(value).__name__}")
        pattern = str(Path(value).expanduser())
        if not glob.has_magic(pattern) or os.path.lexists(pattern):
            sources.append(pattern)
            continue
        matches = sorted(glob.glob(pattern, recursive=True), key=make_natural_sort_key)  # noqa: PTH207
        if not (matches := [path for path in matches if detect_output_kind(Path(path)) not in _OUTPUT_KINDS]):
            raise WorkbenchError(f"data={pattern} matches no recording")
        sources += matches
    return list(dict.fromkeys(sources))


def expand_data_axis(grid: Mapping[str, Any]) -> dict[str, Any]:
    """Return `grid` with the globs of its `data` axis expanded."""
    return {name: _expand_sources(values) if name == "data" else values for name, values in grid.items()}


def _is_sequence(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str)


def _load_and_run(
    study: Study, read_options: dict[str, Any], _: None, settings: StudySettings, progress: Progress
) -> xr.Dataset:
    values = settings.to_dict()
    recording = load_recording(study, values.pop("data"), read_options)
    return call_study(study, recording, study.settings(**values), settings.device, progress)


def make_loading_study(study: Study, read_options: dict[str, Any]) -> Study:
    """Return a study that reads the recording that its setting `data` names, and runs `study` on it."""
    return Study(
        name=f"{study.name}_recordings",  # not installed, so that it is pickled for the workers
        title=study.title,
        settings=type("Settings", (study.settings,), {"data": param.String("")}),
        run=functools.partial(_load_and_run, study, read_options),
        metrics=functools.partial(compute_metrics, study),
    )


def merge_provenance(provenance_by_source: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the attributes of a sweep, from those of each readable recording."""
    records = list(provenance_by_source.values())
    hashes = {source: record["source_hash"] for source, record in provenance_by_source.items()}
    manifest = {
        path: digest
        for record in records
        for path, digest in json.loads(record.get("manifest", "{}")).items()
    }
    notes = [
        f"{source}: {note}"
        for source, record in provenance_by_source.items()
        for note in record.get("notes", "").splitlines()
    ]
    common = {name: value for name, value in records[0].items() if name not in ("recording_schema", "notes")}
    return common | {
        "source": "",
        "source_hash": json.dumps(hashes),
        "manifest": json.dumps(manifest),
        "credit": " ".join(dict.fromkeys(record["credit"] for record in records)).strip(),
        "simulated": max(record["simulated"] for record in records),
        **({"notes": "\n".join(notes)} if notes else {}),
    }
