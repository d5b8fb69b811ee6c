"""Execute a stored run, in a command's own process or in a kernel."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from workbench.core.devices import select_device
from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT, Progress, Update
from workbench.core.registry import get_study
from workbench.core.settings import StudySettings
from workbench.core.study import Study
from workbench.runs import processes
from workbench.runs.arguments import may_need_dask
from workbench.runs.device_lock import acquire_device_lock
from workbench.runs.run_store import HEARTBEAT_SECONDS, Run
from workbench.runs.startup import hide_dask, reduce_garbage_collection
from workbench.runs.tracker import ProgressTracker

if TYPE_CHECKING:
    import xarray as xr

QUEUED_STAGE = "Waiting for another fit to finish"
_PUBLISH_SECONDS = 0.1


@contextlib.contextmanager
def _publish_status(run: Run, get_changes: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Write the status from a thread during the block, so that the fit never blocks on the disk."""
    finished = threading.Event()

    def publish_until_finished() -> None:
        last_changes, last_write_time = None, 0.0
        while not finished.wait(_PUBLISH_SECONDS):
            if run.cancel_flag_path.exists():
                os._exit(1)
            if (
                changes := get_changes()
            ) != last_changes or time.monotonic() > last_write_time + HEARTBEAT_SECONDS:
                with contextlib.suppress(WorkbenchError):  # the fit's own writes report a full disk
                    run.update_status(**changes)
                last_changes, last_write_time = changes, time.monotonic()

    thread = threading.Thread(target=publish_until_finished, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _load_inputs(run: Run, recording: xr.Dataset | None) -> tuple[Study, xr.Dataset | None, StudySettings]:
    # This takes a second to import, by which time the run is already shown as running.
    from workbench.runs.compute import load_recording

    study = get_study(run.request.study)
    if recording is None and run.source is not None:
        recording = load_recording(study, run.source, run.read_options)
    return study, recording, study.settings(**run.request.settings)


def _compute_with_checkpoints(
    run: Run,
    study: Study,
    recording: xr.Dataset | None,
    settings: StudySettings,
    callback: Callable[[Update], object],
) -> xr.Dataset:
    from workbench.runs.checkpoints import StoredRunProgress
    from workbench.runs.compute import compute_result

    return compute_result(study, recording, settings, StoredRunProgress(run, recording, callback))


def store_result(run: Run, result: xr.Dataset) -> dict[str, float]:
    from workbench.core.results import get_metrics
    from workbench.io.results import save

    save(result, run.result_path, overwrite=True)
    if export := get_study(run.request.study).export:
        export(result, run.directory)
    return get_metrics(result)


def execute_run(run: Run, progress: Progress = SILENT, recording: xr.Dataset | None = None) -> xr.Dataset:
    """Compute and store the run's result, resuming from any checkpoints. `recording` is its loaded input."""
    if processes.is_secondary_rank():
        with contextlib.chdir(run.working_directory):
            return _compute_with_checkpoints(run, *_load_inputs(run, recording), lambda _: None)
    tracker, status_fields = ProgressTracker(), {"state": "running"}

    def handle_update(update: Update) -> None:
        tracker(update)
        progress(*update)

    def report_queued() -> None:
        status_fields["state"] = "queued"
        progress(QUEUED_STAGE, 0, 0)

    try:
        run.update_status(process=processes.get_identity(), **status_fields)
        run.append_log(f"Started in process {os.getpid()} of {sys.executable}")
        with (
            _publish_status(run, lambda: status_fields | {"progress": tracker.get_snapshot()}),
            contextlib.chdir(run.working_directory),
        ):
            study, recording, settings = _load_inputs(run, recording)
            device = select_device(settings, recording)
            with acquire_device_lock(device, report_queued):
                status_fields.update(state="running", device=device)
                run.append_log(f"Computing on {device}")
                result = _compute_with_checkpoints(run, study, recording, settings, handle_update)
                metrics = store_result(run, result)
        run.update_status(
            state="done", device=result.attrs["device"], headline=metrics, progress=tracker.get_snapshot()
        )
    except KeyboardInterrupt:
        run.update_status(state="cancelled")
        raise
    except Exception as error:
        is_expected = isinstance(error, WorkbenchError | OSError)
        run.append_log(f"Failed: {error if is_expected else traceback.format_exc()}")
        run.update_status(
            state="failed", error=str(error) if is_expected else repr(error), explained=is_expected
        )
        raise
    run.append_log("Done")
    shutil.rmtree(run.checkpoint_directory, ignore_errors=True)
    run.preview_path.unlink(missing_ok=True)
    return result


def execute_and_exit(run_directory: str) -> NoReturn:
    """Execute a run in a kernel, and exit. No client stays connected, so output is redirected to the log."""
    run = Run(Path(run_directory))
    try:
        sys.stdout = sys.stderr = log = run.log_path.open("a", buffering=1, encoding="utf-8")
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        faulthandler.enable(log)
        reduce_garbage_collection()
        with contextlib.suppress(WorkbenchError):  # the run records a missing study
            if not may_need_dask(get_study(run.request.study), run.source, run.read_options):
                hide_dask()
        execute_run(run)
    finally:
        os._exit(0)
