"""Rasters and peristimulus time histograms (PSTHs) under a Poisson model's rates, and its scores."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.core.recording import (
    SECONDS_PER_UNIT,
    get_sampling_interval,
    get_trial_lengths,
    get_valid_step_mask,
)
from workbench.evaluation.splits import MIN_TRIALS_TO_HOLD_OUT
from workbench.kalman.views.conditions import (
    MAX_STEPS,
    Condition,
    group_trials,
    make_grouping_control,
    make_legend,
)
from workbench.plotting import theme
from workbench.plotting.elements import (
    make_colour_scale,
    make_horizontal_bars,
    make_image,
    make_lines,
    make_plot,
    make_points,
    make_rectangles,
    make_reference_line,
    make_segments,
)
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Control, Rows, View, make_index_control

_MAX_RASTER_ROWS = 160
_METHOD_COLOURS = {"spike smoothing": theme.BASELINE, "Gaussian LDS": theme.SECOND_BASELINE}


def _rank_units(result: xr.Dataset) -> np.ndarray:
    """Return unit indices in decreasing order of the bits per step that co-smoothing gains."""
    gain = result["unit_bits_per_spike"].values[0, 0] * result["R"].values.diagonal()
    return np.argsort(-gain, kind="stable")


def _plot_raster(
    counts: np.ndarray, window: TimeWindow, groups: list[tuple[int, int, str]], y_label: str
) -> Any:
    """Plot `counts` (row, time), with a strip beside the rows of each (first row, row count, colour)."""
    (left, right), (first, size, colours) = window.edges, map(np.array, zip(*groups, strict=True))
    start, top = left - 0.02 * (right - left), max(np.nan_to_num(counts).max(), 1)
    scale = make_colour_scale(theme.make_opacity_palette(theme.MODEL, 0.6), 0, top, "spikes per bin")
    layers = [
        make_image(counts, window.edges, name="raster", **scale),
        make_rectangles(start, first - 0.5, left, first + size - 0.5, colours, name="decoration"),
    ]
    limits = {"xlim": (start, right), "ylim": (-0.5, len(counts) - 0.5)}
    return make_plot(layers, "", y_label, 220, xaxis=None, show_grid=False, **limits)


def _plot_unit(result: xr.Dataset, unit: int, conditions: list[Condition]) -> list[Any]:
    result = result[["signal", "rate"]].isel(time=slice(MAX_STEPS))
    window = TimeWindow(time := result["time"].values)
    is_valid = get_valid_step_mask(get_trial_lengths(result), len(time))
    counts, rates = (
        np.where(is_valid, result[name].values[..., unit], np.nan) for name in ("signal", "rate")
    )
    if len(counts) < MIN_TRIALS_TO_HOLD_OUT:  # a PSTH needs repeats, so the raster shows the population
        trial = conditions[0].trials[0]
        conditions = [Condition("", theme.MODEL, np.array([trial]))]
        population = result["signal"].values[trial, :, : max(_MAX_RASTER_ROWS, unit + 1)].T
        raster = _plot_raster(population, window, [(unit, 1, theme.RED)], "unit index")
    else:
        trials = [condition.sample_trials(_MAX_RASTER_ROWS // len(conditions)) for condition in conditions]
        starts = np.cumsum([0, *map(len, trials)])
        groups = [(start, len(t), c.colour) for start, t, c in zip(starts, trials, conditions, strict=False)]
        y_label = "trial, by condition" if len(conditions) > 1 else "trial"
        raster = _plot_raster(counts[np.concatenate(trials)], window, groups, y_label)
    seconds = SECONDS_PER_UNIT.get(result["time"].attrs.get("units", ""))
    scale = 1 / (seconds * get_sampling_interval(result)) if seconds else 1
    means = scale * np.array(
        [[condition.average(values) for condition in conditions] for values in (counts, rates)]
    )
    labels, colours, _ = zip(*conditions, strict=True)
    layers = [
        make_points(
            np.tile(time, len(colours)),
            means[0].ravel(),
            np.repeat(colours, len(time)),
            size=4,
            alpha=0.5,
            name="observed",
            hover={"line": np.repeat(labels, len(time))},
        ),
        make_lines([time] * len(colours), means[1], colours, "model", labels, line_width=2.5),
        *make_legend(conditions),
    ]
    y_label = "rate (spikes/s)" if seconds else "spikes per bin"
    return [raster, make_plot(layers, theme.format_axis_label(result["time"]), y_label)]


def _build_unit_card(result: xr.Dataset, unit: int, group_by: str | None, note: str = "") -> Card:
    name = result["channel"].values[unit]
    score = result["unit_bits_per_spike"].values[0, 0, unit]
    return Card(
        (f"Unit {name}" if str(name).isdigit() else str(name)) + note,
        "Dots are mean counts, and lines the model's rates given every unit."
        + ("" if np.isnan(score) else f" Co-smoothing: {score:.2f} bits per spike."),
        _plot_unit(result, unit, group_trials(result, group_by)),
    )


def _list_controls(result: xr.Dataset) -> list[Control]:
    unit = make_index_control("channel", "Unit", result["channel"].values, _rank_units(result)[0])
    return [unit, make_grouping_control(result)]


def draw_raster(result: xr.Dataset, channel: int, group_by: str | None) -> Rows:
    return [[_build_unit_card(result, channel, group_by)]]


def _draw_best_and_typical(result: xr.Dataset) -> Rows:
    ranked, name = _rank_units(result), make_grouping_control(result).default
    mean_counts = result["R"].values.diagonal()
    active = ranked[mean_counts[ranked] >= np.median(mean_counts)]
    notes = {active[len(active) // 2]: ", a typical active unit", ranked[0]: ", the best predicted unit"}
    return [[_build_unit_card(result, unit, name, note) for unit, note in reversed(notes.items())]]


RASTERS = View(draw_raster, _list_controls, _draw_best_and_typical)


def _plot_task(result: xr.Dataset, task: str, caption: str) -> Card:
    scores, methods = result.sel(population_task=task), result["population_method"].values.tolist()
    low, high = (scores[f"bits_per_spike_{side}"].values for side in ("low", "high"))
    colours, rows = [_METHOD_COLOURS.get(method, theme.MODEL) for method in methods], range(len(methods))
    layers = [
        make_horizontal_bars(scores["bits_per_spike"].values, colours),
        make_segments(low, rows, high, rows, theme.GREY, 3, name="interval_95"),
        make_reference_line(x=0, name="decoration"),
    ]
    plot = make_plot(layers, "bits per spike", "", 200, y_names=methods)
    return Card(task.capitalize(), f"{caption} Lines are 95% intervals; 0 is a constant rate.", [plot])


def draw_population_scores(result: xr.Dataset) -> Rows:
    scores = result["unit_bits_per_spike"].isel(population_task=0)
    baseline, model = scores.sel(population_method="spike smoothing").values, scores.values[0]
    diagonal = [extreme.reduce([*baseline, *model]) for extreme in (np.fmin, np.fmax)]
    layers = [
        make_points(baseline, model, theme.MODEL, alpha=0.6, hover={"unit": result["channel"].values}),
        make_reference_line(diagonal, diagonal),
    ]
    plot = make_plot(layers, "spike smoothing (bits per spike)", "model (bits per spike)")
    captions = (
        "Held-out units, from the other units.",
        "The last steps of held-out segments, from earlier steps.",
    )
    tasks = zip(result["population_task"].values.tolist(), captions, strict=True)
    caption = (
        f"The model is above the diagonal for {(model > baseline).sum()} of {np.isfinite(model).sum()} units."
    )
    return [[_plot_task(result, *task) for task in tasks], [Card("Co-smoothing by unit", caption, [plot])]]
