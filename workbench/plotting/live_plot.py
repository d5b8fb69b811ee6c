"""A Bokeh figure that later plots of the same structure update in place."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from bokeh.core.property.validation import without_property_validation
from bokeh.models import ColumnDataSource

from workbench.plotting import theme
from workbench.plotting.bokeh_figure import build_figure
from workbench.plotting.columns import build_columns
from workbench.plotting.elements import Plot

_UPDATED_OPTIONS = ("xlabel", "ylabel", "xlim", "ylim", "clim")


def _select_fixed_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: option for name, option in options.items() if name not in _UPDATED_OPTIONS}


def describe_structure(plot: Plot) -> tuple[Any, ...]:
    """Return all that `LivePlot.update` cannot change."""
    layers = [(item.kind, item.name, item.label, _select_fixed_options(item.options)) for item in plot.layers]
    return plot.name, plot.style, _select_fixed_options(plot.options), layers


def _is_equal(old: Any, new: Any) -> bool:
    if isinstance(new, np.ndarray) and new.dtype.kind == "f":
        return isinstance(old, np.ndarray) and np.array_equal(old, new, equal_nan=True)
    if isinstance(new, list):
        return len(old) == len(new) and all(map(_is_equal, old, new))
    return np.array_equal(old, new)


def update_source(source: ColumnDataSource, columns: Mapping[str, Any]) -> bool:
    """Set the columns unless the browser already has them, and return whether they differed."""
    if source.data.keys() == columns.keys() and all(_is_equal(source.data[k], columns[k]) for k in columns):
        return False
    source.data = dict(columns)
    return True


class LivePlot:
    """`figure` is the Bokeh figure, and `sources` maps each layer's name or label to its data source."""

    def __init__(self, plot: Plot, x_range: Any = None) -> None:
        self._options = plot.options
        self.figure, self._parts = build_figure(plot, x_range)
        self.sources = {source.name: source for source, _ in self._parts}
        self.should_keep_ranges: Callable[[], bool] = lambda: False  # then new limits only apply on reset
        self.update(plot)

    @without_property_validation
    def update(self, plot: Plot, zoomed_range: Any = None) -> None:
        """Show the data, axis labels and limits of `plot`.

        A zoom lasts until the limits change. `zoomed_range` may still be moving, and is not set.
        """
        for layer, (source, colour_mapper) in zip(plot.layers, self._parts, strict=True):
            update_source(source, build_columns(layer))
            if colour_mapper:
                colour_mapper.low, colour_mapper.high = layer.options["clim"]
        previous, self._options = self._options, plot.options
        is_kept = self.should_keep_ranges()
        for axis in "xy":
            getattr(self.figure, f"{axis}axis").axis_label = theme.escape_tex(self._options[f"{axis}label"])
            limits, axis_range = self._options.get(f"{axis}lim", ()), getattr(self.figure, f"{axis}_range")
            is_changed = limits and None not in limits and limits != previous.get(f"{axis}lim")
            if is_changed and axis_range is not zoomed_range:
                start, end = limits[::-1] if self._options.get(f"invert_{axis}axis") else limits
                axis_range.update(reset_start=start, reset_end=end)
                if not is_kept:
                    axis_range.update(start=start, end=end)
