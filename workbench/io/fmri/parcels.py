"""Tables of fMRI parcels, one for each run: XCP-D's, nilearn's and others like them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.recording import AUXILIARY_AXES, as_recording, get_sampling_interval, stack_trials
from workbench.core.validation import validate_size
from workbench.io.directories import is_side_file, list_files
from workbench.io.fmri.subjects import parse_subjects
from workbench.io.names import make_natural_sort_key
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.provenance import add_manifest, add_notes
from workbench.io.registry import READERS, TEXT_SUFFIXES, validate_path_exists
from workbench.io.selection import make_time_coordinate
from workbench.io.tables.delimited import read_text_table
from workbench.io.tables.reader import convert_table
from workbench.io.text import decode_file

_SCAN_ENTITIES = ("sub", "ses", "task", "acq", "ce", "dir", "run")
_VERSION_ENTITIES = ("rec", "echo", "hash")  # reconstructions, echoes and configurations of one scan
_RUN_ENTITIES = (*_SCAN_ENTITIES, *_VERSION_ENTITIES)
_VARIANT_ENTITIES = ("space", "atlas", "seg", "stat", "desc")
_NON_SERIES_NAME = re.compile(
    r"(^|_)(participants|sessions|scans|events|outliers|motion|design|qc|relmat|dseg|morph|readme|licen[cs]e)$"
    r"|desc-confounds|stat-(?!mean)",
    re.IGNORECASE,
)
_SCHAEFER_LABEL = re.compile(r"(?:\d+Networks_)?([LR])H_([A-Za-z]+)_")


class _Run(NamedTuple):
    path: Path
    arrays: dict[str, np.ndarray]  # the signal and the auxiliary variables, time first
    names: dict[str, list[str]]  # column names by axis, if the table has a header
    start: float
    interval: float | None
    units: str | None
    notes: list[str]


def _parse_bids_entities(path: Path) -> dict[str, str]:
    """Return the key-value pairs of a BIDS file name, such as `sub-01_task-rest`."""
    return dict(re.findall(r"(?:^|_)([a-z]+)-([A-Za-z0-9+]+)(?=_|$)", path.name.partition(".")[0]))


def _parse_run_entities(path: Path) -> dict[str, str]:
    return {key: value for key, value in _parse_bids_entities(path).items() if key in _RUN_ENTITIES}


def _select_variant(files: list[Path], options: ReadOptions, source: str) -> list[Path]:
    """Return the files of one atlas and space, and of one version if a scan has several."""
    runs = list(map(_parse_run_entities, files))
    scans = {tuple(map(run.get, _SCAN_ENTITIES)) for run in runs}
    has_versions = len(scans) < len({tuple(map(run.get, _RUN_ENTITIES)) for run in runs})
    keys = (*_VARIANT_ENTITIES, *(_VERSION_ENTITIES if has_versions else ()))
    files_by_variant: dict[tuple[tuple[str, str], ...], list[Path]] = {}
    for path in files:
        variant = tuple(pair for pair in _parse_bids_entities(path).items() if pair[0] in keys)
        files_by_variant.setdefault(variant, []).append(path)
    shared = set.intersection(*map(set, files_by_variant))
    files_by_name = {
        "_".join(value for key, value in variant if (key, value) not in shared): paths
        for variant, paths in files_by_variant.items()
    }
    if options.variable in files_by_name:
        return files_by_name[options.variable]
    if options.variable and not (len(files_by_variant) == 1 and options.variable in dict(shared).values()):
        raise make_option_error("variable", options.variable, "atlas", filter(None, files_by_name))
    if len(files_by_name) > 1:
        raise WorkbenchError(
            f"{source} holds tables for {format_name_list(files_by_name, 30)}; choose one with variable="
        )
    return files


def _make_separate_recordings_error(directory: Path, kind: str, files: list[Path]) -> WorkbenchError:
    names = format_name_list((path.name for path in files), 3)
    return WorkbenchError(
        f"{directory.name} holds {kind} ({names}), which open one at a time; open one, or fit each with "
        f"`workbench sweep STUDY --grid 'data=DIRECTORY/*{files[0].suffix}'`"
    )


def _find_run_tables(directory: Path, options: ReadOptions) -> list[Path]:
    """Return the tables of the runs. Side files, such as notes.txt, are not among them."""
    readable = [
        path for path in list_files(directory) if path.suffix.lower() in READERS and not is_side_file(path)
    ]
    files = [
        path
        for path in readable
        if path.suffix.lower() in TEXT_SUFFIXES and not _NON_SERIES_NAME.search(path.stem)
    ]
    if not files and (others := [path for path in readable if path.suffix.lower() not in TEXT_SUFFIXES]):
        raise _make_separate_recordings_error(directory, "separate recordings", others)
    files = [path for path in files if path.stem.endswith(("_timeseries", "_bold"))] or files
    if not files:
        raise WorkbenchError(
            f"{directory.name} is not a directory that can be read; it should hold Kilosort's, Suite2p's, "
            "XCP-D's or Algonauts' files, or a table for each run"
        )
    files = _select_variant(files, options, directory.name)
    # XCP-D can also write a subject's runs joined together, which would count each volume twice.
    runs = {path: _parse_run_entities(path) for path in files}
    task = {path: tuple(map(run.get, ("sub", "ses", "task", "acq", "ce"))) for path, run in runs.items()}
    single_runs = {path for path, run in runs.items() if {"run", "dir"} & run.keys()}
    split_tasks = {task[path] for path in single_runs}
    return [path for path in files if path in single_runs or task[path] not in split_tasks]


def _find_sidecars(path: Path, suffix: str) -> list[Path]:
    """Return the files of the same run, or else those of the same scan that name no other version of it."""
    if "sub" not in (run := _parse_run_entities(path)):
        return []
    others = {
        other: _parse_run_entities(other) for other in sorted(path.parent.glob(f"sub-{run['sub']}_*{suffix}"))
    }
    versions = {key: run[key] for key in _VERSION_ENTITIES if key in run}
    return [other for other, entities in others.items() if entities == run] or [
        other for other, entities in others.items() if versions | entities == run
    ]


def _read_repetition_time(path: Path, sources: list[Path]) -> float | None:
    for sidecar in [*_find_sidecars(path, "_timeseries.json"), *_find_sidecars(path, "_bold.json")]:
        metadata = json.loads(str(decode_file(sidecar).unicode_markup)) if sidecar.exists() else None
        seconds = metadata.get("RepetitionTime") if isinstance(metadata, dict) else None
        if isinstance(seconds, int | float) and seconds > 0:
            sources.append(sidecar)
            return seconds
    return None


def _censor_volumes(values: np.ndarray, path: Path, outliers: Path) -> np.ndarray:
    """Return all volumes with NaN at motion outliers, whether XCP-D deleted or interpolated them."""
    validate_path_exists(outliers)
    table = read_text_table(outliers, ReadOptions())
    # Where there is a column `denoising`, it adds the volumes that were censored for lying between outliers.
    is_outlier = table.get_numbers("denoising" if "denoising" in table.frame else table.frame.columns[0]) > 0
    if len(values) not in (len(is_outlier), (~is_outlier).sum()):
        raise WorkbenchError(
            f"{path.name} has {len(values)} rows, but {outliers.name} lists {len(is_outlier)} volumes and "
            f"keeps {(~is_outlier).sum()}"
        )
    restored = np.full((len(is_outlier), values.shape[1]), np.nan)
    restored[~is_outlier] = values[~is_outlier] if len(values) == len(is_outlier) else values
    return restored


def _read_run(path: Path, options: ReadOptions, sources: list[Path]) -> _Run:
    validate_path_exists(path)
    sources.append(path)
    table_options = options.replace(channels=None)
    table = read_text_table(path, table_options, numeric_header=True)
    if table.keypoints:
        raise _make_separate_recordings_error(path.parent, "DeepLabCut files", [path])
    if all(name.isdecimal() for name in table.frame.columns) or path.stem.endswith("_timeseries"):
        table_options.time_column = options.time_column or "none"
    recording = as_recording(convert_table(table, table_options))
    if recording.sizes["trial"] > 1 or "feature" in recording.dims:
        raise WorkbenchError(
            f"{path.name} holds several trials or values; in a directory, each table is one run"
        )
    axes = {name: axis for name, axis in {"signal": "channel", **AUXILIARY_AXES}.items() if name in recording}
    arrays = {name: recording[name].values[0] for name in axes}
    names = {axis: list(map(str, recording[axis].values)) for axis in axes.values() if table.has_header}
    notes = recording.attrs.get("notes", "").splitlines()
    for outliers in _find_sidecars(path, "_outliers.tsv")[:1]:
        arrays = {name: _censor_volumes(values, path, outliers) for name, values in arrays.items()}
        notes.append("Volumes that XCP-D marks as high in motion are missing values.")
        sources.append(outliers)
    if (units := recording["time"].attrs.get("units")) == "steps":
        return _Run(path, arrays, names, 0.0, _read_repetition_time(path, sources), "s", notes)
    return _Run(
        path, arrays, names, float(recording["time"][0]), get_sampling_interval(recording), units, notes
    )


def _stack_runs(runs: list[_Run]) -> xr.Dataset:
    signals = [run.arrays["signal"] for run in runs]
    headerless = [run.path for run in runs if not run.names]
    if headerless and (len(headerless) < len(runs) or len({values.shape[1] for values in signals}) > 1):
        raise WorkbenchError(
            f"{headerless[0].name} has no header, so its columns cannot be matched with the other tables'"
        )
    headers = [run.names.get("channel") or list(map(str, range(signals[0].shape[1]))) for run in runs]
    for run, header in zip(runs, headers, strict=True):
        if header == list(map(str, range(len(header)))) and any(other != header for other in headers):
            raise WorkbenchError(
                f"the header of {run.path.name} only numbers its columns from 0 to {len(header) - 1}, and "
                "other tables have other columns, so its parcels cannot be matched; head each column with "
                "its parcel's label"
            )
    names = list(dict.fromkeys(name for header in sorted(headers, key=len, reverse=True) for name in header))
    names = sorted(names, key=int) if all(name.isdecimal() for name in names) else names
    index_by_name, length = {name: index for index, name in enumerate(names)}, list(map(len, signals))
    validate_size(shape := (len(runs), max(length), len(names)), "the signal")
    signal = np.full(shape, np.nan)
    for trial, (values, header) in enumerate(zip(signals, headers, strict=True)):
        signal[trial][: len(values), [index_by_name[name] for name in header]] = values
    recording = xr.Dataset({"signal": (("trial", "time", "channel"), signal)}, {"length": ("trial", length)})
    for name, axis in AUXILIARY_AXES.items():
        if name in runs[0].arrays:
            recording[name] = (("trial", "time", axis), stack_trials([run.arrays[name] for run in runs])[0])
    return (
        recording
        if headerless
        else recording.assign_coords(runs[0].names | {"channel": names} | _parse_network_coordinates(names))
    )


def _build_time_coordinates(runs: list[_Run], step_count: int) -> dict[str, Any]:
    """Return `time`, and also `onset` if the runs start at different times."""
    if not (timed_runs := [(run.interval, run) for run in runs if run.interval]):
        return {"time": make_time_coordinate(step_count, None)}
    interval, first = timed_runs[0]
    for other_interval, other in timed_runs:
        if not np.isclose(other_interval, interval, rtol=1e-3):
            raise WorkbenchError(
                f"{first.path.name} has steps of {interval:g} but {other.path.name} has {other_interval:g}; "
                "put runs with one repetition time in a directory of their own"
            )
    starts = [run.start for run in runs]
    has_common_start = np.ptp(starts) < interval / 2
    time = np.round((starts[0] if has_common_start else 0) + interval * np.arange(step_count), 9)
    coords = {"time": ("time", time, {"units": first.units} if first.units else {})}
    return coords if has_common_start else coords | {"onset": ("trial", starts)}


def _parse_network_coordinates(names: Sequence[str]) -> dict[str, Any]:
    matches = [_SCHAEFER_LABEL.match(name) for name in names]
    if not any(matches):
        return {}
    return {
        "network": ("channel", [match[2] if match else "other" for match in matches]),
        "hemisphere": ("channel", [match[1] if match else "" for match in matches]),
    }


def _build_trial_coordinates(files: list[Path], root: Path, options: ReadOptions) -> dict[str, Any]:
    """Return the per-trial labels. Runs with equal task and run number share a `segment`; rest has none."""
    runs = [_parse_run_entities(path) for path in files]
    trials = [path.relative_to(root).with_suffix("").as_posix() for path in files]
    subjects, guessed_paths = parse_subjects(trials, options.subject_pattern)
    subject_attrs = {"guessed": format_name_list(guessed_paths, 3)} if guessed_paths else {}
    segments = [
        run["task"] + (f" run {run['run'].lstrip('0') or 0}" if "run" in run else "")
        if not run.get("task", "rest").lower().startswith("rest")
        else None
        for run in runs
    ]
    coords: dict[str, Any] = {"file": ("trial", trials), "subject": ("trial", subjects, subject_attrs)}
    if any(segments):
        coords["segment"] = ("trial", [name or trial for name, trial in zip(segments, trials, strict=True)])
    return coords


@contextmanager
def open_parcels(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    """Open a directory with one table for each run, or a single XCP-D table."""
    files = (
        sorted(_find_run_tables(path, options), key=lambda file: make_natural_sort_key(str(file)))
        if path.is_dir()
        else [path]
    )
    sources: list[Path] = []
    runs = [_read_run(file, options, sources) for file in files]
    recording = _stack_runs(runs)
    labels = _build_trial_coordinates(files, path if path.is_dir() else path.parent, options)
    recording = recording.assign_coords(labels | _build_time_coordinates(runs, recording.sizes["time"]))
    notes = [note for run in runs for note in run.notes]
    if path.is_dir() and (side_files := [file.name for file in list_files(path) if is_side_file(file)]):
        notes.append(f"Side files, not read: {format_name_list(side_files, 4)}.")
    if len(files) > 1 and (guessed := recording["subject"].attrs.get("guessed")):
        notes.append(f"The subjects of {guessed} were guessed; give subject_pattern=, such as {{subject}}_*.")
    if not (options.rate or any(run.interval for run in runs)):
        notes.append("No repetition time was found; give its inverse with rate=.")
    yield add_manifest(add_notes(recording, *notes), sources)
