"""Plots of the decoded behaviour and of the channels' tuning to it."""

from typing import Any

import numpy as np
import xarray as xr
from bokeh.palettes import Viridis256

from workbench.core.formatting import format_number
from workbench.core.recording import get_trial_lengths
from workbench.plotting import theme
from workbench.plotting.elements import make_colour_scale, make_image, make_plot
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Rows, arrange_in_rows

_MAX_VARIABLES, _MAX_STEPS_OF_TRIALS = 8, 250


def _describe_variable(variable: xr.Dataset) -> str:
    if "decoder_p_value" not in variable:
        return "Decoded from held-out data."
    r2, weights = (variable[name].to_series() for name in ("decoder_method_r2", "decoder_weight"))
    return (
        f"Held-out median error {format_number(float(variable['decoder_median_error']))}; "
        f"p = {float(variable['decoder_p_value']):.2g} against time-shifted behaviour. R² of each method, "
        "with * on those that are averaged: "
        + ", ".join(f"{name}{'*' if weights[name] else ''} {value:.2f}" for name, value in r2.items())
    )


def draw_decoding(result: xr.Dataset, time_range: Any = None) -> Rows:
    """Return each variable beside its estimate. Trials are joined, and by default the first are shown."""
    lengths, time, x_label = get_trial_lengths(result), result["time"].values, "step (trials end to end)"
    if len(lengths) == 1:
        window, x_label = TimeWindow(time[: lengths[0]], time_range), theme.format_axis_label(result["time"])
    else:
        ends = np.cumsum(lengths + 1)
        first_trials = 0, ends[max(int(np.searchsorted(ends, _MAX_STEPS_OF_TRIALS)) - 1, 0)]
        window = TimeWindow(np.arange(ends[-1]), first_trials if time_range is None else time_range)
    cards = []
    for index in range(min(result.sizes["variable"], _MAX_VARIABLES)):
        variable, lines = result.isel(variable=index), []
        for name, label, colour in (
            ("behaviour", "true", theme.OBSERVED),
            ("decoded", "decoded", theme.MODEL),
        ):
            trials = zip(variable[name].values, lengths, strict=True)
            trace = np.concatenate([np.append(values[:length], np.nan) for values, length in trials])
            lines.append(window.make_line(trace, colour, label))
        plot = window.make_plot(lines, x_label, theme.format_variable_label(result, index), 240)
        title = f"{variable['variable'].item()}: R² = {float(variable['decoder_r2']):.2f}"
        cards.append(Card(title, _describe_variable(variable), [plot], is_zoomable=True))
    return arrange_in_rows(cards)


def draw_tuning_curves(result: xr.Dataset) -> Rows:
    cards, scale = [], make_colour_scale(Viridis256, 0, 1, "mean (normalised)")
    for index in range(min(result.sizes["variable"], _MAX_VARIABLES)):
        variable = result.isel(variable=index)
        values, curves = variable["tuning_value"].values, variable["tuning_mean"].values.T
        low, high = (extreme.reduce(curves, axis=1, keepdims=True) for extreme in (np.fmin, np.fmax))
        curves = (curves - low) / np.where(high > low, high - low, np.nan)
        if len(tuned := np.flatnonzero(high > low)) and values[-1] > values[0]:
            order = tuned[np.argsort(np.nanargmax(curves[tuned], axis=1), kind="stable")]
            edges = TimeWindow(values).edges
            labels = theme.format_variable_label(result, index), "channel, in order of its peak"
            axes = {"xlim": edges, "y_names": result["channel"].values[order], "show_grid": False}
            plot = make_plot([make_image(curves[order], edges, **scale)], *labels, **axes)
            caption = "Each row is one channel, scaled to its range. Sorting draws a diagonal even in noise."
            cards.append(Card(f"Tuning to {variable['variable'].item()}", caption, [plot]))
    return arrange_in_rows(cards)
