"""The state of a running fit's display: its stage, its objective, a preview, and its final status."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from workbench.app.preview import format_svg_path
from workbench.plotting.sections import has_method
from workbench.plotting.theme import PALETTE, batch_updates, make_column
from workbench.runs.tracker import format_progress


class RunPanel:
    """`study.html` draws it, and `on_change` follows each change."""

    action: Callable[[], object] | None
    log: str | None
    fraction: float | None  # of the current stage, if that is known

    def __init__(self, on_change: Callable[[], object]) -> None:
        self._on_change, self.preview_layout = on_change, make_column()
        self._preview: Any = None
        self._reset()

    def hide(self) -> None:
        if self.message:
            self._reset()
            self._on_change()

    def show_message(
        self, message: str, label: str, action: Callable[[], object], log: str | None = None
    ) -> None:
        """Show a message about a finished fit, with one button."""
        self._reset()
        self.message, self.action_label, self.action, self.log = message, label, action, log
        self._on_change()

    def show_progress(
        self, message: str, progress: dict[str, Any], cancel: Callable[[], object] | None
    ) -> None:
        """Show a running fit, given its tracker's snapshot as `progress`."""
        self.message = f"{message} {format_progress(progress)}" if progress else message
        self.action_label, self.action, self.log, self.is_running = "Cancel", cancel, None, True
        self.fraction = min(1, progress["done"] / max(progress["total"], 1)) if progress else None
        # A stage without an objective keeps the last curves, so that the page does not jump.
        if curves := [np.array(curve, float).T for curve in progress.get("curves", [])]:
            steps, values = np.hstack(curves)
            paths = (format_svg_path(x, y, steps, values) for x, y in curves)
            self.objective_paths = list(zip(itertools.cycle(PALETTE), paths, strict=False))
            self.objective_caption = (
                f"The objective, from {values.min():,.6g} to {values.max():,.6g}, "
                f"over iterations {steps.min():,.0f} to {steps.max():,.0f}."
            )
        self._on_change()

    def show_preview(self, partial_result: xr.Dataset, draw: Callable[[xr.Dataset], Any]) -> None:
        with batch_updates():
            if has_method(self._preview, "update"):
                self._preview.update(partial_result)
            else:
                self._preview = draw(partial_result)
                self.preview_layout.objects = [self._preview]

    def run_action(self, label: str) -> None:
        if self.action and label == self.action_label:
            self.action()

    def _reset(self) -> None:
        self.message = self.action_label = self.objective_caption = ""
        self.action = self.log = self.fraction = None
        self.is_running, self.objective_paths = False, list[tuple[str, str]]()
        if self._preview is not None:
            self._preview, self.preview_layout.objects = None, []
