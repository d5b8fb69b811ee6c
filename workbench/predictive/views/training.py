"""Training curves."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import xarray as xr

from workbench.plotting import theme
from workbench.plotting.elements import make_line, make_plot, make_reference_line
from workbench.plotting.view import Card, Rows

# By distance from the data, on every plot.
LEVEL_COLOURS = [theme.RED, theme.GREEN, theme.SKY, theme.PINK, theme.YELLOW]


def plot_curves(
    curves: xr.DataArray, x_label: str, y_label: str, colours: Iterable[str], **options: Any
) -> Any:
    """Plot one line for each entry of the first axis."""
    lines, (series_dim, x_dim) = [], curves.dims
    for index, (curve, colour) in enumerate(zip(curves, cycle(colours))):
        dash = (
            "dashed" if index == 1 and series_dim in ("rule", "detector") else "solid"
        )  # these often overlap
        lines.append(make_line(curve[x_dim], curve, colour, curve[series_dim].item(), line_dash=dash))
    return make_plot(lines, x_label, y_label, 245, has_integer_x=x_dim == "epoch", **options)


def _plot_validation_curve(curve: xr.DataArray, label: str, best_epoch: int) -> Any:
    layers = [make_line(curve["epoch"], curve, theme.MODEL), make_reference_line(x=best_epoch)]
    return make_plot(layers, "epoch", label, 245, has_integer_x=True)


def draw_training(result: xr.Dataset) -> Rows:
    angle, level_colours = result["angle"].T, LEVEL_COLOURS[1:]
    if "accuracy" in result:
        rule_colours = theme.MODEL, theme.BASELINE
        loss = plot_curves(result["training_loss"], "epoch", "cross-entropy (nats)", rule_colours)
        accuracy = plot_curves(100 * result["heldout_accuracy"], "epoch", "accuracy (%)", rule_colours)
        cards = [
            Card("Training loss", "The same network, start and batches, under two rules.", [loss]),
            Card("Held-out accuracy", "It is not used to choose the model.", [accuracy]),
        ]
    else:
        angle, level_colours = angle[::-1], LEVEL_COLOURS
        best_epoch = int(result["validation_error"].idxmin())
        energy = _plot_validation_curve(result["training_energy"], "F (nats per step)", best_epoch)
        error = _plot_validation_curve(
            result["validation_error"], "RMS error (SD of each channel)", best_epoch
        )
        cards = [
            Card("Free energy", "Weights and precisions both minimise it.", [energy]),
            Card("Validation error", "The dashed line marks the selected epoch.", [error]),
        ]
    angles = plot_curves(angle, "epoch", "angle (degrees)", level_colours, ylim=(0, None))
    caption = "For the weights into each layer. At 0° the two point the same way; at 90° they are unrelated."
    return [cards, [Card("Angle between the local update and backpropagation's", caption, [angles])]]
