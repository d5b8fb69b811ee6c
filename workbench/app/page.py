"""The page of a study: data and settings on the left, the result on the right."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr

from workbench.app.downloads import Download, list_downloads
from workbench.app.fit_controller import FitController, FitOutcome, Job
from workbench.app.form import SettingsForm
from workbench.app.html_page import HtmlPage, describe_error
from workbench.app.picker import DataPicker
from workbench.app.pin import describe_pin
from workbench.app.saved_results import read_saved_settings
from workbench.app.sources import make_source_key
from workbench.app.status import FitRequest, PageStatus, summarize_differences
from workbench.app.tabs import SectionTabs
from workbench.app.url import UrlWriter, build_query, read_url
from workbench.core.errors import WorkbenchError
from workbench.core.registry import get_study
from workbench.core.results import is_result
from workbench.core.study import Study
from workbench.plotting.headline import format_headline
from workbench.plotting.sections import Sections, describe_source, format_conclusion, get_sections
from workbench.plotting.theme import batch_updates
from workbench.runs.compute import build_example_settings
from workbench.runs.example_cache import get_example_result, is_example_cached
from workbench.runs.run_store import Run

_STALE_DELAY_SECONDS = 0.3  # a quicker job shows no notice, so that a slider drag does not flicker


def _list_examples(study: Study) -> list[str | None]:
    """Return the study's own examples, its default first, or else the bundled real recordings."""
    default = [study.default_example] if study.has_example else []
    return list(dict.fromkeys([*default, *study.examples])) or ["resting-fmri", "nile"]


