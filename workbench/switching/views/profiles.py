"""What distinguishes the states: their means, spectra, dwell times, transitions and behaviour."""

import numpy as np
import xarray as xr
from bokeh.palettes import Blues256

from workbench.evaluation.scaling import Standardizer
from workbench.plotting import theme
from workbench.plotting.elements import (
    build_ticks,
    make_colour_scale,
    make_image,
    make_labels,
    make_plot,
    make_points,
    make_rectangles,
    make_segments,
    split_corners,
    split_xy,
)
from workbench.plotting.view import Card, Rows, arrange_in_rows
from workbench.switching.views.style import get_state_colours, overlay_states

_MAX_LABELLED_STATES, _MAX_VARIABLES, _MAX_MARKED_CHANNELS = 8, 6, 24


def _plot_mean_differences(result: xr.Dataset, means: np.ndarray) -> Card:
    """Plot `means` (state, channel) as a heat map, relative to each channel's mean and SD."""
    signal = result["signal"].values[result["state"].values >= 0]
    mean, sd = Standardizer.fit(signal)
    differences = np.nan_to_num((result["state_mean"].values - mean) / np.where(sd > 0, sd, np.nan))
    order, limit = np.argsort(differences.argmax(axis=0), kind="stable"), abs(differences).max() or 1
    state, x = np.indices(means.shape).reshape(2, -1)
    names = result["channel"].values[order]
    cells = make_rectangles(
        *split_corners([x - 0.5, state - 0.5, x + 0.5, state + 0.5]),
        differences[:, order].ravel(),
        name="state_means",
        hover={"channel": names[x], "mean": means[:, order].ravel()},
        **make_colour_scale(theme.make_signed_palette(), -limit, limit, "mean (z-scored)"),
    )
    axes = {"x_names": names, "y_names": result["regime"].values, "xrotation": 45, "show_grid": False}
    plot = make_plot([cells], "channel, by preferred state", "state", xticks=build_ticks(names, 40), **axes)
    return Card("Mean signal", "Red is above the channel's overall mean, and blue below it.", [plot])


def _plot_state_means(result: xr.Dataset) -> Card:
    """Plot each state's firing rates, or its mean signal, across channels."""
    name, names = "rate" if "rate" in result else "state_mean", result["channel"].values
    if len(names) > _MAX_MARKED_CHANNELS:
        return _plot_mean_differences(result, result[name].values)
    colours, label = (
        get_state_colours(result),
        theme.format_axis_label(result[name], name.removeprefix("state_")),
    )
    offsets = 0.6 * ((np.arange(len(colours)) + 0.5) / len(colours) - 0.5)  # equal means stay visible
    layers = [
        make_points(np.arange(len(names)) + offsets[state], means, colours[state], f"state {state}", 8)
        for state, means in enumerate(result[name].values)
    ]
    axes = {"x_names": names, "xticks": build_ticks(names, _MAX_MARKED_CHANNELS), "xrotation": 45}
    return Card(
        "Mean signal", "Each channel's mean in each state.", [make_plot(layers, "channel", label, **axes)]
    )


def _plot_spectra(result: xr.Dataset) -> Card:
    points = [(result["frequency"].values, power) for power in result["spectrum"].values.mean(axis=2)]
    units, frequency = result["signal"].attrs.get("units"), result["frequency"]
    label = f"power ({units}² / {frequency.attrs['units']})" if units else "power density"
    plot = overlay_states(result, points, theme.format_axis_label(frequency), label, logy=True)
    return Card("Spectrum", "What each state's dynamics imply, averaged over channels.", [plot])


def _plot_dwell_times(result: xr.Dataset) -> Card:
    """Plot the survival function of each state's dwell time on the Viterbi path."""
    points = []
    for state in range(result.sizes["regime"]):
        times, counts = np.unique(
            result["dwell_time"].values[result["visit_state"].values == state], return_counts=True
        )
        points.append((np.append(0, times), np.append(1, counts[::-1].cumsum()[::-1] / max(counts.sum(), 1))))
    label = theme.format_axis_label(result["dwell_time"], "dwell time")
    limits = 0.8 * min(fractions[-1] for _, fractions in points), 1.1
    plot = overlay_states(result, points, label, "survival (fraction of visits)", logy=True, ylim=limits)
    return Card(
        "Dwell times", "The visits that last at least this long. A Markov chain gives straight lines.", [plot]
    )


def _plot_transitions(result: xr.Dataset) -> Card:
    transition, states = result["transition"].values, result["regime"].values
    scale = make_colour_scale(Blues256[::-1], 1e-4, 1, "probability", logz=True)
    layers = [make_image(transition, tools=["hover"], hover_tooltips=[("probability", "@image")], **scale)]
    for colour, cells in (("white", transition > 0.03), ("black", transition <= 0.03)):
        if len(transition) <= _MAX_LABELLED_STATES and cells.any():
            layers.append(
                make_labels(
                    *split_xy(np.nonzero(cells)[::-1]), [f"{p:.3f}" for p in transition[cells]], colour
                )
            )
    plot = make_plot(layers, "next state", "state", x_names=states, y_names=states, show_grid=False)
    return Card("Transition matrix", "The next step's state probabilities.", [plot])


def draw_profiles(result: xr.Dataset) -> Rows:
    plots = {
        "state_mean": _plot_state_means,
        "spectrum": _plot_spectra,
        "dwell_time": _plot_dwell_times,
        "transition": _plot_transitions,
    }
    cards = [plot(result) for variable, plot in plots.items() if variable in result]
    return [cards[: len(cards) - 2], cards[-2:]]


def draw_behaviour(result: xr.Dataset) -> Rows:
    """Return the quantiles of each behavioural variable in each state of the Viterbi path."""
    cards, state = [], np.arange(result.sizes["regime"])
    for index in range(min(result.sizes["variable"], _MAX_VARIABLES)):
        values, quantiles = result["behaviour"].values[..., index], np.full((5, len(state)), np.nan)
        for k in state:
            if len(selected := values[(result["state"].values == k) & ~np.isnan(values)]):
                quantiles[:, k] = np.quantile(selected, [0.05, 0.25, 0.5, 0.75, 0.95])
        lowest, low, median, high, highest = quantiles
        layers = [
            make_segments(state, lowest, state, highest, theme.GREY, 1.5, name="percentiles_5_95"),
            make_rectangles(state - 0.3, low, state + 0.3, high, get_state_colours(result), name="quartiles"),
            make_segments(state - 0.36, median, state + 0.36, median, theme.GREY, 3, name="median"),
        ]
        plot = make_plot(
            layers, "state", theme.format_variable_label(result, index), xticks=build_ticks(state)
        )
        title = (
            f"{result['variable'].values[index]} by state: R² = {result['behaviour_r2'].values[index]:.2f}"
        )
        cards.append(Card(title, "The median, the quartiles, and 5% to 95%.", [plot]))
    return arrange_in_rows(cards)
