"""A result's sections as tabs, each built when it is first selected."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import panel as pn
import xarray as xr

from workbench.plotting.sections import HEADING, Sections, get_sections, has_method
from workbench.plotting.theme import PINNED, make_column, make_text
from workbench.runs.figures import export_section, list_export_formats


@dataclass
class _Tab:
    section: Any
    pane: Any
    result: xr.Dataset
    pinned: xr.Dataset | None = None

    def can_update_to(self, result: xr.Dataset) -> bool:
        """Return whether to update in place. Axis ranges and selections are valid for one recording."""
        return (
            has_method(self.section, "update")
            and self.result.attrs["source_hash"] == result.attrs["source_hash"]
        )


class SectionTabs:
    """A section with an `update(result)` method is updated in place for the same recording.

    One with a `pin(result)` method draws the pinned result itself. Others get it underneath.
    """

    def __init__(self) -> None:
        self._body, self._pinned_area = make_column(), make_column()
        self.layout = make_column(self._body, self._pinned_area)
        self._pinned_heading = make_text("The pinned result", f"{HEADING};border-bottom:2px dashed {PINNED}")
        self.active_title = ""
        self._sections: Sections = {}
        self._tabs: dict[str, _Tab] = {}
        self._pinned: xr.Dataset | None = None
        self._pinned_tabs: dict[str, _Tab] = {}

    @property
    def titles(self) -> list[str]:
        return list(self._sections)

    def list_export_formats(self) -> tuple[str, ...]:
        tab = self._tabs.get(self.active_title)
        return list_export_formats(tab.section) if tab else ()

    def make_exporter(self) -> Callable[[Path], None]:
        """Return the function that writes the current tab, with the pinned result's, to a path."""
        title = self.active_title
        pinned_section = self._pinned_tabs[title].section if self._pinned_area.objects else None
        return partial(export_section, self._tabs[title].section, pinned_section=pinned_section)

    def show(self, result: xr.Dataset, sections: Sections) -> None:
        if list(sections) != self.titles:
            self._tabs.clear()
        self._result, self._sections = result, sections
        self.select(self.active_title if self.active_title in sections else self.titles[0])

    def select(self, title: str) -> None:
        self.active_title = title
        self._draw()

    def pin(self, result: xr.Dataset | None, build_sections: Callable[[xr.Dataset], Sections]) -> None:
        """`build_sections` supplies the tabs that the pinned result's own views lack."""
        self._pinned, self._pinned_tabs = result, {}
        self._pinned_sections = {} if result is None else {**build_sections(result), **get_sections(result)}
        self._draw()

    def _draw(self) -> None:
        name = self.active_title
        tab = self._get_updated_tab(name)
        pinned_panes = []
        if has_method(tab.section, "pin"):
            if tab.pinned is not self._pinned:
                tab.section.pin(self._pinned)
                tab.pinned = self._pinned
        elif self._pinned is not None and self._pinned is not self._result:
            pinned_panes = [self._pinned_heading, self._get_pinned_tab(self._pinned, name).pane]
        for layout, objects in ((self._body, [tab.pane]), (self._pinned_area, pinned_panes)):
            if layout.objects != objects:
                layout.objects = objects

    def _get_updated_tab(self, name: str) -> _Tab:
        tab = self._tabs.get(name)
        if tab and tab.result is not self._result and tab.can_update_to(self._result):
            tab.section.update(self._result)
            tab.result = self._result
        if not tab or tab.result is not self._result:
            section = self._sections[name](self._result)
            tab = self._tabs[name] = _Tab(section, pn.panel(section), self._result)
        return tab

    def _get_pinned_tab(self, pinned: xr.Dataset, name: str) -> _Tab:
        if name not in self._pinned_tabs:
            build = self._pinned_sections.get(
                name, lambda _: make_text("The pinned result has no such view.")
            )
            self._pinned_tabs[name] = _Tab(section := build(pinned), pn.panel(section), pinned)
        return self._pinned_tabs[name]
