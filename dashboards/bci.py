"""The page of the BCI study. One run follows each edit at once, and slower work fills in after it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import panel as pn
import xarray as xr
from bokeh.models import Div, Select

from workbench import bci
from workbench.app.downloads import Download
from workbench.app.page import StudyPage
from workbench.app.throttling import DEBOUNCE_SECONDS, DebouncedTask
from workbench.bci import views
from workbench.bci.settings import DEFAULT_SEED_COUNT, Settings
from workbench.bci.sweeps import get_default_grid_values
from workbench.core.registry import get_study
from workbench.io.results import save
from workbench.plotting import theme
from workbench.plotting.sections import Sections
from workbench.plotting.view import Rows, View
from workbench.plotting.view_pane import ViewPane
from workbench.runs.compute import compute_result

INTRO = "Cells learn to move a cursor from what their dendrites tell them. Change the rule, and watch."


def _set_caption(pane: Div, text: str) -> None:
    pane.text = theme.format_paragraph(text, theme.CAPTION)


def _get_seed_count(settings: Settings) -> int:
    return settings.seeds if settings.seeds > 1 else DEFAULT_SEED_COUNT


def _make_bands_task(result: xr.Dataset) -> Callable[..., xr.Dataset]:
    settings = Settings.from_source(result)
    return partial(bci.bands, settings, seeds=_get_seed_count(settings))


def _describe_runs(result: xr.Dataset, pinned: xr.Dataset | None) -> str:
    settings = Settings.from_source(result)
    text = f"Lines are one run, and bands span {_get_seed_count(settings)} seeds."
    if pinned is None:
        return text
    is_paired = Settings.from_source(pinned).effective_seeds == settings.effective_seeds
    pairing = "on the same draws" if is_paired else "with another seed, so the runs are not paired"
    return f"{text} The pinned run is dashed, {pairing}."


class _LearningTab(ViewPane):
    """The learning curves, to which the bands over seeds are added when they are ready."""

    def __init__(self, is_page_busy: Callable[[], bool], result: xr.Dataset) -> None:
        self._bands = DebouncedTask(self._show_bands, self._show_band_error, is_page_busy)
        self._pinned_bands = DebouncedTask(self._show_pinned_bands, self._show_band_error, is_page_busy)
        super().__init__(views.LEARNING, result)

    def update(self, result: xr.Dataset) -> None:
        self._bands.request(_make_bands_task(result))
        self.selection["caption"] = _describe_runs(result, self.pinned)
        super().update(result)

    def pin(self, result: xr.Dataset | None) -> None:
        if result is not None and "success_rate" not in result:  # a recording has no curves
            result = None
        self._pinned_bands.request(None if result is None else _make_bands_task(result), 0)
        self.selection["caption"] = _describe_runs(self.result, result)
        super().pin(result)

    def _show_bands(self, bands: xr.Dataset) -> None:
        super().update(self.result.assign(bands.data_vars))

    def _show_pinned_bands(self, bands: xr.Dataset) -> None:
        if self.pinned is not None:
            super().pin(self.pinned.assign(bands.data_vars))

    def _show_band_error(self, reason: str) -> None:
        self.select(caption=f"There is no band: {reason}.")


class _DeferredTab(pn.viewable.Viewer):
    """A view of slower work. Until that is done, it shows only a message and exports nothing."""

    def __init__(self, view: View, caption: str = "") -> None:
        super().__init__()
        self._view, self._caption = view, caption
        self._pane: ViewPane | None = None
        self._message, self._body = theme.make_text(""), theme.make_column()
        self._task = DebouncedTask(self._show, partial(_set_caption, self._message))

    def get_rows(self) -> Rows:
        return self._pane.get_rows() if self._pane else []

    def _start(self, task: Callable[..., xr.Dataset] | None, message: str, pause: float) -> None:
        self._body.objects, self._pane = [], None
        _set_caption(self._message, message)
        self._task.request(task, pause)

    def _show(self, output: xr.Dataset, **selection: Any) -> None:
        self._pane = ViewPane(self._view, output, **selection)
        self._body.objects = [self._pane]
        _set_caption(self._message, self._caption)

    def __panel__(self) -> Any:
        return theme.make_column(self._message, self._body)


class _SweepTab(_DeferredTab):
    def __init__(self, load: Callable[..., object], result: xr.Dataset) -> None:
        caption = (
            "The last day of each run, all on the same draws; grey ones diverged. Click a cell to load it."
        )
        super().__init__(views.make_sweep_view(load), caption)
        sliders = [p for p in Settings.get_parameters().values() if getattr(p, "softbounds", None)]
        options = [(p.name, p.label) for p in sliders if p.name != "days"]
        style = {"stylesheets": theme.WIDGET_STYLESHEETS, "margin": (5, 10), "width": 200}
        self._axes = [
            Select(title=label, options=options, value=name, **style)
            for label, name in (("Across", "forward_eta"), ("Up", "vectorizer_eta"))
        ]
        for axis in self._axes:
            axis.on_change("value", lambda _attribute, _old, _new: self._request(0))
        self._last_request: object = None
        self.update(result, 0)

    def update(self, result: xr.Dataset, pause: float = DEBOUNCE_SECONDS) -> None:
        self._settings = Settings.from_source(result)
        self._request(pause)
        if self._pane:
            self._pane.select(settings=self._settings.to_dict())

    def _request(self, pause: float) -> None:
        grid = {axis.value: get_default_grid_values(axis.value) for axis in self._axes}
        request = list(grid), {name: v for name, v in self._settings.to_dict().items() if name not in grid}
        if request == self._last_request:  # loading a cell changes only the swept settings
            return
        self._last_request = request
        if len(grid) == 2:
            self._start(partial(bci.sweep, grid, self._settings), "Sweeping…", pause)
        else:
            self._start(None, "Choose two different settings.", pause)

    def _show(self, output: xr.Dataset, **selection: Any) -> None:
        super()._show(output, settings=self._settings.to_dict())

    def __panel__(self) -> Any:
        return theme.make_column(theme.make_row(*self._axes), super().__panel__())


class _ScorecardTab(_DeferredTab):
    def __init__(self, result: xr.Dataset) -> None:
        super().__init__(views.SCORECARD)
        self.update(result, 0)

    def update(self, result: xr.Dataset, pause: float = DEBOUNCE_SECONDS) -> None:
        if "effect" in result:
            self._task.request(None)
            self._show(result)
        else:
            message = f"Simulating {DEFAULT_SEED_COUNT} seeds and their controls…"
            self._start(partial(bci.scorecard, Settings.from_source(result)), message, pause)


def _save_with_scorecard(result: xr.Dataset, path: Path) -> None:
    """Save a single simulation as the run over seeds that its page shows, which `workbench rerun` repeats."""
    if "success_rate" in result and "success_rate_band" not in result:
        settings = Settings.from_source(result).replace(seeds=DEFAULT_SEED_COUNT)
        result = compute_result(get_study("bci"), None, settings)
    save(result, path)


class BciPage(StudyPage):
    template = "bci.html"

    def __init__(self) -> None:
        super().__init__("bci", INTRO, [None], self._list_sections)

    @property
    def is_simulated(self) -> bool:
        return "success_rate" in self.result

    def switch_gain(self, name: str, is_on: bool) -> None:
        self.apply(**{name: float(is_on)})

    def list_downloads(self) -> dict[str, Download | None]:
        downloads = super().list_downloads()
        for label, result in (("Result", self.result), ("Pinned result", self.pinned)):
            if (
                result is not None
                and (download := downloads.get(label))
                and not (self.outcome and self.outcome.upload_path)
            ):
                downloads[label] = download[0], partial(_save_with_scorecard, result)
        return downloads

    def _list_sections(self, result: xr.Dataset) -> Sections:
        if "success_rate" not in result:
            return views.build_sections(result)
        learning, sweep = partial(_LearningTab, lambda: self.is_busy), partial(_SweepTab, self.apply)
        return {"Learning": learning, "Cells": views.CELLS, "Sweep": sweep, "Scorecard": _ScorecardTab}


def build_page() -> StudyPage:
    return BciPage()
