"""A kernel that has imported the studies before its run exists, which saves a page's fit three seconds."""

import contextlib
import os
import queue
import subprocess
import threading
import time

from workbench.core.errors import WorkbenchError
from workbench.core.registry import get_studies, get_study
from workbench.io.loading import load
from workbench.runs.kernels import (
    CURRENT_ENVIRONMENT_KERNEL,
    KERNEL_SETUP_CODE,
    KernelConnection,
    get_default_kernel,
    launch_run,
    start_kernel,
)
from workbench.runs.run_store import Run
from workbench.runs.source_hash import is_builtin
from workbench.runs.startup import initialize_numba, reduce_garbage_collection

_RESTART_DELAY_SECONDS = 2  # so that the imports do not compete with drawing the last result


def initialize_kernel() -> None:
    """Import what every run needs. The kernel exits with the app, unless a byte on stdin announces a run."""
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(0), daemon=True).start()
    reduce_garbage_collection()
    load("nile")  # xarray imports its backends on first use
    initialize_numba()


class StandbyKernel:
    """Once started, it keeps one idle kernel of this environment, and replaces it after each run."""

    def __init__(self) -> None:
        self._vacancies = threading.Semaphore(0)
        self._runs: queue.SimpleQueue[Run] = queue.SimpleQueue()

    def start(self) -> None:
        if get_default_kernel() == CURRENT_ENVIRONMENT_KERNEL:
            threading.Thread(target=self._serve_runs, daemon=True).start()

    def launch_run(self, run: Run, kernel_name: str) -> None:
        """Launch `run` here if possible, or else in a fresh kernel. The run's status records any error.

        A plugin always gets a fresh kernel, since its author may have just edited it.
        """
        is_eligible = kernel_name == CURRENT_ENVIRONMENT_KERNEL and is_builtin(get_study(run.request.study))
        if is_eligible and self._vacancies.acquire(blocking=False):
            self._runs.put(run)
        else:
            with contextlib.suppress(WorkbenchError):
                launch_run(run, kernel_name)

    def _preload_studies(self, kernel: KernelConnection) -> None:
        kernel.evaluate(f"{KERNEL_SETUP_CODE}import {__name__} as standby; standby.initialize_kernel()")
        for study in filter(is_builtin, get_studies().values()):
            if self._runs.empty():
                kernel.evaluate(f"standby.get_study({study.name!r}).run")

    def _serve_run(self) -> None:
        """Start a kernel, give it the next run, and wait until it exits."""
        run = None
        self._vacancies.release()
        try:
            with (
                start_kernel(CURRENT_ENVIRONMENT_KERNEL, stdin=subprocess.PIPE, independent=True) as kernel,
                kernel.process.stdin as stdin,
            ):
                self._preload_studies(kernel)
                run = self._runs.get()
                os.write(stdin.fileno(), b"\n")
                kernel.execute_run(run)
        except (WorkbenchError, OSError):  # such as a kernel that was killed while idle
            with contextlib.suppress(WorkbenchError):
                launch_run(run or self._runs.get(), CURRENT_ENVIRONMENT_KERNEL)
        else:
            kernel.process.wait()

    def _serve_runs(self) -> None:
        while True:
            self._serve_run()
            time.sleep(_RESTART_DELAY_SECONDS)


STANDBY_KERNEL = StandbyKernel()
