"""A hidden state over time, and the imputed values of a channel."""

from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri

from workbench.core.recording import get_trial_lengths
from workbench.plotting import theme
from workbench.plotting.elements import make_band, make_points, make_segments
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Control, Rows, View, make_index_control, make_trial_control

_Z_90 = float(ndtri(0.95))
_MAX_FILLED_VALUES = 20_000
_STATE_CAPTION = "The filter knows only the past; the smoother, with its 90% band, knows the whole trial."
_IMPUTATION_CAPTION = (
    "Missing values are estimated from the other channels and the neighbouring steps, with 90% intervals."
)


def _plot_state(result: xr.Dataset, window: TimeWindow, trial: int, state: int) -> Card:
    mean, sd, filtered = (
        result[name].values[trial, :, state] for name in ("state_mean", "state_sd", "filtered_mean")
    )
    mean_part, margin = mean[window.steps], _Z_90 * sd[window.steps]
    shown = np.union1d(theme.decimate_min_max(mean_part), theme.decimate_min_max(margin))
    low, high = (mean_part[shown] + sign * margin[shown] for sign in (-1, 1))
    layers = [
        make_band(window.time[shown], low, high, theme.MODEL, name="interval_90", label="90% interval"),
        window.make_line(mean, theme.MODEL, "smoothed", 2),
        window.make_line(filtered, theme.PINK, "filtered", 1),
    ]
    plot = window.make_plot(layers, theme.format_axis_label(result["time"]), f"state {state + 1} (a.u.)", 240)
    return Card("Hidden state", _STATE_CAPTION, [plot], is_zoomable=True)


def _plot_imputation(result: xr.Dataset, window: TimeWindow, trial: int, channel: int) -> Card:
    signal, filled, sd = (
        result[name].values[trial, :, channel] for name in ("signal", "filled", "filled_sd")
    )
    gaps = window.steps.start + np.flatnonzero(
        np.isnan(signal[window.steps]) & ~np.isnan(filled[window.steps])
    )
    shown, caption = gaps[theme.decimate_min_max(filled[gaps], _MAX_FILLED_VALUES)], _IMPUTATION_CAPTION
    if len(shown) < len(gaps):
        caption += f" Zoom in to see all {len(gaps):,}."
    time, mean, margin = result["time"].values[shown], filled[shown], _Z_90 * sd[shown]
    low = np.maximum(mean - margin, 0) if "rate" in result else mean - margin
    # A line does not show a value that has a gap on each side.
    is_missing = np.pad(np.isnan(signal[window.steps]), 1, constant_values=True)
    lone = window.steps.start + np.flatnonzero(is_missing[:-2] & ~is_missing[1:-1] & is_missing[2:])
    lone = lone[theme.decimate_min_max(signal[lone], _MAX_FILLED_VALUES)]
    layers = [
        window.make_line(signal, theme.OBSERVED, "observed", 1),
        make_points(result["time"].values[lone], signal[lone], theme.OBSERVED, size=3, name="observed_alone"),
        make_segments(time, low, time, mean + margin, theme.MODEL, alpha=0.4, name="filled_interval_90"),
        make_points(time, mean, theme.MODEL, "imputed", 5),
    ]
    y_label = theme.format_member_label(result["signal"], result["channel"][channel])
    plot = window.make_plot(layers, theme.format_axis_label(result["time"]), y_label, 240)
    return Card("Missing data", caption, [plot], is_zoomable=True)


def _list_controls(result: xr.Dataset) -> list[Control]:
    """Return controls that start at the trial and the channel with the most imputed values."""
    state = make_index_control("state", "State", range(1, result.sizes["state"] + 1))
    if not (counts := (result["filled_sd"].values > 0).sum(axis=1)).any():
        return [make_trial_control(result), state]
    trial, channel = divmod(int(counts.argmax()), counts.shape[1])
    channels = make_index_control("channel", "Channel", result["channel"].values, channel)
    return [make_trial_control(result, trial), state, channels]


def draw_states(
    result: xr.Dataset, trial: int, state: int, channel: int | None = None, time_range: Any = None
) -> Rows:
    window = TimeWindow(result["time"].values[: get_trial_lengths(result)[trial]], time_range)
    gaps = Card("Missing data", "This recording has no missing values.")
    if isinstance(channel, int):
        gaps = _plot_imputation(result, window, trial, channel)
    return [[_plot_state(result, window, trial, state)], [gaps]]


STATES = View(draw_states, _list_controls)
