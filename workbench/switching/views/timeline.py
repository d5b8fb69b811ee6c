"""The states as a ribbon over the signal and the behaviour, on one time axis."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.core.recording import get_sampling_interval
from workbench.evaluation.scaling import Standardizer
from workbench.plotting import theme
from workbench.plotting.elements import make_colour_scale, make_image, make_lines
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Rows
from workbench.switching.conclusions import is_poisson
from workbench.switching.views.style import get_state_colours

_MAX_COLUMNS = 1000  # about one for each pixel, since a browser drops the columns that it cannot show
_MAX_RIBBON_COLUMNS = 8000
_MAX_TRACES, _MAX_UNITS, _MAX_VARIABLES = 10, 100, 3
_TRACE_SPACING = 6  # in standard deviations

Panel = tuple[list[Any], str, int, Any]  # layers, the y axis's label, the height, and the rows' names


def _average_blocks(values: np.ndarray) -> np.ndarray:
    """Return (step, row) `values` as an image of at most _MAX_COLUMNS columns. NaN counts as 0."""
    edges = np.linspace(0, len(values), min(len(values), _MAX_COLUMNS) + 1).astype(int)
    return np.add.reduceat(np.nan_to_num(values), edges[:-1], dtype=float).T / np.diff(edges)


def _build_signal_panel(result: xr.Dataset, signal: np.ndarray, window: TimeWindow) -> Panel:
    """Return a raster or traces of the channels that differ most between states."""
    mean, sd = Standardizer.fit(signal)
    contrast = np.nan_to_num(
        np.ptp(result["state_mean"].values, axis=0) + np.ptp(result["state_sd"].values, axis=0)
    )
    limit = _MAX_UNITS if is_poisson(result) else _MAX_TRACES
    sd = np.where(sd > 0, sd, 1)
    shown = np.sort(np.argsort(-contrast / sd, kind="stable")[:limit])
    label = "channel" if len(shown) == len(sd) else f"{len(shown)} of {len(sd)} channels"
    if is_poisson(result):
        preferred_state = np.nan_to_num(result["state_mean"].values[:, shown]).argmax(axis=0)
        shown = shown[np.argsort(preferred_state, kind="stable")]
        counts = _average_blocks(signal[window.steps, shown])
        counts /= np.maximum(counts.max(axis=1, keepdims=True), 1e-9)
        scale = make_colour_scale(theme.make_opacity_palette(theme.MODEL, 0.7), 0, 1)
        layer = make_image(counts, window.edges, name="relative_rate", **scale)
        return [layer], f"{label}, by preferred state", 260, result["channel"].values[shown]
    # Named rows run downwards, so the sign is flipped for positive values to point up.
    traces = np.arange(len(shown)) - (signal[window.steps, shown] - mean[shown]) / (
        _TRACE_SPACING * sd[shown]
    )
    indices, names = [theme.decimate_min_max(trace) for trace in traces.T], result["channel"].values[shown]
    ys = [trace[steps].astype(np.float32) for trace, steps in zip(traces.T, indices, strict=True)]
    layer = make_lines(
        [window.time[steps] for steps in indices],
        ys,
        [theme.OBSERVED] * len(ys),
        "traces",
        names,
        line_width=1,
    )
    return [layer], f"{label} (rows {_TRACE_SPACING} SD apart)", 260, names


def draw_timeline(result: xr.Dataset, time_range: Any = None) -> Rows:
    """Return the Viterbi path, the state probabilities, the signal and the behaviour. Trials are joined."""
    is_valid, colours = result["state"].values >= 0, get_state_colours(result)
    time = result["time"].values[0] + get_sampling_interval(result) * np.arange(is_valid.sum())
    window = TimeWindow(time, time_range)
    path = result["state"].values[is_valid][window.steps]
    sampled = np.linspace(0, len(path) - 1, min(len(path), _MAX_RIBBON_COLUMNS)).astype(int)
    scale = make_colour_scale(colours, -0.5, len(colours) - 0.5)
    ribbon = make_image(path[None, sampled].astype(np.uint8), window.edges, name="viterbi_path", **scale)
    probabilities = _average_blocks(result["state_probability"].values[is_valid][window.steps])
    scales = (make_colour_scale(theme.make_opacity_palette(colour), 0, 1) for colour in colours)
    probability_rows = [
        make_image(probabilities[[state]], window.edges, state, f"probability_{state}", **scale)
        for state, scale in enumerate(scales)
    ]
    panels: list[Panel] = [
        ([ribbon], "", 44, ["Viterbi path"]),
        (
            probability_rows,
            "probability",
            18 * np.clip(len(colours), 5, 12).item(),
            [f"state {k}" for k in range(len(colours))],
        ),
        _build_signal_panel(result, result["signal"].values[is_valid], window),
    ]
    for index in range(min(result.sizes.get("variable", 0), _MAX_VARIABLES)):
        line = window.make_line(
            result["behaviour"].values[..., index][is_valid],
            theme.OBSERVED,
            width=1,
            name=f"behaviour_{index}",
        )
        panels.append(([line], theme.format_variable_label(result, index), 110, ()))
    x_label = theme.format_axis_label(result["time"]) + (
        ", with the trials joined" if len(is_valid) > 1 else ""
    )
    plots: list[Any] = []
    for layers, label, height, names in panels:
        is_last = len(plots) == len(panels) - 1
        axis = {"xaxis": "bottom" if is_last else None, "y_names": names, "show_grid": False}
        plots.append(window.make_plot(layers, x_label, label, height + 45 * is_last, **axis))
    caption = "Stronger colour is a higher probability" + ", or a rate nearer the unit's peak" * is_poisson(
        result
    )
    caption += ". The panels share one time axis and one cursor. Drag to zoom."
    return [[Card("States over time", caption, plots, is_zoomable=True)]]
