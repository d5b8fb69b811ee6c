"""Send the points of a sweep to the workers of a cluster, and collect their outcomes."""

import contextlib
import functools
import json
import queue
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import cloudpickle
import psutil
import xarray as xr
from distributed import Client, Future, KilledWorker

from workbench.core.devices import count_gpus, select_device
from workbench.core.errors import WorkbenchError
from workbench.core.registry import is_installed
from workbench.core.settings import StudySettings
from workbench.core.study import Study
from workbench.core.threads import get_thread_count
from workbench.runs.cluster import connect_to_cluster, start_local_cluster, validate_installation
from workbench.runs.device_lock import acquire_device_lock
from workbench.runs.execute import QUEUED_STAGE
from workbench.runs.lifecycle import get_recording_source, is_unmodified_lazy_file
from workbench.runs.sweep_results import PointOutcome
from workbench.runs.worker import RecordingPayload, SweepInputs, compute_point

SWEEP_STAGE = "Sweep"
_WORKER_BASE_BYTES, _RECORDING_COPIES_PER_FIT = 500 * 2**20, 8
_KILLED_WORKER_OUTCOME = PointOutcome({}, "its worker died at every attempt; it may need too much memory")


def serialize_study(study: Study) -> str | bytes:
    """Return what a worker needs to load the study: an installed one's name, or else its pickle."""
    if is_installed(study.name):
        return study.name
    try:
        return cloudpickle.dumps(study)
    except Exception as error:
        raise WorkbenchError(
            f"the study {study.name!r} cannot be pickled for the workers ({error}); install it as a plugin"
        ) from None


def _serialize_recording(recording: xr.Dataset | None, is_local: bool) -> RecordingPayload:
    if recording is None or not recording["signal"].chunks:
        return recording
    fits_in_memory = recording.nbytes * _RECORDING_COPIES_PER_FIT < psutil.virtual_memory().available
    if (is_local or not fits_in_memory) and is_unmodified_lazy_file(recording):
        source, read_options = get_recording_source(recording)
        return str(source), read_options
    return recording.compute() if fits_in_memory else recording


def select_local_devices(
    settings: StudySettings, workers: int | None, recording: xr.Dataset | None, recording_bytes: int
) -> list[str]:
    """Return the device of each local worker: one for each GPU, or for each core that memory allows."""
    if (device := select_device(settings, recording)) != "cpu":
        gpus = [device] if ":" in settings.device else [f"cuda:{index}" for index in range(count_gpus())]
        return gpus[:workers]
    worker_bytes = _WORKER_BASE_BYTES + _RECORDING_COPIES_PER_FIT * recording_bytes
    default_count = min(get_thread_count(), psutil.virtual_memory().available // worker_bytes)
    return ["cpu"] * max(1, workers or default_count)


def _get_worker_restrictions(client: Client, settings: StudySettings) -> dict[str, Any]:
    """Return keywords for `client.map`. A task that required an absent GPU resource would never start."""
    requires_gpu = settings.device.startswith("cuda")
    if not requires_gpu and (settings.device == "cpu" or not settings.uses_gpu):
        return {}
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    if any(worker["resources"].get("GPU") for worker in workers):
        return {"resources": {"GPU": 1}}
    if not requires_gpu:
        return {}
    if not (gpu_workers := [address for address, count in client.run(count_gpus).items() if count]):
        raise WorkbenchError(f"device={settings.device!r} was requested, but no worker has a GPU; use auto")
    return {"workers": gpu_workers}


@contextlib.contextmanager
def _register_inputs(client: Client, inputs: SweepInputs) -> Iterator[str]:
    """Register `inputs` on every worker during the block, and yield the plugin's name."""
    plugin_name = f"workbench-{secrets.token_hex(8)}"
    client.register_plugin(inputs, name=plugin_name)
    try:
        yield plugin_name
    finally:
        with contextlib.suppress(Exception):  # the scheduler may be what failed
            if client.status == "running":
                client.unregister_worker_plugin(plugin_name)


def _get_outcome(future: Future) -> PointOutcome:
    try:
        return future.result()
    except KilledWorker:
        return _KILLED_WORKER_OUTCOME
    except Exception as error:
        if future.cancelled():
            raise WorkbenchError(f"the cluster closed ({error}); repeat the sweep to resume it") from None
        return PointOutcome({}, repr(error))


def compute_points(
    study: Study,
    point_settings: Mapping[int, dict[str, Any]],
    recording: xr.Dataset | None,
    scheduler: object,
    workers: int | None,
    report_stage: Callable[[str], object],
) -> Generator[tuple[int, PointOutcome], None, None]:
    """Yield the index and the outcome of each point of `point_settings`, in order of completion."""
    settings = study.settings(**next(iter(point_settings.values())))  # every point has the same `device`
    with contextlib.ExitStack() as stack:
        if scheduler is None:
            recording_bytes = 0 if recording is None else recording.nbytes
            devices = select_local_devices(settings, workers, recording, recording_bytes)
            devices = devices[: len(point_settings)]
            for device in sorted(set(devices)):
                stack.enter_context(acquire_device_lock(device, lambda: report_stage(QUEUED_STAGE)))
            client, check_health = stack.enter_context(start_local_cluster(devices))
            # Each local worker sees only its own GPU.
            restrictions, overrides = {}, {"device": "cpu" if devices[0] == "cpu" else "cuda"}
        else:
            client, check_health = stack.enter_context(connect_to_cluster(scheduler))
            while not client.nthreads():
                report_stage("Waiting for the cluster's first worker")
                with contextlib.suppress(TimeoutError):
                    client.wait_for_workers(1, timeout=1)
            validate_installation(client.run, "a worker of the cluster")
            restrictions, overrides = _get_worker_restrictions(client, settings), {}
        inputs = SweepInputs(serialize_study(study), _serialize_recording(recording, scheduler is None))
        task = functools.partial(compute_point, stack.enter_context(_register_inputs(client, inputs)))

        def submit_points(indices: Iterable[int]) -> Iterator[tuple[int, PointOutcome]]:
            key_prefix = f"{study.name}-{secrets.token_hex(4)}"
            pending = {f"{key_prefix}-{index}": index for index in indices}
            arguments = [json.dumps(point_settings[index] | overrides) for index in pending.values()]
            completed: queue.SimpleQueue[Future] = queue.SimpleQueue()
            futures = client.map(task, arguments, key=list(pending), **restrictions)
            for future in futures:
                future.add_done_callback(completed.put)
            while pending:
                report_stage(SWEEP_STAGE)
                check_health()
                with contextlib.suppress(queue.Empty):
                    future = completed.get(timeout=0.25)
                    yield pending.pop(str(future.key)), _get_outcome(future)
                    future.release()

        retry_indices = []
        for index, outcome in submit_points(point_settings):
            if outcome is _KILLED_WORKER_OUTCOME:
                retry_indices.append(index)
            else:
                yield index, outcome
        # Dask fails every task that was assigned to a killed worker, so each is retried alone.
        for index in retry_indices:
            yield from submit_points([index])
