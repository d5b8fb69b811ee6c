"""The worker side of a sweep."""

import asyncio
import contextlib
import json
import os
import pickle
import sys
import threading
import time
import traceback
from typing import Any

import dask
import xarray as xr
from distributed import Security, Worker, WorkerPlugin, get_worker

from workbench.core.devices import select_device
from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress, Update
from workbench.core.registry import get_study
from workbench.core.results import compute_metrics
from workbench.core.study import Study
from workbench.io.loading import load
from workbench.runs.compute import call_study
from workbench.runs.sweep_results import PointOutcome

RecordingPayload = xr.Dataset | tuple[str, dict[str, Any]] | None  # the tuple is a source and read options

_GPU_LOCK = threading.Lock()  # one GPU fit at a time, whatever the worker's threads and resources
_LOAD_LOCK = threading.Lock()


class NoHttpServerMixin:
    """Omits a Dask node's HTTP server, which has no authentication and listens even without a dashboard."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class _LocalWorker(NoHttpServerMixin, Worker):
    pass


class SweepInputs(WorkerPlugin):
    """The study and the recording, which the scheduler sends once to each worker, even one that joins later.

    Scattered data would be lost with the workers that hold them. `study` is an installed study's name, or
    the pickle of an uninstalled one.
    """

    def __init__(self, study: str | bytes, recording: RecordingPayload) -> None:
        self._study, self._recording = study, recording
        self._is_cancelled = False

    def teardown(self, worker: Worker) -> None:
        self._is_cancelled = True

    def load_study(self) -> Study:
        if isinstance(self._study, str):
            return get_study(self._study)
        try:
            return pickle.loads(self._study)
        except Exception as error:
            raise WorkbenchError(
                f"a worker cannot unpickle the study ({error!r}); install its package on the workers"
            ) from None

    def load_recording(self) -> xr.Dataset | None:
        with _LOAD_LOCK:
            if isinstance(self._recording, tuple):
                source, read_options = self._recording
                self._recording = load(source, **read_options)
            return self._recording

    def raise_if_cancelled(self, _update: Update) -> None:
        """Stop a fit from its progress callback, because Dask cannot stop a running task."""
        if self._is_cancelled:
            raise WorkbenchError("the sweep was interrupted")


def compute_point(plugin_name: str, settings_json: str) -> PointOutcome:
    """Run one fit. Settings are JSON, so that Dask does not take their values for the keys of tasks."""
    inputs = get_worker().plugins[plugin_name]
    assert isinstance(inputs, SweepInputs)
    try:
        study = inputs.load_study()
        settings = study.settings(**json.loads(settings_json))
        # A lazy recording is read in this thread. On the cluster, every thread could be waiting for it.
        with dask.config.set(scheduler="synchronous"):
            recording = inputs.load_recording()
            device = select_device(settings, recording)
            with contextlib.nullcontext() if device == "cpu" else _GPU_LOCK:
                start_time, progress = time.perf_counter(), Progress(inputs.raise_if_cancelled)
                result = call_study(study, recording, settings, device, progress)
            return PointOutcome(compute_metrics(study, result), "", time.perf_counter() - start_time, device)
    except WorkbenchError as error:
        return PointOutcome({}, str(error))
    except Exception as error:
        traceback.print_exc()
        return PointOutcome({}, repr(error))


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes, even after a kill
    os._exit(0)


async def _run_worker(scheduler_address: str, security: Security) -> None:
    options: dict[str, Any] = {"host": "127.0.0.1", "dashboard": False, "nthreads": 1, "memory_limit": 0}
    async with _LocalWorker(scheduler_address, security=security, **options) as worker:
        await worker.finished()


def serve_local_worker() -> None:
    """Be a worker of the local cluster, whose address is the first argument and credentials are on stdin."""
    credentials = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    asyncio.run(_run_worker(sys.argv[1], credentials))
    os._exit(0)
