"""Single cells: dendrite against soma, and how each cell's instruction follows its role."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.bci.views.shared import COLOURS, format_label
from workbench.plotting import theme
from workbench.plotting.elements import make_bars, make_plot, make_points
from workbench.plotting.view import Card, Control, Frames, Rows, View, make_index_control

_MAX_SELECTABLE_CELLS = 300
_TRENDS = (("fell", -1, theme.GREEN, "circle"), ("rose", 1, theme.PINK, "triangle"))


def _plot_samples(result: xr.Dataset, cell: int) -> list[Card]:
    cards, change = [], np.sign(result["sample_error_change"].values)
    for name, label, title, caption in (
        ("dendrite", "dendrite (a.u.)", "Dendrite against soma", "One cell, on the last day."),
        ("residual", "residual (z)", "Residual against soma", "What lies off the straight line."),
    ):
        layers, columns = [], {}
        for trend, sign, colour, marker in _TRENDS:
            x, y = (
                result[f"sample_{key}"]
                .values[change == sign, :_MAX_SELECTABLE_CELLS]
                .T.astype(np.float32, order="C")
                for key in ("soma", name)
            )
            columns[f"{name}_{trend}"] = {"x": x, "y": y}
            layers.append(
                make_points(
                    x[cell],
                    y[cell],
                    colour,
                    f"error {trend}",
                    marker=marker,
                    alpha=0.7,
                    name=f"{name}_{trend}",
                )
            )
        cards.append(
            Card(
                title,
                caption,
                [make_plot(layers, "soma (a.u.)", label, 260)],
                Frames(("cell",), columns, format_label(result["cell"].values[cell])),
            )
        )
    return cards


def _make_cell_bars(result: xr.Dataset, values: np.ndarray, name: str) -> list[Any]:
    layers = []
    for index, (population, colour) in enumerate(COLOURS.items()):
        if len(cells := np.flatnonzero(result["cell_population"].values == population)):
            options = {"label": format_label(population), "hover": {"cell": result["cell"].values[cells]}}
            layers.append(make_bars(cells + 1, values[cells], colour, name=f"{name}_{index}", **options))
    return layers


def draw_cells(result: xr.Dataset, cell: int) -> Rows:
    bars = _make_cell_bars(result, result["cell_contrast"].values, "contrast")
    plot = make_plot(bars, "cell", "error contrast (z)", 240, has_integer_x=True)
    cards = [Card("Error contrast", "The residual after error falls, minus after it rises.", [plot])]
    if "role" in result:
        number = np.arange(1, result.sizes["cell"] + 1)
        roles = make_points(number, result["role"], theme.MODEL, "true role", 7, marker="diamond")
        layers = [*_make_cell_bars(result, result["A"].values[:, 0], "weight"), roles]
        plot = make_plot(layers, "cell", "weight (a.u.)", 240, has_integer_x=True)
        cards.append(Card("Vectorizer and roles", "Bars are A's error weights after training.", [plot]))
    return [_plot_samples(result, cell), cards]


def _list_controls(result: xr.Dataset) -> list[Control]:
    return [make_index_control("cell", "Cell", result["cell"].values[:_MAX_SELECTABLE_CELLS])]


CELLS = View(draw_cells, _list_controls)
