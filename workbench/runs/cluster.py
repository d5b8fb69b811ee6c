"""The Dask cluster of a sweep: a local one on 127.0.0.1 with mutual TLS, or the user's."""

import contextlib
import logging
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from distributed import Client, Scheduler, Security, SpecCluster

from workbench.core.devices import get_physical_gpu_id
from workbench.core.errors import WorkbenchError
from workbench.core.paths import PACKAGE_DIRECTORY
from workbench.core.threads import get_thread_count
from workbench.runs.run_store import read_last_log_line, read_log_tail
from workbench.runs.worker import NoHttpServerMixin, compute_point

_CONNECT_TIMEOUT_SECONDS = 5
_WORKER_CODE = """\
from workbench.runs.startup import reduce_garbage_collection
reduce_garbage_collection()
from workbench.runs.worker import serve_local_worker
serve_local_worker()"""
# Dask's samplers wake many times a second, and each time take the GIL from the fit.
_WORKER_CONFIG = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
}

Connection = tuple[Client, Callable[[], object]]  # the client, and a health check to call periodically


class _LocalScheduler(NoHttpServerMixin, Scheduler):
    pass


class _WorkerPool:
    """One worker subprocess for each device.

    Dask's `Nanny` starts workers through multiprocessing, which executes a script that has no `__main__`
    guard again. Its `SubprocessCluster` has no per-worker environment, and outlives a killed parent.
    """

    def __init__(
        self, scheduler_address: str, security: Security, devices: Sequence[str], directory: Path
    ) -> None:
        self._command = [sys.executable, "-P", "-c", _WORKER_CODE, scheduler_address]
        self._security, self._devices, self._log_path = security, devices, directory / "log"
        thread_count = str(max(1, get_thread_count() // len(devices)))
        self._environment = {
            **os.environ,
            **_WORKER_CONFIG,
            **{f"{library}_NUM_THREADS": thread_count for library in ("OMP", "MKL", "OPENBLAS")},
            "DASK_TEMPORARY_DIRECTORY": str(directory),
            # Workers import what this process can, such as a study's module beside the user's script.
            "PYTHONPATH": os.pathsep.join(map(str, [*sys.path, PACKAGE_DIRECTORY.parent])),
        }
        self._processes = [self._start_worker(device) for device in devices]
        self._has_registered_worker = False

    def _start_worker(self, device: str) -> subprocess.Popen:
        gpu = {} if device == "cpu" else {"CUDA_VISIBLE_DEVICES": get_physical_gpu_id(device)}
        environment = self._environment | gpu
        with self._log_path.open("ab") as log:
            process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, process_group=0
            )
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `restart_exited_workers` reports a failed start
            pickle.dump(self._security, process.stdin)  # other users could read a command line
            process.stdin.flush()
        return process

    def restart_exited_workers(self) -> None:
        if not self._has_registered_worker:
            self._has_registered_worker = "Registered to" in read_log_tail(self._log_path)
        for index, process in enumerate(self._processes):
            if process.poll() is None:
                continue
            if process.returncode > 0 and not self._has_registered_worker:
                raise WorkbenchError(f"a worker did not start: {read_last_log_line(self._log_path)}")
            process.communicate()
            self._processes[index] = self._start_worker(self._devices[index])

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.communicate()


@contextlib.contextmanager
def start_local_cluster(devices: Sequence[str]) -> Iterator[Connection]:
    """Run a scheduler, and one worker process for each of `devices`, during the block."""
    security = Security.temporary()
    options = {"host": "127.0.0.1", "port": 0, "protocol": "tls", "security": security, "dashboard": False}
    with (
        tempfile.TemporaryDirectory(prefix="wb-") as directory,
        SpecCluster(
            scheduler={"cls": _LocalScheduler, "options": options},
            security=security,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
        contextlib.closing(
            _WorkerPool(cluster.scheduler_address, security, devices, Path(directory))
        ) as pool,
    ):
        yield client, pool.restart_exited_workers


def validate_installation(run_remotely: Callable[..., object], node_description: str) -> None:
    """Raise unless the workbench imports where `run_remotely` calls a function."""
    try:
        run_remotely(pkgutil.resolve_name, f"{compute_point.__module__}:{compute_point.__name__}")
    except (ImportError, AttributeError) as error:
        raise WorkbenchError(
            f"{node_description} cannot import the workbench ({error}); "
            "install this version in its environment"
        ) from None


@contextlib.contextmanager
def connect_to_cluster(scheduler: object) -> Iterator[Connection]:
    """Connect to an address, or to a cluster object such as dask-jobqueue's, and leave it running."""
    try:
        client = Client(scheduler, set_as_default=False, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError, TypeError) as error:
        raise WorkbenchError(f"no Dask scheduler responds at {scheduler}: {error}") from None

    def check_connection() -> None:
        if client.status != "running":
            raise WorkbenchError(f"the scheduler at {scheduler} disconnected; repeat the sweep to resume it")

    with client:
        validate_installation(client.run_on_scheduler, "the cluster's scheduler")
        yield client, check_connection
