"""Learning curves of the current run, and of a pinned run."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from workbench.bci.views.shared import COLOURS, format_label
from workbench.plotting import theme
from workbench.plotting.elements import join_lines, make_band, make_line, make_plot, make_reference_line
from workbench.plotting.view import Card, Control, Frames, Note, Rows, View

_HEIGHT = 225
_MAX_TRAJECTORIES = 12
_CURVES = {  # the title, the caption, and the axis's label and range
    "success_rate": (
        "Success",
        "Noise alone can raise it: read all three.",
        "success rate",
        (-0.03, 1.03),
    ),
    "innovation_cosine": (
        "Innovation alignment",
        "1 is the exact direction, and 0 is noise.",
        "cosine with e · role",
        (-0.5, 1.03),
    ),
    "predictor_error": (
        "Predictor's error",
        "Activity mistaken for a teaching signal.",
        "RMS error (a.u.)",
        (-0.015, 0.5),
    ),
    "vectorizer_cosine": (
        "Vectorizer",
        "Probes align it with the cells' true roles.",
        "cosine of A with role",
        (-0.5, 1.03),
    ),
}


class _Run(NamedTuple):
    name: str
    result: xr.Dataset
    colour: str
    dash: str


def _make_daily_plot(
    layers: list[Any], runs: list[_Run], name: str, label: str, limits: tuple[float, float]
) -> Any:
    """Return a plot over days. `limits` are widened only if the runs exceed them."""
    values = np.concatenate([run.result[name].values.ravel() for run in runs])
    ylim = (
        min(limits[0], float(np.floor(4 * values.min()) / 4)),
        max(limits[1], float(np.ceil(4 * values.max()) / 4)),
    )
    xlim = 1, max(2, *(run.result.sizes["day"] for run in runs))
    return make_plot(
        layers,
        "day",
        label,
        _HEIGHT,
        name=name,
        xlim=xlim,
        ylim=ylim,
        has_integer_x=True,
        tools=["save"],
    )


def _plot_curve(runs: list[_Run], name: str) -> Card:
    title, caption, label, limits = _CURVES[name]
    layers = []
    for run in runs:
        day = run.result["day"].values
        # Without a band the layer is empty, so that it can arrive later without a new plot.
        x = low = high = day[:0]
        if f"{name}_band" in run.result:
            x, (low, high) = day, run.result[f"{name}_band"].sel(edge=["lowest", "highest"]).values
        legend = run.name if len(runs) > 1 else ""
        layers += [
            make_band(x, low, high, run.colour, 0.18, name=f"{run.name}_{name}_band"),
            make_line(
                day,
                run.result[name].values,
                run.colour,
                legend,
                2.5,
                line_dash=run.dash,
                name=f"{run.name}_{name}",
            ),
        ]
    return Card(title, caption, [_make_daily_plot(layers, runs, name, label, limits)])


def _plot_activity(runs: list[_Run]) -> Card:
    layers = [
        make_line(
            run.result["day"].values,
            activity,
            colour,
            format_label(population) if run is runs[-1] else "",
            2.5,
            line_dash=run.dash,
            name=f"{run.name}_population_{index}",
        )
        for run in runs
        for index, ((population, colour), activity) in enumerate(
            zip(COLOURS.items(), run.result["activity"].values.T, strict=True)
        )
    ]
    plot = _make_daily_plot(layers, runs, "activity", "mean activity (a.u.)", (-0.5, 0.5))
    return Card("Activity", "P+ should rise, and P− fall.", [plot])


def _plot_cursor(runs: list[_Run], day: int) -> Card:
    target, columns = runs[-1].result["cursor"].attrs["target"], {}
    layers = [make_reference_line(y=target)]
    for run in runs:
        cursor, success_step = (
            run.result[name].values[:, :_MAX_TRAJECTORIES] for name in ("cursor", "success_step")
        )
        is_running = (success_step[..., None] < 0) | (np.arange(cursor.shape[2]) <= success_step[..., None])
        paths = np.pad(np.where(is_running, cursor, np.nan), ((0, 0), (0, 0), (1, 0))).astype(np.float32)
        step, name = join_lines(np.indices(paths.shape[1:], np.float32)[1]), f"{run.name}_paths"
        columns[name] = {"y": join_lines(paths)}
        layers.append(
            make_line(
                step, columns[name]["y"][min(day, len(paths)) - 1], run.colour, width=1, alpha=0.7, name=name
            )
        )
    limits = {
        "xlim": (0, max(run.result.sizes["step"] for run in runs)),
        "ylim": (-0.5, float(target) + 0.35),
    }
    plot = make_plot(layers, "step", "cursor (a.u.)", _HEIGHT - 42, tools=["save"], **limits)
    caption = f"Up to {_MAX_TRAJECTORIES} episodes; the target is dashed."
    return Card("Cursor", caption, [plot], Frames(("day",), columns, f"day {day}"))


def draw_learning(
    result: xr.Dataset, day: int, *, pinned: xr.Dataset | None = None, caption: str = ""
) -> Rows:
    runs = [_Run("current", result, theme.MODEL, "solid")]
    if pinned is not None and "success_rate" in pinned:  # a recording has no curves
        runs.insert(0, _Run("pinned", pinned, theme.PINNED, "dashed"))
    if not caption and (band := result.get("success_rate_band")) is not None:
        caption = f"Lines are one run, and bands span {band.attrs['seeds']} seeds."
    *first_row, vectorizer = (_plot_curve(runs, name) for name in _CURVES)
    return [Note(caption), first_row, [_plot_cursor(runs, day), _plot_activity(runs), vectorizer]]


def _list_controls(result: xr.Dataset) -> list[Control]:
    return [Control("day", "Day", range(1, result.sizes["day"] + 1), result.sizes["day"], widget="slider")]


LEARNING = View(draw_learning, _list_controls, overlays_pinned=True)
