"""Plots for a study that defines no views: one for each numeric variable of its result."""

from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from workbench.plotting import theme
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Note, Rows, View

MAX_VARIABLES = 8


def _describe_selection(variable: xr.DataArray, indices: dict[Any, int]) -> str:
    return ", ".join(f"{axis} {variable[axis].values[index]}" for axis, index in indices.items())


def draw_variable(result: xr.Dataset, time_range: Any = None, *, name: str) -> Rows:
    """Return curves of a variable along time, or else along its longest axis.

    The last of its other axes gives the curves, as many as there are colours. Any further axis is at index 0.
    """
    variable = result[name]
    x_axis = "time" if "time" in variable.dims else max(variable.dims, key=variable.sizes.__getitem__)
    other_axes = [axis for axis in variable.dims if axis != x_axis and variable.sizes[axis] > 1]
    fixed_indices = dict.fromkeys(other_axes[:-1], 0)
    traces = variable.isel(fixed_indices).transpose(..., x_axis).values.reshape(-1, variable.sizes[x_axis])
    x = variable[x_axis].values
    is_ordered = x.dtype.kind in "iuf" and (x[1:] > x[:-1]).all()
    window = TimeWindow(x if is_ordered else np.arange(len(x)), time_range)
    lines = [
        window.make_line(
            trace.astype(float), colour, _describe_selection(variable, dict.fromkeys(other_axes[-1:], index))
        )
        for index, (trace, colour) in enumerate(zip(traces, theme.PALETTE, strict=False))
    ]
    notes = [name, _describe_selection(variable, fixed_indices)]
    if len(traces) > len(lines):
        notes.append(f"first {len(lines)} of {len(traces)} along {other_axes[-1]}")
    labels = theme.format_axis_label(variable[x_axis]), theme.format_axis_label(variable)
    plot = window.make_plot(lines, *labels, theme.HEIGHT + 80, x_names=() if is_ordered else x)
    return [[Card(", ".join(filter(None, notes)), "", [plot], is_zoomable=True)]]


@cache
def _get_view(name: str) -> View:
    """Return the same view for every result, by which a page recognises it in a pinned one."""
    return View(partial(draw_variable, name=name))


def build_default_sections(result: xr.Dataset) -> dict[str, View]:
    names = [str(name) for name, v in result.data_vars.items() if v.size > 1 and v.dtype.kind in "biuf"]
    if not names:
        return {"Result": View(lambda _: [Note("This result has no arrays to plot.")])}
    return {name: _get_view(name) for name in names[:MAX_VARIABLES]}
