"""The numbers that a view draws, as one table."""

from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd

from workbench.plotting.holoviews_plots import get_axes_style, get_options
from workbench.plotting.view import Card, Rows, list_cards

_DECORATIONS = ("markers", "labels", "decoration")  # the names of layers that repeat another's numbers
_LEADING_COLUMNS = ("panel", "series", "x_label", "y_label", "x", "y", "x_end", "y_end", "value")


def _select_drawn_pixels(pixels: pd.DataFrame, options: dict[str, Any], x_limits: Any) -> pd.DataFrame:
    """Return the `pixels` (x, y, value) that are within `x_limits` and are not transparent."""
    x, values = pixels.iloc[:, 0], pixels.iloc[:, 2]
    is_drawn = values.notna() & (None in x_limits or x.between(*x_limits))
    if isinstance(palette := options.get("cmap"), list) and palette[0][7:] == "00" and "clim" in options:
        is_drawn &= values > options["clim"][0]
    # Pixel centres are computed from the bounds, which leaves rounding errors in their last digits.
    decimals = 5 - int(np.log10(np.ptp(x) or 1)) + int(np.log10(max(x.nunique() / 100, 1)))
    return pixels[is_drawn].round({pixels.columns[0]: decimals, pixels.columns[1]: 9})


def _tabulate_element(element: Any, plot: Any) -> pd.DataFrame:
    options, style = get_options(plot), get_axes_style(plot)
    table = element.dframe().drop(columns="colour", errors="ignore")
    if isinstance(element, hv.Path | hv.Curve) and "x" in table:
        table = table[table["x"].notna()]  # separators between lines
    if isinstance(element, hv.Image):
        table = _select_drawn_pixels(table, get_options(element), options.get("xlim", (None,)))
    for axis, names in (("x", style.x_names), ("y", style.y_names)):
        if names and axis in table:
            positions = table.filter([axis, f"{axis}_end"]).mean(axis=1).round()
            table[f"{axis}_name"] = positions.map(dict(enumerate(names)))
    series = element.label or ("" if element.group == type(element).__name__ else element.group)
    labels = {f"{axis}_label": options[f"{axis}label"] for axis in "xy" if f"{axis}label" in options}
    if isinstance(element, hv.Image):  # repeated, they would be most of the file
        labels = {name: pd.Series(label, table.index[:1]) for name, label in labels.items()}
    return table.assign(series=series, **labels)


def _tabulate_card(card: Card) -> list[pd.DataFrame]:
    if (table := card.table if card.numbers is None else card.numbers) is not None:
        return [table]
    return [
        _tabulate_element(element, plot)
        for plot in card.plots
        for element in plot.traverse(specs=[hv.Dataset])
        if element.group not in _DECORATIONS and isinstance(element, hv.Element)
    ]


def _round_single_precision(table: pd.DataFrame) -> pd.DataFrame:
    """Keep float32 columns as objects, so that joining them to float64 ones adds no spurious digits."""
    return table.assign(
        **{
            name: pd.Series(list(column.values), table.index, object)
            for name, column in table.select_dtypes(np.float32).items()
        }
    )


def tabulate_rows(rows: Rows) -> pd.DataFrame:
    """Return one row for each point, bar, pixel or table row, with its panel and series."""
    tables = [
        _round_single_precision(table).assign(panel=card.full_title)
        for card in list_cards(rows)
        for table in _tabulate_card(card)
        if len(table)
    ]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["panel"])
    return table[list(dict.fromkeys([*(name for name in _LEADING_COLUMNS if name in table), *table]))]
