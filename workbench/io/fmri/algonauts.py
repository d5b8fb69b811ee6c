"""The Algonauts 2025 challenge's fMRI (CNeuroMod) and stimulus features, read one trial at a time."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array
import h5py
import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.validation import validate_size
from workbench.io.arrays.containers import make_pickle_error
from workbench.io.directories import list_files
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.provenance import add_manifest, add_notes
from workbench.io.registry import ALGONAUTS_FILE_NAME, validate_path_exists
from workbench.io.selection import validate_declared_size

REPETITION_TIME = 1.49
_MAX_LENGTH_MISMATCH = 5  # rows by which features may differ in length from the fMRI; 1 or 2 is usual
_FEATURE_NAMES = ("visual", "audio", "language_pooler_output", "language")

# The order of Schaefer et al.'s (2018) 1,000 parcels in 7 networks: 500 on the left, then 500 on the right.
_NETWORKS = ["Vis", "SomMot", "DorsAttn", "SalVentAttn", "Limbic", "Cont", "Default"] * 2 + ["Cont"]
_NETWORK_SIZES = [81, 91, 61, 55, 29, 57, 126, 81, 103, 61, 66, 31, 70, 86, 2]


class _DatasetReference(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, int]


class _Run(NamedTuple):
    subject: str
    segment: str
    showing: int
    reference: _DatasetReference


def _make_reference(dataset: Any, path: Path) -> _DatasetReference:
    if not isinstance(dataset, h5py.Dataset) or dataset.ndim != 2 or dataset.dtype.kind not in "iuf":
        raise WorkbenchError(f"{dataset.name} in {path.name} is not an array of volumes by columns")
    validate_declared_size(dataset.shape, dataset.dtype.itemsize, dataset.name, path)
    return _DatasetReference(path, dataset.name, dataset.shape)


def _iterate_runs(path: Path) -> Iterator[_Run]:
    """Yield the file's runs, identified by task, because sessions are not in episode order."""
    validate_path_exists(path)
    with h5py.File(path, "r") as file:
        for key, dataset in file.items():
            if not (match := re.search(r"task-([A-Za-z0-9]+)(?:_run-(\d+))?", key)):
                raise WorkbenchError(f"{key} in {path.name} names no task, as ses-003_task-s01e01a does")
            yield _Run(
                path.name.partition("_")[0], match[1], int(match[2] or 1), _make_reference(dataset, path)
            )


def _find_features(files: Sequence[Path]) -> dict[str, dict[str, _DatasetReference]]:
    """Return the feature datasets by modality and segment."""
    features: dict[str, dict[str, _DatasetReference]] = {}
    for path in (
        path for path in files if path.suffix == ".h5" and not ALGONAUTS_FILE_NAME.fullmatch(path.name)
    ):
        validate_path_exists(path)
        with h5py.File(path, "r") as file:
            groups = {name: group for name, group in file.items() if isinstance(group, h5py.Group)}
            for name, kind in (
                (name, kind) for name in groups for kind in _FEATURE_NAMES if kind in groups[name]
            ):
                segment, references = name.rpartition("_")[2], features.setdefault(kind.partition("_")[0], {})
                if segment in references:
                    raise WorkbenchError(
                        f"both {references[segment].path} and {path} hold {kind} features of {segment}; "
                        "choose a directory with one set with stimulus_folder="
                    )
                references[segment] = _make_reference(groups[name][kind], path)
    if not features and (
        pickled_files := [path for path in files if re.fullmatch(r"features_\w+\.npy", path.name)]
    ):
        validate_path_exists(pickled_files[0])
        raise make_pickle_error(pickled_files[0], "Open the fmri directory alone to omit the features. ")
    return dict(sorted(features.items()))


def _get_column_count(references: Sequence[_DatasetReference]) -> int:
    for reference in references:
        if reference.shape[1] != references[0].shape[1]:
            raise WorkbenchError(
                f"{reference.key} in {reference.path.name} has {reference.shape[1]} columns, but "
                f"{references[0].key} in {references[0].path.name} has {references[0].shape[1]}"
            )
    return references[0].shape[1]


def _read_trial(
    references: Sequence[_DatasetReference | None], widths: Sequence[int], length: int, step_count: int
) -> np.ndarray:
    """Concatenate datasets by column, aligned at the first row, with NaN where one is short or absent."""
    values = np.full((1, step_count, sum(widths)), np.nan, np.float32)
    for reference, end, width in zip(references, np.cumsum(widths), widths, strict=True):
        if reference is not None:
            row_count = min(length, reference.shape[0])
            with h5py.File(reference.path, "r") as file:
                values[0, :row_count, end - width : end] = file[reference.key][:row_count]
    return values


