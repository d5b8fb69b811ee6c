"""Plots of a recording's surprise and one-step predictions."""

from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.recording import get_trial_lengths, get_valid_step_mask
from workbench.plotting import theme
from workbench.plotting.elements import make_horizontal_bars, make_plot, make_reference_line
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Rows
from workbench.predictive.views.training import LEVEL_COLOURS, plot_curves

_COLOURS = [theme.MODEL, theme.SKY, theme.BASELINE, theme.SECOND_BASELINE, theme.PINK]
_MAX_PLOTTED_STEPS = 200


def _concatenate_trials(result: xr.Dataset) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the mask of valid steps, their positions on one axis, and its label."""
    is_valid = get_valid_step_mask(get_trial_lengths(result), result.sizes["time"])
    if result.sizes["trial"] == 1:
        return is_valid, result["time"].values[is_valid[0]], theme.format_axis_label(result["time"])
    return is_valid, np.arange(is_valid.sum()), "step (trials end to end)"


def draw_surprise(result: xr.Dataset, time_range: Any = None) -> Rows:
    is_valid, time, label = _concatenate_trials(result)
    values, held_out = result["level_surprise"].values[is_valid], time[result["held_out"].values[is_valid]]
    traces = {"total": (values.sum(axis=1), theme.MODEL)}
    traces |= dict(zip(result["level"].values, zip(values.T, cycle(LEVEL_COLOURS)), strict=False))
    window, plots = TimeWindow(time, time_range), list[Any]()
    for name, (trace, colour) in traces.items():
        layers = [
            window.make_line(trace, colour, width=1.3),
            make_reference_line(x=held_out[0], name="held_out_start"),
        ]
        is_last = len(plots) == len(traces) - 1
        axes = {"xaxis": "bottom" if is_last else None, "ylim": (0, None)}
        plots.append(window.make_plot(layers, label, f"{name} (nats)", 125 + 45 * is_last, **axes))
    caption = "The error that inference could not explain away. What follows the dashed line was held out."
    if "oddball_peak_fraction" in result:
        fractions = result["oddball_peak_fraction"].to_series().items()
        caption += (
            " A level does not identify a cause. Glitches planted across all channels fell mostly on: "
            f"{', '.join(f'{level} ({fraction:.0%})' for level, fraction in fractions)}."
        )
    return [[Card("Surprise by time and level", caption, plots, is_zoomable=True)]]


def _plot_median_channel(result: xr.Dataset, time_range: Any) -> Card:
    """Plot the channel with the median error, by default at the end of the held-out part."""
    is_valid, time, label = _concatenate_trials(result)
    held_out = result["held_out"].values[is_valid]
    actual, predicted = (result[name].values[is_valid] for name in ("signal", "prediction"))
    squared_errors, scale = (actual - predicted)[held_out] ** 2, result["scale"].values
    scored = np.flatnonzero((scale > 0) & np.isfinite(squared_errors).any(axis=0))
    errors = np.nanmean(squared_errors[:, scored], axis=0) / scale[scored] ** 2
    channel = scored[np.argsort(errors)[len(scored) // 2]]
    window = TimeWindow(
        time, TimeWindow(time[held_out][-_MAX_PLOTTED_STEPS:]).limits if time_range is None else time_range
    )
    layers = [
        window.make_line(actual[:, channel], theme.OBSERVED, "observed"),
        window.make_line(predicted[:, channel], theme.MODEL, "predicted"),
    ]
    plot = window.make_plot(
        layers, label, theme.format_member_label(result["signal"], result["channel"][channel]), 245
    )
    caption = "A typical channel, at the end of the held-out part. Each step is predicted before it is seen."
    return Card("One-step prediction", caption, [plot], is_zoomable=True)


def draw_prediction(result: xr.Dataset, time_range: Any = None) -> Rows:
    error = result["prediction_error"].to_series()
    if "autoregression_error" in result:
        error["autoregression"] = result["autoregression_error"].item()
    layer = make_horizontal_bars(error.values, np.resize(_COLOURS, len(error)))
    bars = make_plot([layer], "RMS error (SD of each channel)", "", 245, y_names=error.index, xlim=(0, None))
    x_label = "oddball's size (SD of each channel)"
    auroc = plot_curves(
        result["oddball_auroc_by_size"], x_label, "AUROC", (theme.MODEL, theme.BASELINE, theme.PINK)
    )
    return [
        [_plot_median_channel(result, time_range)],
        [
            Card("Held-out error", "One step ahead. Lower is better.", [bars]),
            Card("Planted oddballs", "Found by surprise, or by each baseline. Chance is 0.5.", [auroc]),
        ],
    ]
