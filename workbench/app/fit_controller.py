"""Compute a page's fits: short ones in a thread of the app, and the others in a kernel as stored runs."""

import asyncio
import contextlib
import json
import math
import shutil
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import xarray as xr

from workbench.app.html_page import HtmlPage
from workbench.app.run_panel import RunPanel
from workbench.app.throttling import Cancelled
from workbench.core.errors import WorkbenchError
from workbench.core.progress import COMPILING_STAGE, Progress, Update
from workbench.core.settings import StudySettings
from workbench.core.study import Study
from workbench.io.netcdf import read_netcdf
from workbench.runs.compute import compute_result
from workbench.runs.execute import QUEUED_STAGE, store_result
from workbench.runs.kernels import get_default_kernel, get_kernel_specs
from workbench.runs.lifecycle import find_identical_run, get_recording_source, load_run_result
from workbench.runs.run_store import Run, RunRequest, RunStatus
from workbench.runs.standby import STANDBY_KERNEL
from workbench.runs.tracker import ProgressTracker

MAX_IN_PROCESS_VALUES = 5_000_000  # a larger recording is fitted in a kernel
LONG_FIT_SECONDS = 10  # a longer fit goes to a kernel if that is predicted, and is always stored as a run
_PROGRESS_INTERVAL_SECONDS, _POLL_SECONDS = 0.3, 0.1
_STOPPED_RUN_POLL_SECONDS = 1


class FitOutcome(NamedTuple):
    result: xr.Dataset
    run: Run | None = None
    upload_path: str | None = None  # of a saved result, which was opened instead of computed


Job = Callable[[], Awaitable[FitOutcome | None]]


def store_as_run(result: xr.Dataset) -> Run:
    """Store a result that this process computed as a finished run."""
    attrs = result.attrs
    read_options, settings = json.loads(attrs["read_options"]), json.loads(attrs["settings"])
    run = Run.create(RunRequest(attrs["study"], attrs["source"] or None, read_options, settings))
    try:
        run.update_status(state="done", device=attrs["device"], headline=store_result(run, result))
    except BaseException:
        shutil.rmtree(run.directory)
        raise
    return run


