"""Create stored runs, wait for them, and find an existing run of an identical request."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.paths import RUN_INPUT_NAME
from workbench.core.progress import Progress
from workbench.core.registry import is_installed
from workbench.core.results import hash_recording
from workbench.core.study import Study
from workbench.io.examples import get_examples
from workbench.io.loading import load
from workbench.io.netcdf import read_attributes, write_netcdf
from workbench.io.options import IN_MEMORY, ReadOptions, resolve_input_path
from workbench.runs import processes
from workbench.runs.arguments import resolve_data
from workbench.runs.compute import (
    build_example_settings,
    build_settings,
    load_recording,
    make_attrs_serializable,
)
from workbench.runs.execute import QUEUED_STAGE, execute_run
from workbench.runs.run_store import Run, RunRequest, list_runs

_POLL_SECONDS = 0.1


def get_recording_source(recording: xr.Dataset | None) -> tuple[str | None, dict[str, Any]]:
    """Return the source and the read options that a recording was loaded with."""
    attrs = {} if recording is None else recording.attrs
    return attrs.get("source"), json.loads(attrs.get("read_options", "{}"))


def is_unmodified_lazy_file(recording: xr.Dataset) -> bool:
    """Return whether `recording` is lazy and equals its source file, whose name a selection also keeps."""
    source, read_options = get_recording_source(recording)
    if (
        not (recording["signal"].chunks and source and Path(source).exists())
        or IN_MEMORY in read_options.values()
    ):
        return False
    from dask.base import tokenize

    reloaded = load(source, **read_options)
    return tokenize(reloaded) == tokenize(recording) or hash_recording(reloaded) == hash_recording(recording)


def _make_recording_serializable(recording: xr.Dataset) -> xr.Dataset:
    recording = recording.copy().drop_encoding()
    recording.attrs = make_attrs_serializable(recording.attrs)
    for variable in recording.variables.values():
        variable.attrs = make_attrs_serializable(variable.attrs)
    return recording


def _resolve_source(data: str | os.PathLike[str] | None, read_options: Mapping[str, Any]) -> str | None:
    """Return an example's name or an absolute path, which any working directory resolves."""
    if data is None:
        return None
    path = Path(data).expanduser()
    if isinstance(data, str) and data in get_examples() and not path.is_file():
        return data
    if not path.exists():
        load(data, **read_options)  # succeeds for a downloaded data set, and otherwise raises the best error
        return str(data)
    return str(resolve_input_path(path))


def create_run(
    study: Study, data: Any, read_options: Mapping[str, Any], values: Mapping[str, Any], kernel: str | None
) -> Run:
    """Create a stored run. Files and examples are referenced; in-memory data are copied to its directory."""
    if not is_installed(study.name):
        raise WorkbenchError(
            f"the study {study.name!r} is not installed, so kernel={kernel!r} cannot import it; "
            "leave out kernel, or declare the study in the entry-point group workbench.studies"
        )
    if kernel is not None:
        from workbench.runs.kernels import validate_kernel_name

        kernel = validate_kernel_name(kernel)
    data = resolve_data(study, data, read_options)
    recorded_options = ReadOptions(**read_options).to_record()
    if (data is None or isinstance(data, str | os.PathLike)) and IN_MEMORY not in recorded_options.values():
        source = _resolve_source(data, read_options)
        settings = build_example_settings(study, source, values).to_dict()
        return Run.create(RunRequest(study.name, source, recorded_options, settings), kernel)
    recording = load_recording(study, data, read_options)
    assert recording is not None
    settings = build_settings(study, recording, values).to_dict()
    if is_unmodified_lazy_file(recording):
        return Run.create(RunRequest(study.name, *get_recording_source(recording), settings), kernel)
    run = Run.create(RunRequest(study.name, RUN_INPUT_NAME, {}, settings), kernel)
    try:
        write_netcdf(_make_recording_serializable(recording), run.directory / RUN_INPUT_NAME)
    except BaseException:
        shutil.rmtree(run.directory)
        raise
    return run


def load_run_result(run: Run) -> xr.Dataset:
    if (status := run.get_status()).state == "failed":
        hint = f"; `workbench runs resume {run.id}` resumes from its checkpoint"
        raise WorkbenchError(status.error + (hint if run.checkpoint_directory.exists() else ""))
    return load(run.get_finished_result_path())


def execute_and_wait(run: Run, progress: Progress, recording: xr.Dataset | None = None) -> xr.Dataset:
    """Execute a new or reopened run, here or in its kernel, and wait. An interrupt cancels it."""
    if (kernel := run.get_status().kernel) is None:
        return execute_run(run, progress, recording)
    from workbench.runs.kernels import launch_run

    try:
        launch_run(run, kernel)
        last_progress = None
        while True:
            status = run.get_status()
            if status.state == "queued":
                progress(QUEUED_STAGE, 0, 0)
            elif (snapshot := status.progress) and snapshot != last_progress:
                progress(snapshot["stage"], snapshot["done"], snapshot["total"], snapshot["objective"])
                last_progress = snapshot
            if not status.is_active:
                break
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        run.cancel()
        raise
    processes.wait_for_exit(status.process)
    return load_run_result(run)


def find_identical_run(
    request: RunRequest, recording: xr.Dataset | None, kernel: str | None = None
) -> Run | None:
    """Return the newest run of `request` that is active, or that is done and had the same input hash."""
    for run in list_runs():
        if run.request_error or not run.request.is_equivalent(request):
            continue
        status = run.get_status()
        if kernel not in (None, status.kernel):
            continue
        if status.is_active:
            return run
        if status.state == "done":
            with contextlib.suppress(WorkbenchError, OSError):  # a damaged or missing result is not reused
                source_hash = read_attributes(run.result_path)["source_hash"]
                if recording is None or source_hash == hash_recording(recording):
                    return run
    return None
