"""List, open, compare, cancel, resume, export and delete stored runs."""

import asyncio
from pathlib import Path

import xarray as xr

from workbench.app.html_page import HtmlPage
from workbench.app.run_compare import Comparison, build_paired_sections
from workbench.app.tabs import SectionTabs
from workbench.core.formatting import format_count
from workbench.runs import run_tables
from workbench.runs.kernels import get_default_kernel, launch_run
from workbench.runs.lifecycle import load_run_result
from workbench.runs.run_store import Run, list_runs
from workbench.runs.uploads import delete_upload, find_exclusive_uploads

MAX_COMPARED_RUNS = 4
_POLL_SECONDS = 1


def _describe_deletion(runs: list[Run], upload_paths: list[Path]) -> str:
    message = (
        f"This permanently deletes {format_count(len(runs), 'run')}, with results, logs and checkpoints: "
        f"{', '.join(run.id for run in runs)}."
    )
    if upload_paths:
        names = ", ".join(path.name for path in upload_paths)
        message += f" “Delete with unused uploads” also deletes {names}, which nothing else uses."
    return message


def _read_runs() -> tuple[dict[str, Run], list[list[str]]]:
    runs = list_runs()
    return {run.id: run for run in runs}, [run_tables.build_run_row(run) for run in runs]


class RunsPage(HtmlPage):
    template, route, title = "runs.html", "runs", "Runs"
    columns = run_tables.RUN_COLUMNS

    def __init__(self) -> None:
        super().__init__()
        self._runs, self.rows = _read_runs()
        self._refresh_lock = asyncio.Lock()  # so that an older listing never replaces a newer one
        self.selected_ids: list[str] = []
        self.deletion_warning, self.exclusive_uploads = "", list[Path]()
        self.comparison: Comparison | None = None
        self.tabs = SectionTabs()
        self.slots = {"sections": self.tabs.layout}
        self.actions = {
            "Compare": self.compare_selected,
            "Cancel": self.cancel_selected,
            "Resume": self.resume_selected,
            "Export": self.export_selected,
            "Delete": self.request_confirmation,
        }

    @property
    def selected_runs(self) -> list[Run]:
        return [self._runs[run_id] for run_id in self.selected_ids if run_id in self._runs]

    def render(self) -> str:
        runs = self.selected_runs
        statuses, is_single = [run.get_status() for run in runs], len(runs) == 1
        any_active = any(status.is_active for status in statuses)
        any_unfinished = any(status.state != "done" for status in statuses)
        all_readable = not any(run.request_error for run in runs)
        conditions = {
            "Open": all_readable and is_single,
            "Compare": all_readable and 2 <= len(runs) <= MAX_COMPARED_RUNS,
            "Cancel": any_active,
            "Resume": all_readable and any_unfinished and not any_active,
            "Export": is_single and not any_active,
            "Delete": runs and not any_active,
        }
        self.allowed_actions = {label for label, is_allowed in conditions.items() if is_allowed}
        self.log = runs[0].read_log() if is_single and any_unfinished else None
        return super().render()

    async def poll(self) -> None:
        """Refresh the table until the browser tab closes."""
        while not self.is_closed:
            await self._refresh()
            await asyncio.sleep(_POLL_SECONDS)

    def select_run(self, run_id: str, is_selected: bool) -> None:
        self.selected_ids = [other for other in self.selected_ids if other != run_id] + [run_id] * is_selected
        self.deletion_warning = ""

    async def compare_selected(self) -> None:
        runs = self.selected_runs
        done = [run for run in runs if run.get_status().state == "done"]
        results = {run.id: await asyncio.to_thread(load_run_result, run) for run in done}
        self.comparison = Comparison.from_runs(runs)
        self.update()  # the plots need their final width
        self.tabs.show(xr.Dataset(), build_paired_sections(results))

    async def cancel_selected(self) -> None:
        for run in self.selected_runs:
            await asyncio.to_thread(run.cancel)

    async def resume_selected(self) -> None:
        for run in self.selected_runs:
            if (status := run.get_status()).state != "done":
                run.reopen(kernel := status.kernel or get_default_kernel())
                await asyncio.to_thread(launch_run, run, kernel)

    async def export_selected(self) -> None:
        (run,) = self.selected_runs
        await self.download(f"{run.id}.zip", run.export)

    async def request_confirmation(self) -> None:
        upload_paths = await asyncio.to_thread(find_exclusive_uploads, runs := self.selected_runs)
        if [run.id for run in runs] == [run.id for run in self.selected_runs]:
            self.deletion_warning, self.exclusive_uploads = (
                _describe_deletion(runs, upload_paths),
                upload_paths,
            )

    async def delete_selected(self, deletes_uploads: bool) -> None:
        runs, self.deletion_warning, self.comparison = self.selected_runs, "", None
        upload_paths = await asyncio.to_thread(find_exclusive_uploads, runs) if deletes_uploads else []
        for run in runs:
            await asyncio.to_thread(run.delete)
        for path in upload_paths:
            await asyncio.to_thread(delete_upload, path)
        await self._refresh()

    async def _refresh(self) -> None:
        async with self._refresh_lock:
            self._runs, self.rows = await asyncio.to_thread(_read_runs)
        self.update()
