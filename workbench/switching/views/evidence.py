"""The held-out comparison with the baselines and the control, and the selection of the number of states."""

import xarray as xr

from workbench.plotting import theme
from workbench.plotting.elements import (
    make_marked_line,
    make_plot,
    make_points,
    make_reference_line,
    make_segments,
)
from workbench.plotting.view import Card, Rows
from workbench.switching.conclusions import compute_scores, get_gain_units

_COLOURS = {"model": theme.MODEL, "baseline": theme.BASELINE, "control": theme.GREY}


def _plot_gains(result: xr.Dataset) -> Card:
    scores = [score for score in compute_scores(result) if "gain" in score.metric]
    names, kinds, _, values, low, high = zip(*scores, strict=True)
    rows, colours = range(len(scores)), [_COLOURS[kind] for kind in kinds]
    layers = [
        make_segments(low, rows, high, rows, colours, 3, name="interval_95"),
        make_points(values, rows, colours, size=11, name="gain"),
    ]
    plot = make_plot(layers, f"gain ({get_gain_units(result)})", "", y_names=names)
    return Card("Held-out gain over one state", "With 95% intervals over blocks.", [plot])


def _plot_selection(result: xr.Dataset) -> Card:
    gain = result["validation_gain"]
    layers = [
        *make_marked_line(gain["candidate_states"], gain, theme.MODEL),
        make_reference_line(x=result.sizes["regime"]),
    ]
    plot = make_plot(layers, "states", f"validation gain ({get_gain_units(result)})", has_integer_x=True)
    return Card("Number of states", "The dashed line marks the choice: the fewest near the best.", [plot])


def draw_evidence(result: xr.Dataset) -> Rows:
    return [[_plot_gains(result), *([_plot_selection(result)] if "validation_gain" in result else [])]]