class FitController:
    """Runs one job at a time for one page. A job returns None if it is cancelled or superseded.

    Its panel's buttons queue further jobs with `submit_job`. `on_follow` receives each run that it monitors.
    """

    def __init__(
        self,
        page: HtmlPage,
        study: Study,
        submit_job: Callable[[Job], object],
        is_superseded: Callable[[], bool],
        on_follow: Callable[[Run], object],
    ) -> None:
        self._page, self._study, self._submit_job = page, study, submit_job
        self._is_superseded, self._on_follow = is_superseded, on_follow
        self.panel = RunPanel(page.update)
        self._resume_watcher: asyncio.Task | None = None
        names = [name for name, spec in get_kernel_specs().items() if spec.language.lower() == "python"]
        self.kernel_labels = {"": "Automatic"} | {name: name for name in names}
        self.selected_kernel: str | None = None

    def select_kernel(self, name: str) -> None:
        self.selected_kernel = name or None

    async def fit(
        self, recording: xr.Dataset | None, settings: StudySettings, is_explicit: bool
    ) -> FitOutcome | None:
        """Fit, or reuse an identical run. Unless `is_explicit`, the fit is cancelled when superseded."""
        is_large = recording is not None and recording["signal"].size > MAX_IN_PROCESS_VALUES
        is_long = LONG_FIT_SECONDS < settings.estimate_cpu_seconds(recording) < math.inf  # inf is unknown
        in_kernel = bool(settings.runs_in_kernel or is_large or is_long or self.selected_kernel)
        if in_kernel or is_explicit or not self._study.live_page:
            request = RunRequest(self._study.name, *get_recording_source(recording), settings.to_dict())
            if run := await asyncio.to_thread(find_identical_run, request, recording, self.selected_kernel):
                return await self._reuse_run(
                    run, partial(self._compute, recording, settings, in_kernel, True)
                )
        return await self._compute(recording, settings, in_kernel, is_explicit)

    async def follow_run(self, run: Run, cancel_if_superseded: bool = False) -> FitOutcome | None:
        self._on_follow(run)
        preview_mtime, redraw_time = 0, 0.0
        while (status := run.get_status()).is_active:
            if self._page.is_closed:  # the run continues unmonitored
                return None
            if self._is_superseded():
                if cancel_if_superseded:
                    await asyncio.to_thread(run.cancel)
                self.panel.hide()
                return None
            if time.monotonic() >= redraw_time:  # each redraw takes time from the fit's cores
                redraw_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
                self.panel.show_progress(self._describe_status(run, status), status.progress, run.cancel)
                preview_mtime = await self._show_preview(run, preview_mtime)
            await asyncio.sleep(_POLL_SECONDS)
        if status.state == "done":
            self.panel.hide()
            return FitOutcome(await asyncio.to_thread(load_run_result, run), run)
        self._resume_watcher = asyncio.create_task(self._follow_when_resumed(run))
        self._show_final_status(run, status)
        return None

    def cancel_resume_watcher(self) -> None:
        """Stop waiting for a failed or cancelled run to be resumed elsewhere."""
        if self._resume_watcher:
            self._resume_watcher.cancel()

    async def _follow_when_resumed(self, run: Run) -> None:
        while not (self._page.is_closed or self._is_superseded()):
            if run.get_status().state not in ("failed", "cancelled"):
                self._submit_job(partial(self.follow_run, run))
                return
            await asyncio.sleep(_STOPPED_RUN_POLL_SECONDS)

    async def _reuse_run(self, run: Run, recompute: Job) -> FitOutcome | None:
        is_done = run.get_status().state == "done"
        outcome = await self.follow_run(run)
        if is_done:
            message = f"Run {run.id} had the same settings and data, so this is its stored result."
            self.panel.show_message(message, "Recompute", lambda: self._submit_job(recompute))
        return outcome

    async def _compute(
        self, recording: xr.Dataset | None, settings: StudySettings, in_kernel: bool, is_explicit: bool
    ) -> FitOutcome | None:
        if not in_kernel:
            return await self._compute_in_thread(recording, settings)
        kernel = self.selected_kernel or get_default_kernel()
        run = Run.create(
            RunRequest(self._study.name, *get_recording_source(recording), settings.to_dict()), kernel
        )
        return await self._launch_run(run, kernel, cancel_if_superseded=not is_explicit)

    async def _launch_run(
        self, run: Run, kernel: str, cancel_if_superseded: bool = False
    ) -> FitOutcome | None:
        asyncio.get_running_loop().run_in_executor(None, STANDBY_KERNEL.launch_run, run, kernel)
        return await self.follow_run(run, cancel_if_superseded)

    async def _resume_run(self, run: Run) -> FitOutcome | None:
        kernel = self.selected_kernel or run.get_status().kernel or get_default_kernel()
        run.reopen(kernel)
        return await self._launch_run(run, kernel)

    async def _compute_in_thread(
        self, recording: xr.Dataset | None, settings: StudySettings
    ) -> FitOutcome | None:
        tracker, is_cancelled, first_update_time = ProgressTracker(), False, None

        def cancel() -> None:
            nonlocal is_cancelled
            is_cancelled = True
            self.panel.hide()

        def on_update(update: Update) -> None:
            nonlocal first_update_time
            first_update_time = first_update_time or time.monotonic()
            if is_cancelled:
                raise Cancelled
            tracker(update)

        def compute() -> FitOutcome:
            result = compute_result(self._study, recording, settings, Progress(on_update))
            is_long = first_update_time and time.monotonic() > first_update_time + LONG_FIT_SECONDS
            return FitOutcome(result, store_as_run(result) if is_long and not is_cancelled else None)

        task = asyncio.create_task(asyncio.to_thread(compute))
        try:
            while (await asyncio.wait([task], timeout=_PROGRESS_INTERVAL_SECONDS))[1]:
                if self._is_superseded():
                    cancel()
                elif not is_cancelled:
                    progress = tracker.get_snapshot()
                    self.panel.show_progress("" if progress else COMPILING_STAGE, progress, cancel)
            outcome = task.result()
        except Cancelled:
            return None
        finally:
            self.panel.hide()
        return None if is_cancelled else outcome

    def _describe_status(self, run: Run, status: RunStatus) -> str:
        if status.state == "starting":
            return f"Run {run.id}. Starting the kernel {status.kernel}"
        if status.state == "queued":
            return f"Run {run.id} is queued. {QUEUED_STAGE}: see Runs."
        return (
            f"Run {run.id} on {status.device or 'its kernel'}. {'' if status.progress else COMPILING_STAGE}"
        )

    async def _show_preview(self, run: Run, shown_mtime: int) -> int:
        """Draw the run's preview if it is newer than `shown_mtime`, and return the displayed one's mtime."""
        if draw_preview := self._study.preview:
            with contextlib.suppress(OSError, WorkbenchError):  # the preview file may not exist
                run.watch_flag_path.touch()
                if (mtime := run.preview_path.stat().st_mtime_ns) > shown_mtime:
                    self.panel.show_preview(
                        await asyncio.to_thread(read_netcdf, run.preview_path), draw_preview
                    )
                    return mtime
        return shown_mtime

    def _show_final_status(self, run: Run, status: RunStatus) -> None:
        resume = partial(self._submit_job, partial(self._resume_run, run))
        if status.state == "cancelled":
            self.panel.show_message(f"Run {run.id} was cancelled.", "Resume", resume)
        elif status.explained:  # the message belongs beside the setting that it names
            self.panel.hide()
            if run.checkpoint_directory.exists():
                self.panel.show_message(f"Run {run.id} failed, and kept its checkpoints.", "Resume", resume)
            raise WorkbenchError(status.error)
        else:
            self.panel.show_message(f"Run {run.id} failed: {status.error}", "Resume", resume, run.read_log())
