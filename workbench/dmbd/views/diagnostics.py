"""Plots of restart agreement, the block structure of A and P, and each role's prediction."""

from typing import Any

import numpy as np
import xarray as xr
from bokeh.palettes import RdBu11, Viridis256, interp_palette

from workbench.core.recording import get_trial_lengths
from workbench.dmbd.views import colours
from workbench.dmbd.views.animation_data import MAX_FEATURES, make_stride_slice
from workbench.plotting import theme
from workbench.plotting.elements import (
    make_bars,
    make_colour_scale,
    make_legend_entries,
    make_line,
    make_lines,
    make_plot,
    make_rectangles,
)
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Control, Note, Rows, View, arrange_in_rows, make_trial_control

_START_COLOURS = {"clusters": theme.GREEN, "dynamics": theme.SKY, "random": theme.PINK}
_BACKGROUND_PARTS, _MAX_POINTS = 40, 600


def _plot_elbo_traces(result: xr.Dataset) -> Card:
    traces, starts, best = result["restart_trace"].values, result["start"].values, int(result["best_restart"])
    iteration, start_colours = np.arange(traces.shape[1]), [_START_COLOURS[start] for start in starts]
    layers = [
        make_lines(
            [iteration] * len(traces), traces, start_colours, "restarts", range(len(traces)), line_width=1.5
        ),
        make_line(iteration, traces[best], start_colours[best], width=3.5, name="best"),
        *make_legend_entries({f"{start} start": _START_COLOURS[start] for start in starts}),
    ]
    # The axis range excludes the first iterations, whose ELBO is far lower.
    low, high = np.nanmin(traces[:, min(5, traces.shape[1] - 1) :]), np.nanmax(traces)
    margin = 0.06 * (high - low) + 1
    plot = make_plot(
        layers, "iteration", "ELBO (nats)", 290, ylim=(low - margin, high + margin), has_integer_x=True
    )
    return Card("The ELBO of each restart", "The thick line is the fit that is shown.", [plot])


def _plot_agreement(result: xr.Dataset) -> Card:
    order = np.argsort(-result["restart_elbo"].values, kind="stable")
    elbo, starts, agreement = (
        result[name].values[order] for name in ("restart_elbo", "start", "restart_agreement")
    )
    deficit = elbo[0] - elbo
    bars = make_bars(
        range(len(order)),
        100 * agreement,
        [_START_COLOURS[s] for s in starts],
        hover={"nats_below_best": deficit},
    )
    names = ["best", *(f"−{nats:,.0f}" for nats in deficit[1:])]
    labels = "restart (ELBO relative to the best, in nats)", "labels shared with the best (%)"
    plot = make_plot([bars], *labels, 290, x_names=names, ylim=(0, 104), xrotation=45 * (len(names) > 5))
    return Card(
        "Agreement", "After matching classes. It shows repeatability, and can be high on noise.", [plot]
    )


def draw_restarts(result: xr.Dataset, time_range: Any = None) -> Rows:
    window = TimeWindow(result["time"].values, time_range)
    line = window.make_line(
        100 * result["label_agreement"].mean(["trial", "channel"]).values, theme.MODEL, width=2
    )
    plot = window.make_plot(
        [line], theme.format_axis_label(result["time"]), "restarts that agree (%)", 190, ylim=(0, 104)
    )
    caption = "The share of restarts that give a part the label shown, averaged over parts and trials."
    return [
        [_plot_elbo_traces(result), _plot_agreement(result)],
        [Card("Agreement over time", caption, [plot], is_zoomable=True)],
    ]


def _plot_block_matrix(
    result: xr.Dataset, dimension: str, matrix: np.ndarray, scale: dict[str, Any], x_label: str, y_label: str
) -> Any:
    """Plot a matrix with its exact zeros blank, and its classes marked along two edges."""
    names, palette = (
        np.array(colours.get_member_names(result, dimension)),
        colours.get_member_colours(result, dimension),
    )
    classes, first, count = np.unique(
        result[f"{dimension}_class"].values, return_index=True, return_counts=True
    )
    (i, j), edge, end, strip = (
        np.nonzero(matrix),
        np.arange(len(matrix)) - 0.5,
        len(matrix) - 0.5,
        0.035 * len(matrix),
    )
    hover = {"row": names[i], "column": names[j], "value": matrix[i, j]}
    outline = {"fill_alpha": 0, "line_alpha": 1, "line_width": 1, "name": "decoration"}
    layers = [
        make_rectangles(
            j - 0.47, i - 0.47, j + 0.47, i + 0.47, matrix[i, j], name="matrix", hover=hover, **scale
        ),
        make_rectangles(-0.5 - 1.3 * strip, edge, -0.5 - 0.3 * strip, edge + 1, palette, name="decoration"),
        make_rectangles(edge, end + 0.3 * strip, edge + 1, end + 1.3 * strip, palette, name="decoration"),
        make_rectangles(
            first - 0.5, first - 0.5, first + count - 0.5, first + count - 0.5, theme.GREY, **outline
        ),
    ]
    ticks = list(
        zip((first + (count - 1) / 2).tolist(), result["class"].values[classes].tolist(), strict=True)
    )
    axes = {"xlim": (-0.5 - 1.4 * strip, end), "ylim": (-0.5, end + 1.4 * strip), "invert_yaxis": True}
    axes |= {"xticks": ticks, "yticks": ticks, "xrotation": 45 * (len(classes) > 3), "show_grid": False}
    return make_plot(layers, x_label, y_label, 400, tools=["save"], **axes)