class StudyPage(HtmlPage):
    """One browser tab's view of a study.

    `sections(result)` gives the tabs, by default the study's own views. A live page computes after
    every edit, dropping superseded requests; any other page waits for its Fit button.
    """

    template = "study.html"

    def __init__(
        self,
        study: str,
        intro: str | None = None,
        examples: Sequence[str | None] | None = None,
        sections: Callable[[xr.Dataset], Sections] = get_sections,
    ) -> None:
        super().__init__()
        self.study, self._build_sections = get_study(study), sections
        self.route, self.title, self._live = self.study.name, self.study.title, self.study.live_page
        self.intro, self.examples = intro or self.study.question, examples or _list_examples(self.study)
        self.outcome: FitOutcome | None = None
        self.pinned: xr.Dataset | None = None
        self.status, self.caption, self.summary_html = PageStatus(), "", ""
        self._url_error = ""  # lasts until the user's first action
        self._read_error = ""  # lasts until the recording is loaded again
        self._fit_error = ""  # lasts until the next edit or job
        self._recording: xr.Dataset | None = None
        self._query, self._url = read_url(self.study, self.examples), UrlWriter(self)
        self._source = self._query.source  # the source whose default settings the form holds
        self._needs_reload = True  # `_recording` differs from the picker's selection
        self.is_busy = self._is_job_slow = False
        self._pending_job: Job | None = None
        self.picker = DataPicker(self.examples, self._on_data_change)
        self.form = SettingsForm(self.study.settings, self._on_settings_change)
        self.controller = FitController(
            self,
            self.study,
            self._submit_job,
            lambda: self._pending_job is not None,
            lambda run: self._url.write_query([("run", run.id)]),
        )
        self.tabs = SectionTabs()
        self.slots = {"preview": self.controller.panel.preview_layout, "sections": self.tabs.layout}
        try:
            self._show_initial_result()
        except Exception as error:  # such as in a view; the controls still work
            self._fit_error = describe_error(error)

    @property
    def result(self) -> xr.Dataset:
        """The displayed result. Only the controls that come with a result may use it."""
        assert self.outcome is not None
        return self.outcome.result

    def render(self) -> str:
        self._update_status()
        return super().render()

    def is_update_imminent(self) -> bool:
        return self._live and self._pending_job is not None and not self._is_job_slow

    def toggle_details(self, title: str) -> None:
        super().toggle_details(title)
        if title == self.picker.title and not self.picker.preview:
            self.run_in_background(self._load_preview)

    def toggle_pin(self) -> None:
        self.pinned = self.result if self.pinned is None else None
        self.tabs.pin(self.pinned, self._build_sections)
        self._update_summary()

    def list_downloads(self) -> dict[str, Download | None]:
        assert self.outcome is not None
        return list_downloads(self.study, self.outcome, None if self.pinned is self.result else self.pinned)

    async def save_download(self, label: str) -> None:
        if download := self.list_downloads().get(label):
            await self.download(*download)

    async def export_view(self, suffix: str) -> None:
        name = re.sub(r"\W+", "-", f"{self.study.name} {self.tabs.active_title}".lower()).strip("-")
        await self.download(f"{name}.{suffix}", self.tabs.make_exporter())

    def apply(self, **settings: Any) -> None:
        """Change settings as the user would, and compute."""
        self.form.set_values(settings)
        self.refresh()

    def refresh(self) -> None:
        self._url_error = ""
        self._url.record_action()
        self._submit_job(partial(self._fit, is_explicit=not self._live))

    def show_outcome(self, outcome: FitOutcome, writes_url: bool = False) -> None:
        with batch_updates():
            # If a view raises, the previous result stays, and is marked as out of date.
            self.tabs.show(outcome.result, self._build_sections(outcome.result))
            self.outcome, self._result_request = outcome, FitRequest.from_outcome(outcome)
            self._is_job_slow = False
            if writes_url:
                self._url.write_query(self._build_query(outcome))
            self._update_summary()
            self.update()

    def _show_initial_result(self) -> None:
        """Show a cached example immediately, and defer slower work until the page has loaded."""
        source, run = self._source, self._query.run
        is_valid = self._apply_query()
        if run and self.form.get_values() == self.study.settings(**run.request.settings).to_dict():
            self._submit_job(partial(self._reopen_run, run))
            return
        is_default_example = self.study.has_example and source == self.examples[0]
        fit_afterwards = is_valid and not (is_default_example and self._has_default_values())
        if is_default_example and not is_example_cached(self.study):
            self._submit_job(partial(self._prepare_example, fit_afterwards))
            return
        if is_default_example:
            self.show_outcome(FitOutcome(get_example_result(self.study)))
        if fit_afterwards:
            self._submit_job(partial(self._fit, is_explicit=False))

    def _apply_query(self) -> bool:
        source, options, settings, _, run_is_missing = self._query
        self.picker.restore(source, options)
        self.form.set_values(build_example_settings(self.study, source, {}).to_dict())
        try:
            self.picker.get_read_options()
            self.form.set_values(build_example_settings(self.study, source, settings).to_dict())
        except WorkbenchError as error:
            self._url_error = str(error)
            return False
        if run_is_missing:
            self._url_error = "The run in this address is not in this workspace. Its settings are filled in."
        return self._live or not run_is_missing

    def _has_default_values(self) -> bool:
        defaults = build_example_settings(self.study, self._source, {}).to_dict()
        return self.form.get_values() == defaults and not self.picker.get_read_options()

    def _on_settings_change(self) -> None:
        if self._live:
            self.refresh()
        else:
            self._url_error = self._fit_error = ""

    def _on_data_change(self) -> None:
        self._needs_reload, self._url_error, self._read_error = True, "", ""
        self._url.record_action()
        if self.picker.source != self._source:
            # An example has settings of its own. The portable edits carry over to an uploaded file.
            defaults, self._source = (
                build_example_settings(self.study, self._source, {}).to_dict(),
                self.picker.source,
            )
            edits = {} if self._source in self.examples else self.form.get_portable_edits(defaults)
            self.form.set_values(build_example_settings(self.study, self._source, {}).to_dict() | edits)
        self._submit_job(partial(self._fit, is_explicit=False))

    def _submit_job(self, job: Job) -> None:
        self.controller.cancel_resume_watcher()
        self._pending_job = job
        if not self.is_busy:
            self.is_busy = True
            self.run_in_background(self._run_pending_jobs)

    async def _run_pending_jobs(self) -> None:
        try:
            while self._pending_job is not None and not self.is_closed:
                job, self._pending_job = self._pending_job, None
                await self._run_job(job)
        finally:
            self.is_busy = self._is_job_slow = False

    async def _run_job(self, job: Job) -> None:
        self._fit_error, task = "", asyncio.ensure_future(job())
        try:
            if (await asyncio.wait([task], timeout=_STALE_DELAY_SECONDS))[1]:
                self._is_job_slow = True
                self.update()
            if outcome := await task:
                self.show_outcome(outcome, writes_url=True)
                if self._live:
                    await self.wait_for_paint()
        except Exception as error:
            self._fit_error = describe_error(error)

    def _build_query(self, outcome: FitOutcome) -> list[tuple[str, str]]:
        if outcome.upload_path:
            return [("data", make_source_key(outcome.upload_path))]
        run_query = [("run", outcome.run.id)] if outcome.run else []
        return run_query + build_query(self.study, outcome.result, self.examples)

    async def _load_preview(self) -> None:
        with contextlib.suppress(WorkbenchError):  # the fit reports it
            await self.picker.load_recording()

    async def _load_recording(self) -> bool:
        while self._needs_reload:
            self._needs_reload = False
            try:
                self._recording = await self.picker.load_recording()
            except BaseException as error:
                self._needs_reload = True
                if not isinstance(error, WorkbenchError):
                    raise
                self._read_error = str(error)
                return False
            self._read_error = ""
        return True

    async def _fit(self, is_explicit: bool) -> FitOutcome | None:
        is_new_data = self._needs_reload
        if not await self._load_recording():
            return None
        if self._recording is not None and is_result(self._recording):
            return self._open_saved_result(self._recording, is_new_data)
        settings = self.study.settings(**self.form.get_values())
        if (
            settings.runs_in_kernel
            and self.study.has_example
            and not is_explicit
            and self._source == self.examples[0]
            and self._has_default_values()
        ):
            return await self._get_example()
        return await self.controller.fit(self._recording, settings, is_explicit)

    def _open_saved_result(self, result: xr.Dataset, reset_form: bool) -> FitOutcome:
        path = str(self.picker.source)
        settings = read_saved_settings(self.study, result, path)
        if reset_form:
            self.form.set_values(settings)
        elif self.form.get_values() != settings:
            raise WorkbenchError(
                f"{Path(path).name} is a saved result; to fit other settings, choose or upload a recording"
            )
        self.controller.panel.hide()
        return FitOutcome(result, upload_path=path)

    async def _prepare_example(self, fit_afterwards: bool) -> FitOutcome | None:
        self.controller.panel.show_progress(
            "Compiling the model and fitting its example, which happens once", {}, None
        )
        self.show_outcome(await self._get_example())
        return await self._fit(is_explicit=False) if fit_afterwards and self._pending_job is None else None

    async def _get_example(self) -> FitOutcome:
        try:
            return FitOutcome(await asyncio.to_thread(get_example_result, self.study))
        finally:
            self.controller.panel.hide()

    async def _reopen_run(self, run: Run) -> FitOutcome | None:
        await self._load_recording()  # a run can be watched even if its input has moved
        return await self.controller.follow_run(run)

    def _update_status(self) -> None:
        """Find the current error and its field, and whether the controls still describe the result."""
        error, stale_reason = self._read_error or self._fit_error or self._url_error, ""
        try:
            request = FitRequest(self.picker.source, self.picker.get_read_options(), self.form.get_values())
        except WorkbenchError as invalid_value:
            error, stale_reason = str(invalid_value), "the result below is for the last valid values."
        else:
            is_imminent = self._live and self.is_busy and not self._is_job_slow
            if self.outcome and (differences := self._result_request.describe_differences(request)):
                stale_reason = "" if is_imminent else summarize_differences(differences)
                if stale_reason and self.is_busy:
                    stale_reason += " A fit is in progress."
                elif not (error or self._live):
                    stale_reason += " Press Fit to update it."
        if self.form.mark_invalid_field(error) and self.form.invalid_name in self.form.secondary_names:
            self.expanded.add(self.form.secondary_title)
        self.expanded |= self.picker.mark_invalid_field("" if self.form.invalid_name else error)
        for form in (self.form, self.picker.form):
            if form.invalid_name:
                error += f" (see “{form.parameters[form.invalid_name].label}” in the sidebar)"
        self.status = PageStatus(error, stale_reason if self.outcome else "")

    def _update_summary(self) -> None:
        assert self.outcome is not None
        result, run, upload_path = self.outcome
        kernel = run and run.get_status().kernel
        location = f"{result.attrs['device']} in the kernel {kernel}" if kernel else result.attrs["device"]
        sentences = [
            describe_source(result),
            f"Computed on {location}.",
            run and f"Stored as run {run.id}.",
            upload_path and f"This is the saved result {Path(upload_path).name}.",
            self.pinned is not None and describe_pin(self.pinned, result),
        ]
        self.caption = " ".join(sentence for sentence in sentences if sentence)
        pinned = None if self.pinned is result else self.pinned
        self.summary_html = format_conclusion(result) + format_headline(result, pinned)
