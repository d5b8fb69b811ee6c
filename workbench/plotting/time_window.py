"""The part of a long trace that a view draws, so that zooming reaches every sample."""

from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.plotting.elements import make_line, make_plot
from workbench.plotting.theme import decimate_min_max

_TOOLS = {
    "tools": ["xbox_zoom", "xpan", "xwheel_zoom", "reset", "save"],
}


def parse_time_range(time_range: Any) -> tuple[float, float]:
    try:
        start, end = map(float, time_range.split(",") if isinstance(time_range, str) else time_range)
    except (TypeError, ValueError):
        start = end = np.nan
    if not -np.inf < start < end < np.inf:
        raise WorkbenchError(f"time_range={time_range!r} must be a start and a later end, such as 60,90")
    return start, end


class TimeWindow:
    """The `steps` of `time` within `time_range`, with one more on each side, and the axis's `limits`."""

    def __init__(self, time: np.ndarray, time_range: Any = None) -> None:
        self.half_step = float(time[-1] - time[0]) / max(len(time) - 1, 1) / 2 or 0.5
        extent = float(time[0]) - self.half_step, float(time[-1]) + self.half_step
        self.limits = extent if time_range is None else parse_time_range(time_range)
        first, last = np.searchsorted(time, self.limits)
        self.steps = slice(max(first - 1, 0), min(last + 1, len(time)))
        self.time = time[self.steps]

    @property
    def edges(self) -> tuple[float, float]:
        """The outer edges of the steps, for an image."""
        return self.time[0] - self.half_step, self.time[-1] + self.half_step

    def make_line(
        self, values: np.ndarray, colour: str, label: object = "", width: float = 1.5, **options: Any
    ) -> Any:
        """Return a decimated line through the window's part of `values`."""
        values = values[self.steps]
        shown = decimate_min_max(values)
        return make_line(self.time[shown], values[shown], colour, label, width, **options)

    def make_plot(self, layers: Any, x_label: str, y_label: str, height: int, **options: Any) -> Any:
        """Return a plot of the window, on which dragging zooms in time."""
        return make_plot(layers, x_label, y_label, height, **{"xlim": self.limits} | _TOOLS | options)
