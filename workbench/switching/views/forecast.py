"""The forecast that follows the last trial."""

import numpy as np
import xarray as xr

from workbench.core.recording import get_sampling_interval
from workbench.plotting import theme
from workbench.plotting.elements import make_band, make_line, make_plot
from workbench.plotting.view import Card, Control, Rows, View, make_index_control
from workbench.switching.views.style import overlay_states


def draw_forecast(result: xr.Dataset, channel: int) -> Rows:
    """Return the end of one channel with its forecast, and each state's probability at each horizon."""
    selected, interval = result.isel(channel=channel), get_sampling_interval(result)
    is_valid = result["state"].values >= 0
    trial = np.flatnonzero(is_valid[:, 0])[-1]
    past = selected["signal"].values[trial, is_valid[trial]][-3 * result.sizes["horizon"] :]
    future, x_label = (
        interval * result["horizon"].values,
        theme.format_axis_label(result["time"], "time from the end"),
    )
    layers = [
        make_line(interval * np.arange(1 - len(past), 1), past.astype(float), theme.OBSERVED, "observed"),
        make_line(future, selected["forecast_mean"], theme.MODEL, "forecast"),
        make_band(
            future, selected["forecast_low"], selected["forecast_high"], theme.MODEL, label="90% interval"
        ),
    ]
    signal = make_plot(
        layers, x_label, theme.format_member_label(result["signal"], result["channel"][channel])
    )
    points = [(future, probability) for probability in result["forecast_state_probability"].values.T]
    states = overlay_states(result, points, x_label, "probability", ylim=(0, 1))
    return [
        [
            Card("Signal", "The mean and its interval, over every state sequence.", [signal]),
            Card("States", "Each state's probability after the last trial.", [states]),
        ]
    ]


def _list_controls(result: xr.Dataset) -> list[Control]:
    """Return a control that starts at the channel whose forecast changes most."""
    change = np.nan_to_num(np.ptp(result["forecast_mean"].values, axis=0), nan=-1)
    return [make_index_control("channel", "Channel", result["channel"].values, change.argmax())]


FORECAST = View(draw_forecast, _list_controls)
