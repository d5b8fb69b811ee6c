"""Plots of the baseline ranking, the ablation and the calibration."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from workbench.pairs import gate
from workbench.pairs.settings import (
    ABLATION_LEVELS,
    ABLATION_SEQUENCE,
    ADAPTIVE_VAR,
    BRAINVISTA,
    LINEAR_MODEL,
    MODEL,
    NO_PAIR,
)
from workbench.pairs.views.checklist import build_warnings
from workbench.plotting import theme
from workbench.plotting.elements import (
    make_marked_line,
    make_plot,
    make_points,
    make_reference_line,
    make_segments,
)
from workbench.plotting.view import Card, Note, Rows, arrange_in_rows

_ERROR = "MSE (training variance)"
_TITLES = {"forecast": "Forecast, one step", "masked": "Masked parcels", "stimulus": "Stimulus to fMRI"}
_TRIVIAL = ("train_mean", "persistence")


def _get_colour(model: str) -> str:
    if model in (LINEAR_MODEL, *ABLATION_LEVELS):
        return theme.SKY
    return {MODEL: theme.MODEL, NO_PAIR: theme.PINK}.get(model, theme.BASELINE)


def _format_title(result: xr.Dataset, task: str) -> str:
    state = gate.get_status(result, task)
    return _TITLES[task] if state == "trained" else f"{_TITLES[task]} ({state})"


def _plot_differences(title: str, caption: str, rows: list[dict[str, Any]]) -> Card:
    """Plot each model's error minus the operator's, with its interval. Trivial baselines are clipped."""
    if not rows:
        return Card(title, "There are no finite scores.")
    table = pd.DataFrame(rows).set_index("model").astype(float).reset_index()
    nontrivial = table.loc[
        ~table["model"].isin(_TRIVIAL), ["difference", "difference_low", "difference_high"]
    ]
    low, high = np.nanmin(nontrivial.to_numpy(), initial=0), np.nanmax(nontrivial.to_numpy(), initial=1e-4)
    margin = 0.08 * (high - low)
    shown, row = table["difference"].clip(low - margin / 2, high + margin / 2), np.arange(len(table))
    colours, is_clipped = table["model"].map(_get_colour), shown < table["difference"]
    layers = [
        make_reference_line(x=0),
        make_segments(table["difference_low"], row, table["difference_high"], row, colours),
    ]
    for models, marker in ((~is_clipped, "circle"), (is_clipped, "triangle")):
        hover = {name: table[name][models] for name in ("mse", "correlation", "difference")}
        style = {"marker": marker, "hover": hover, "label": "off the scale" * (marker == "triangle")}
        layers += (
            [make_points(shown[models], row[models], colours[models], size=9, **style)]
            if models.any()
            else []
        )
    names = [f"{model}   {error:.3f}" for model, error in zip(table["model"], table["mse"], strict=True)]
    limits = float(low - margin), float(high + margin)
    plot = make_plot(
        layers,
        "MSE above the pair operator's (training variance)",
        "",
        100 + 22 * len(table),
        y_names=names,
        xlim=limits,
        xticks=4,
    )
    return Card(title, caption, [plot], numbers=table)


def _plot_error_curves(errors: xr.DataArray, axis: str, label: str) -> Any:
    colours = {MODEL: theme.MODEL, NO_PAIR: theme.PINK, "ar_var": theme.GREY, BRAINVISTA: theme.GREEN}
    layers = [
        layer
        for model, colour in (colours | {ADAPTIVE_VAR: theme.BASELINE}).items()
        if model in errors["model"]
        for layer in make_marked_line(errors[axis], errors.sel(model=model), colour, model)
    ]
    return make_plot(layers, label, _ERROR, 290, has_integer_x=True)


def _describe_intervals(result: xr.Dataset) -> str:
    units = "blocks of time" if str(result["subject"].values[0]).startswith("block ") else "subjects"
    count = result.sizes["subject"]
    return f"Bars are 95% intervals over {count} test {units}; right of the line, the operator wins."


def draw_rankings(result: xr.Dataset) -> Rows:
    tasks = gate.get_tasks(result)
    caption = f"{_describe_intervals(result)} Names ending in _approx are small local approximations."
    cards = [
        _plot_differences(
            _format_title(result, t),
            caption,
            [row for row in gate.rank_models(result, t) if row["model"] not in ABLATION_LEVELS],
        )
        for t in tasks
    ]
    forecast_cards = []
    if "forecast" in tasks:
        suffix = _format_title(result, "forecast").removeprefix(_TITLES["forecast"])
        direct = _plot_error_curves(result["mse_by_horizon"].sel(task="forecast"), "horizon", "steps ahead")
        rollout = _plot_error_curves(result["rollout_mse"], "rollout_step", "steps fed back")
        forecast_cards = [
            Card(f"Direct forecasts{suffix}", "Each horizon is predicted directly.", [direct]),
            Card(
                f"Rollout{suffix}", "One-step forecasts are fed back in, from a sample of origins.", [rollout]
            ),
        ]
    return [*build_warnings(result, tasks), *arrange_in_rows(cards), *arrange_in_rows(forecast_cards)]


def draw_ablation(result: xr.Dataset) -> Rows:
    cards, tasks = [], gate.get_tasks(result)
    for task in tasks:
        rows_by_model = {row["model"]: row for row in gate.rank_models(result, task)}
        rows = [rows_by_model[level] for level in ABLATION_SEQUENCE if level in rows_by_model]
        cards.append(_plot_differences(_format_title(result, task), _describe_intervals(result), rows))
    note = "Choose the ablation preset to train the ablation levels between these two."
    if "pair" in result["model"].values:
        note = (
            "pair lacks the stimulus, uncertainty and refinement, which the later levels add in that order. "
            "no_pair has all three and no path between parcels, so compare it with pair_operator."
        )
    return [*build_warnings(result, tasks), *arrange_in_rows(cards), Note(note)]


def draw_calibration(result: xr.Dataset) -> Rows:
    cards, tasks = [], gate.get_tasks(result)
    for task in tasks:
        row = result[["coverage", "mean_uncertainty", "uncertainty_error_correlation"]].sel(
            task=task, model=MODEL
        )
        line = make_marked_line(100 * row["level"], 100 * row["coverage"], theme.MODEL)
        plot = make_plot(
            [make_reference_line([50, 100], [50, 100]), *line],
            "nominal coverage (%)",
            "observed coverage (%)",
            320,
        )
        caption = (
            "Calibrated intervals lie on the diagonal. "
            f"The 90% one covers {float(row['coverage'].sel(level=0.9)):.1%}. "
            f"The mean predicted SD is {float(row['mean_uncertainty']):.2f} training SDs, and it correlates "
            f"with the size of the error at r = {float(row['uncertainty_error_correlation']):.2f}."
        )
        cards.append(Card(_format_title(result, task), caption, [plot]))
    return [*build_warnings(result, tasks), *arrange_in_rows(cards)]
