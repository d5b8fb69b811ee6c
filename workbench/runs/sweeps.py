"""`wb.sweep`: one study over a grid of settings, on Dask."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from filelock import FileLock, Timeout

from workbench.core.errors import WorkbenchError
from workbench.core.grid import expand_grid, format_point
from workbench.core.paths import get_workspace_directory
from workbench.core.progress import ProgressChoice, open_progress
from workbench.core.registry import get_study
from workbench.core.results import build_provenance
from workbench.core.study import Study
from workbench.io.options import ReadOptions
from workbench.io.output_file import OutputFile, detect_output_kind
from workbench.io.relocation import list_input_paths
from workbench.runs.arguments import split_keywords
from workbench.runs.compute import build_settings, load_recording
from workbench.runs.dispatch import SWEEP_STAGE, compute_points, select_local_devices, serialize_study
from workbench.runs.source_hash import hash_study_source
from workbench.runs.sweep_recordings import expand_data_axis, make_loading_study, merge_provenance
from workbench.runs.sweep_results import (
    PointOutcome,
    build_sweep_dataset,
    make_sweep_output,
    validate_sweep_grid,
    write_sweep,
)


class _Journal:
    """The completed points of an unfinished sweep, as JSON lines."""

    def __init__(self, identity: object) -> None:
        key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        self.path = get_workspace_directory("sweeps") / f"{key}.jsonl"

    def acquire_lock(self) -> contextlib.AbstractContextManager:
        try:
            return FileLock(self.path.with_suffix(".lock")).acquire(timeout=0)
        except Timeout:
            raise WorkbenchError("an identical sweep is already running") from None

    def read_outcomes(self) -> dict[int, PointOutcome]:
        outcomes = {}
        for line in self.path.read_text(encoding="utf-8").splitlines() if self.path.exists() else []:
            with contextlib.suppress(ValueError, TypeError):  # a line that was truncated by a kill
                index, *fields = json.loads(line)
                outcomes[index] = PointOutcome(*fields)
        return outcomes

    def append_outcome(self, index: int, outcome: PointOutcome) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([index, *outcome]))


def sweep(
    study: str | Study,
    data: Any = None,
    grid: Mapping[str, Any] | None = None,
    scheduler: Any = None,
    *,
    workers: int | None = None,
    progress: ProgressChoice = True,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> xr.Dataset:
    """Run a study at every combination of the settings in a grid, and return its metrics.

    After an interruption, the same call computes only the points that are missing.

    Parameters
    ----------
    study : str or Study
        The name of an installed study, or a `Study`. One that is not installed is pickled for the workers.
    data : path, str, array, DataFrame or xarray object, optional
        Anything that `load` takes. It is read once. By default, the study's example or simulation.
    grid : dict
        Setting names mapped to their values, such as ``{"states": [2, 4], "seed": range(3)}``, with at most
        100,000 combinations. The name ``"data"`` maps to paths or globs, and fits each of those recordings.
    scheduler : str or distributed.deploy.Cluster, optional
        The address of a Dask scheduler, or a cluster object. By default, a cluster is started on 127.0.0.1.
    workers : int, optional
        The number of local worker processes. By default, one for each core as far as memory allows, or one
        for each GPU if the study uses them.
    progress : bool, callable or Progress, default True
        As for `run`. Updates count completed points.
    out : path, optional
        A ``.nc`` or ``.csv`` file to which the sweep is also saved. A ``.nc`` replaces an earlier sweep, and
        that one's plot.
    overwrite : bool, default False
        Also replace an `out` of another kind, or a read-only one.
    **settings
        The settings that are the same at every point, and the options of `load`.

    Returns
    -------
    xarray.Dataset
        A dimension for each setting of `grid`, and a variable for each metric, which is NaN where the point
        failed. ``failure`` holds the reason, and ``fit_seconds`` and ``fit_device`` describe each fit.

    Raises
    ------
    WorkbenchError
        If an argument is not valid, the study cannot be sent to the workers, or every point fails.
    """
    grid = expand_data_axis(grid or {})
    inputs = [*list_input_paths(data, settings), *grid.get("data", ())]
    output = None if out is None else make_sweep_output(out, inputs, overwrite)  # fail before the computation
    with open_sweep(get_study(study), data, grid, settings, scheduler, workers, progress) as result:
        if output is not None:
            write_sweep(result, output)
            if output.path.suffix.lower() == ".nc":
                _update_plot(result, output.path.with_suffix(".html"))
    return result


def _update_plot(result: xr.Dataset, plot_path: Path) -> None:
    """Replace the plot that `workbench sweep` wrote beside the replaced sweep, if there is one."""
    if detect_output_kind(plot_path) == "sweep plot":
        from workbench.runs.sweep_view import save_sweep_plot

        save_sweep_plot(result, OutputFile(plot_path, "sweep plot", overwrite=True))


@contextlib.contextmanager
def open_sweep(
    study: Study,
    data: Any,
    grid: Mapping[str, Any],
    keywords: dict[str, Any],
    scheduler: Any,
    workers: int | None,
    progress: ProgressChoice = True,
) -> Iterator[xr.Dataset]:
    """Yield the completed sweep. Its journal is deleted only if the block, which saves it, succeeds."""
    read_options, fixed_settings = split_keywords(study, keywords)
    worker_study = study
    if "data" in grid:
        read_options = ReadOptions(**read_options).get_overrides()
        if data is not None:
            raise WorkbenchError("data is in the grid, so it cannot also be given as the sweep's recording")
        worker_study = make_loading_study(study, read_options)
    axes = validate_sweep_grid(worker_study, grid, fixed_settings)
    if workers is not None and scheduler is not None:
        raise WorkbenchError(f"workers={workers} starts a local cluster; leave out either it or scheduler")
    if workers is not None and workers < 1:
        raise WorkbenchError(f"workers={workers} must be at least 1")
    study_identity = [repr(serialize_study(study)), hash_study_source(study)]
    points = expand_grid(axes)
    if "data" in axes:
        recording = None
        point_settings, outcomes, provenance, recording_bytes = _inspect_recordings(
            study, read_options, fixed_settings, points
        )
    else:
        recording = load_recording(study, data, read_options)
        point_settings, outcomes = _build_point_settings(
            study, recording, fixed_settings, dict(enumerate(points))
        )
        provenance = build_provenance(study.name, {}, recording, "")
    if not point_settings:
        raise WorkbenchError(outcomes[0].failure)
    common_settings = {
        name: value
        for name, value in next(iter(point_settings.values())).items()
        if name not in axes and all(values[name] == value for values in point_settings.values())
    }
    provenance["settings"] = json.dumps(common_settings)
    if "data" in axes and scheduler is None:  # leave memory for the largest recording in every worker
        settings = worker_study.settings(**next(iter(point_settings.values())))
        workers = len(select_local_devices(settings, workers, None, recording_bytes))
    journal = _Journal(
        [study_identity, provenance["source_hash"], provenance["versions"], list(point_settings.items())]
    )
    with journal.acquire_lock():
        outcomes |= journal.read_outcomes()
        with open_progress(progress) as reporter:

            def report_stage(stage: str) -> None:
                reporter(stage, len(outcomes), len(points))

            if pending := {
                index: values for index, values in point_settings.items() if index not in outcomes
            }:
                completed = compute_points(worker_study, pending, recording, scheduler, workers, report_stage)
                with contextlib.closing(completed):
                    for index, outcome in completed:
                        outcomes[index] = outcome
                        if not outcome.failure:  # a failed point is retried when the sweep resumes
                            journal.append_outcome(index, outcome)
            report_stage(SWEEP_STAGE)
        if all(outcome.failure for outcome in outcomes.values()):
            raise WorkbenchError(f"every point failed; at {format_point(points[0])}: {outcomes[0].failure}")
        result = build_sweep_dataset(axes, [outcomes[index] for index in range(len(points))])
        devices = sorted({outcome.device for outcome in outcomes.values()} - {""})
        yield result.assign_attrs(provenance | {"device": ",".join(devices)})
        journal.path.unlink(missing_ok=True)


def _build_point_settings(
    study: Study,
    recording: xr.Dataset | None,
    fixed_settings: dict[str, Any],
    points: dict[int, dict[str, Any]],
) -> tuple[dict[int, dict[str, Any]], dict[int, PointOutcome]]:
    """Return the complete settings of each valid point, and the failure of each invalid one, by index."""
    point_settings, failures = {}, {}
    for index, point in points.items():
        try:
            point_settings[index] = build_settings(study, recording, fixed_settings | point).to_dict()
        except WorkbenchError as error:
            failures[index] = PointOutcome({}, str(error))
    return point_settings, failures


def _inspect_recordings(
    study: Study, read_options: dict[str, Any], fixed_settings: dict[str, Any], points: list[dict[str, Any]]
) -> tuple[dict[int, dict[str, Any]], dict[int, PointOutcome], dict[str, Any], int]:
    """Read each recording in turn. Return `_build_point_settings`, the provenance and the largest size."""
    points_by_source: dict[str, dict[int, dict[str, Any]]] = {}
    for index, point in enumerate(map(dict, points)):
        points_by_source.setdefault(point.pop("data"), {})[index] = point
    point_settings: dict[int, dict[str, Any]] = {}
    failures: dict[int, PointOutcome] = {}
    provenance, max_bytes = {}, 0
    for source, source_points in points_by_source.items():
        try:
            recording = load_recording(study, source, read_options)
        except WorkbenchError as error:
            failures |= dict.fromkeys(source_points, PointOutcome({}, str(error)))
            continue
        assert recording is not None
        valid, invalid = _build_point_settings(study, recording, fixed_settings, source_points)
        point_settings |= {
            index: values | {"data": recording.attrs["source"]} for index, values in valid.items()
        }
        failures |= invalid
        provenance[source] = build_provenance(study.name, {}, recording, "")
        max_bytes = max(max_bytes, recording.nbytes)
    return point_settings, failures, merge_provenance(provenance) if provenance else {}, max_bytes