def draw_structure(result: xr.Dataset) -> Rows:
    # A − I, with each latent normalised by its root mean square, because its scale is arbitrary.
    rms = np.sqrt((result["latent_mean"] ** 2 + result["latent_variance"]).mean(["trial", "time"]).values)
    change = (result["A"].values - np.eye(len(rms))) * rms / rms[:, None]
    limit = np.quantile(np.abs(change[change != 0]), 0.95)
    scale = make_colour_scale(interp_palette(RdBu11, 101), -limit, limit, "change per step (RMS units)")
    dynamics = _plot_block_matrix(result, "latent", change, scale, "current latent", "change in latent")
    P = result["P"].mean("channel") if "channel" in result["P"].dims else result["P"]
    scale = make_colour_scale(Viridis256, 1e-4, 1, "probability", logz=True)
    transitions = _plot_block_matrix(result, "role", P.values, scale, "next role", "current role")
    suffix = ", averaged over parts" if "channel" in result["P"].dims else ""
    caption = "Blank blocks are the imposed blanket: an interior is coupled only to its own boundary."
    return [
        [
            Card("Dynamics, A − I", caption, [dynamics]),
            Card(
                "Transitions, P",
                f"Transition probabilities{suffix}. Blank entries are forbidden.",
                [transitions],
            ),
        ]
    ]


def _make_traces(time: np.ndarray, traces: np.ndarray, *arguments: Any, **options: Any) -> Any:
    shown = [theme.decimate_min_max(trace, _MAX_POINTS) for trace in traces]
    ys = [trace[steps].astype(np.float32) for trace, steps in zip(traces, shown, strict=True)]
    return make_lines([time[steps] for steps in shown], ys, *arguments, **options)


def draw_roles(result: xr.Dataset, trial: int, time_range: Any = None) -> Rows:
    window = TimeWindow(result["time"].values[: get_trial_lengths(result)[trial]], time_range)
    selected, parts = (
        result.isel(trial=trial, time=window.steps),
        make_stride_slice(result.sizes["channel"], _BACKGROUND_PARTS),
    )
    is_occupied = selected["role_probability"].values.sum(axis=1) >= 0.5
    is_occupied[1:] |= is_occupied[:-1]  # so that a role occupied for one step still draws a segment
    names, palette = colours.get_member_names(result, "role"), colours.get_member_colours(result, "role")
    features, part_names, cards = (
        result["feature"].values[:MAX_FEATURES],
        result["channel"].values[parts],
        list[Card](),
    )
    for index, feature in enumerate(features):
        observed = selected["signal"].values[:, parts, index].T
        predicted = np.where(is_occupied, selected["predicted"].values[..., index], np.nan).T
        faint = {"alpha": 0.9 / len(observed) ** 0.3, "line_width": 1}
        layers = [
            _make_traces(
                window.time, observed, [theme.OBSERVED] * len(observed), "parts", part_names, **faint
            ),
            _make_traces(window.time, predicted, palette, "roles", names, line_width=2.5),
            *make_legend_entries(colours.get_group_colours(result)),
        ]
        labels = theme.format_axis_label(result["time"]), theme.format_axis_label(result["signal"], feature)
        plot = window.make_plot(layers, *labels, 250 if len(features) < 5 else 190)
        cards.append(Card(f"Predictions of {feature}", "", [plot], is_zoomable=True))
    caption = (
        f"What each role predicts in trial {result['trial'].values[trial]}. Thin lines are parts. Thick "
        "lines are the roles' predictions, while some part holds the role. Hover over a line for its role."
    )
    return [Note(caption), *arrange_in_rows(cards)]


def _list_controls(result: xr.Dataset) -> list[Control]:
    return [make_trial_control(result, int(get_trial_lengths(result).argmax()))]


ROLES = View(draw_roles, _list_controls)