def _build_dask_array(
    trials: list[list[_DatasetReference | None]], widths: list[int], length: list[int]
) -> dask.array.Array:
    step_count = max(length)
    validate_size((step_count, sum(widths)), "one trial", itemsize=4)
    name = f"algonauts-{uuid.uuid4().hex}"
    graph = {
        (name, trial, 0, 0): (partial(_read_trial, references, widths, length[trial], step_count),)
        for trial, references in enumerate(trials)
    }
    return dask.array.Array(graph, name, ((1,) * len(trials), (step_count,), (sum(widths),)), np.float32)


def _add_inputs(
    recording: xr.Dataset, runs: list[_Run], features: dict[str, dict[str, _DatasetReference]]
) -> xr.Dataset:
    trials = [[references.get(run.segment) for references in features.values()] for run in runs]
    for run, references in zip(runs, trials, strict=True):
        for reference in filter(None, references):
            if abs(reference.shape[0] - run.reference.shape[0]) > _MAX_LENGTH_MISMATCH:
                raise WorkbenchError(
                    f"{reference.key} in {reference.path.name} has {reference.shape[0]} rows, but "
                    f"{run.subject} has {run.reference.shape[0]} volumes of {run.segment}; features need one "
                    "row for each volume"
                )
    widths = [_get_column_count(list(references.values())) for references in features.values()]
    names = [
        f"{kind} {index}" for kind, width in zip(features, widths, strict=True) for index in range(width)
    ]
    inputs = _build_dask_array(trials, widths, [run.reference.shape[0] for run in runs])
    recording = recording.assign(inputs=(("trial", "time", "input"), inputs)).assign_coords(input=names)
    incomplete_segments = dict.fromkeys(
        run.segment for run, references in zip(runs, trials, strict=True) if None in references
    )
    return (
        add_notes(recording, f"Features are missing for {format_name_list(incomplete_segments)}.")
        if incomplete_segments
        else recording
    )


def _parse_episode(segment: str) -> str:
    """Return the episode or film of `segment`: s01e01 for s01e01a, and bourne for bourne01."""
    return match[0] if (match := re.match(r"s\d+e\d+|[a-z]+", segment)) else segment


@contextmanager
def open_algonauts(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    """Open a directory or one subject's file. `variable` selects one subject or one task, such as movie10."""
    files = list_files(path) if path.is_dir() else [path]
    scans = [file for file in files if ALGONAUTS_FILE_NAME.fullmatch(file.name)]
    if options.variable:
        entities = {file: ALGONAUTS_FILE_NAME.findall(file.name)[0] for file in scans}
        if not (scans := [file for file in scans if options.variable in entities[file]]):
            choices = sorted({part for pair in entities.values() for part in pair})
            raise make_option_error("variable", options.variable, "subject or task", choices)
    runs = sorted(run for file in scans for run in _iterate_runs(file))
    if not runs:
        raise WorkbenchError(f"there are no data: {path.name} holds no runs")
    parcel_count, length = (
        _get_column_count([run.reference for run in runs]),
        [run.reference.shape[0] for run in runs],
    )
    coords: dict[str, Any] = {
        "time": ("time", np.round(REPETITION_TIME * np.arange(max(length)), 9), {"units": "s"}),
        "channel": [str(parcel + 1) for parcel in range(parcel_count)],
        "length": ("trial", length),
        "subject": ("trial", [run.subject for run in runs]),
        "segment": ("trial", [run.segment for run in runs]),
        "episode": ("trial", [_parse_episode(run.segment) for run in runs]),
        "showing": ("trial", [run.showing for run in runs]),
    }
    if parcel_count == sum(_NETWORK_SIZES):
        coords["network"] = ("channel", np.repeat(_NETWORKS, _NETWORK_SIZES))
        coords["hemisphere"] = ("channel", np.repeat(["L", "R"], parcel_count // 2))
    signal = _build_dask_array([[run.reference] for run in runs], [parcel_count], length)
    credit = "Algonauts Project 2025 (Gifford et al.), from the Courtois NeuroMod data."
    recording = xr.Dataset({"signal": (("trial", "time", "channel"), signal)}, coords, {"credit": credit})
    if options.stimulus_folder:
        if not (directory := Path(options.stimulus_folder).expanduser().resolve()).is_dir():
            raise WorkbenchError(f"stimulus_folder={options.stimulus_folder!r} is not a directory")
        files = list_files(directory)
    if features := _find_features(files):
        recording = _add_inputs(recording, runs, features)
    elif options.stimulus_folder:
        raise WorkbenchError(
            f"stimulus_folder={options.stimulus_folder!r} holds no HDF5 features: "
            f"{format_name_list(_FEATURE_NAMES)}"
        )
    feature_files = (
        references[run.segment].path
        for references in features.values()
        for run in runs
        if run.segment in references
    )
    yield add_manifest(recording, [*scans, *feature_files])
