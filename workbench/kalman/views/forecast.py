"""The fan chart of one channel's forecast."""

import json
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri

from workbench.core.recording import get_sampling_interval, get_trial_lengths
from workbench.kalman.model import StateSpace
from workbench.plotting import theme
from workbench.plotting.elements import make_band, make_line, make_plot, make_points, make_reference_line
from workbench.plotting.view import Card, Control, Rows, View, make_index_control, make_trial_control

_LEVELS = (99, 90, 50)
_CAPTION = (
    "Bands hold 50%, 90% and 99% of what the model expects, from the past alone; dots are what happened. "
    "The parameters come from the whole recording, so judge accuracy by the backtest."
)


def _compute_forecast(result: xr.Dataset, trial: int, origin: int, horizon: int) -> xr.Dataset:
    model, u, future_u = StateSpace.from_dataset(result), None, None
    if model.inputs:
        inputs = result["inputs"].values[trial, : get_trial_lengths(result)[trial]]
        u = inputs[: origin + 1]
        future_u = np.pad(inputs, ((0, horizon), (0, 0)), "mean")[origin + 1 :][:horizon]
    past = result["signal"].values[trial, : origin + 1]
    return model.forecast(past, u, steps=horizon, future_u=future_u, full_cov=False)


def _plot_fan(result: xr.Dataset, trial: int, channel: int, origin: int, horizon: int, height: int) -> Any:
    """Plot the forecast from the observations up to step `origin`, inclusive."""
    length = int(get_trial_lengths(result)[trial])
    origin, time = min(origin, length - 1), result["time"].values
    forecast = _compute_forecast(result, trial, origin, horizon)
    mean, sd = (forecast[f"observation_{name}"].values[0, :, channel] for name in ("mean", "sd"))
    if np.isnan(result["forecast_mean"].values[trial, 0, channel]):  # the channel has no values
        mean = np.full(horizon, np.nan)
    future_time, bands = time[origin] + get_sampling_interval(result) * np.arange(1, horizon + 1), []
    for level in _LEVELS:
        margin = ndtri(0.5 + level / 200) * sd
        low, high = mean - margin, mean + margin
        if "level" in forecast.dims:  # count intervals; adding 0 × mean keeps its NaN
            bounds = forecast.sel(level=level / 100).isel(trial=0, channel=channel)
            low, high = (bounds[f"observation_{side}"].values + 0 * mean for side in ("low", "high"))
        label = "50, 90 and 99% intervals" if level == 50 else ""
        bands.append(
            make_band(future_time, low, high, theme.MODEL, 0.17, name=f"interval_{level}", label=label)
        )
    # The window contains the whole of a short trial, and follows the origin in a long one.
    y, half_window = result["signal"].values[trial, :length, channel], max(60, 4 * horizon)
    first = max(0, origin - half_window)
    past = first + theme.decimate_min_max(y[first : origin + half_window])
    future = slice(origin + 1, min(length, origin + 1 + horizon))
    layers = [
        *bands,
        make_line(time[past], y[past], theme.OBSERVED, "observed", 1.5),
        make_points(time[future], y[future], theme.OBSERVED, size=5, name="outcome"),
        make_line(future_time, mean, theme.MODEL, "forecast", 2.5),
        make_reference_line(x=time[origin], name="origin"),
    ]
    y_label = theme.format_member_label(result["signal"], result["channel"][channel])
    return make_plot(layers, theme.format_axis_label(result["time"]), y_label, height)


def _rank_active_channels(result: xr.Dataset) -> np.ndarray:
    """Return channel indices in increasing order of one-step error, relative to that of the mean.

    Units that fire in under half as many of the default trial's steps as the most active one are omitted.
    """
    error = result["backtest_rmse"].isel(horizon=0)
    ranked = np.argsort((error.sel(model="kalman") / error.sel(model="mean")).values, kind="stable")
    activity = (abs(result["signal"].values[make_trial_control(result).default]) > 0).sum(axis=0)
    return ranked[activity[ranked] >= activity.max() / 2]


def _list_controls(result: xr.Dataset) -> list[Control]:
    trial, horizon = make_trial_control(result), json.loads(result.attrs["settings"])["horizon"]
    length = int(get_trial_lengths(result)[trial.default])
    origin = max(length // 3, length - 1 - horizon)
    return [
        trial,
        make_index_control("channel", "Channel", result["channel"].values, _rank_active_channels(result)[0]),
        Control("origin", "Origin (step)", range(result.sizes["time"]), origin, widget="slider"),
        Control("horizon", "Steps ahead", range(1, max(60, horizon) + 1), horizon, widget="slider"),
    ]


def draw_forecast(result: xr.Dataset, trial: int, channel: int, origin: int, horizon: int) -> Rows:
    title = "Forecast" + f", trial {result['trial'].values[trial]}" * (result.sizes["trial"] > 1)
    return [[Card(title, _CAPTION, [_plot_fan(result, trial, channel, origin, horizon, 400)])]]


def _draw_best_and_typical(result: xr.Dataset) -> Rows:
    trial, _, origin, horizon = (control.default for control in _list_controls(result))
    ranked = _rank_active_channels(result)
    channels = dict.fromkeys([ranked[0], ranked[len(ranked) // 2]])
    plots = [_plot_fan(result, trial, channel, origin, horizon, 260) for channel in channels]
    title = "The best forecast channel, and a typical one" if len(plots) > 1 else "Forecast"
    return [[Card(title, _CAPTION, plots)]]


FORECAST = View(draw_forecast, _list_controls, _draw_best_and_typical)
