"""A sweep of two settings."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from bokeh.events import Tap
from bokeh.palettes import Viridis256

from workbench.bci.settings import Settings
from workbench.plotting import theme
from workbench.plotting.elements import make_colour_scale, make_plot, make_rectangles, split_corners
from workbench.plotting.view import Card, Rows, View

_METRICS = {
    "success_rate": ("Success", "success rate"),
    "innovation_cosine": ("Innovation alignment", "cosine with e · role"),
    "predictor_error": ("Predictor's error", "RMS error (a.u.)"),
}


def _get_grid(sweep: xr.Dataset) -> dict[str, np.ndarray]:
    return {str(name): sweep[name].values for name in sweep["diverged"].dims}


def draw_sweep(sweep: xr.Dataset, *, settings: Mapping[str, Any] | None = None) -> Rows:
    """Return heat maps of the last day's metrics. The cell that has the values of `settings` is outlined."""
    (x_name, x_values), (y_name, y_values) = _get_grid(sweep).items()
    x, y = np.indices(sweep["diverged"].shape).reshape(2, -1)
    corners = np.array([x - 0.5, y - 0.5, x + 0.5, y + 0.5])
    hover = {"across": x_values[x], "up": y_values[y]}
    is_current = (hover["across"] == (settings or {}).get(x_name)) & (
        hover["up"] == (settings or {}).get(y_name)
    )
    outline = {"fill_alpha": 0, "line_alpha": 1, "line_width": 3, "name": "selected"}
    axes: dict[str, Any] = {
        "xrotation": 45,
        "show_grid": False,
        "invert_yaxis": False,
        "tools": ["save"],
    }
    axes |= {"x_names": [f"{v:g}" for v in x_values], "y_names": [f"{v:g}" for v in y_values]}
    x_label, y_label = (Settings.get_parameters()[name].label for name in (x_name, y_name))
    cards = []
    for metric, (title, label) in _METRICS.items():
        values = sweep[metric].values[..., -1].ravel()
        scale = make_colour_scale(Viridis256, 0, 1, label, clipping_colors={"NaN": theme.GREY})
        tooltip = hover | {"value": values, "diverged": sweep["diverged"].values.ravel()}
        layers = [
            make_rectangles(*split_corners(corners), values, name=metric, hover=tooltip, **scale),
            make_rectangles(*split_corners(corners[:, is_current]), theme.RED, **outline),
        ]
        cards.append(
            Card(title, "", [make_plot(layers, x_label, y_label, 330, name=f"{metric}_map", **axes)])
        )
    return [cards]


def _attach_taps(on_select: Callable[..., object], pane: Any) -> None:
    def handle_tap(event: Any) -> None:
        cell = [
            (name, values, round(position))
            for (name, values), position in zip(
                _get_grid(pane.result).items(), (event.x, event.y), strict=True
            )
        ]
        if all(0 <= index < len(values) for _, values, index in cell):
            on_select(**{name: values[index].item() for name, values, index in cell})

    for plot in pane.plots:
        plot.figure.on_event(Tap, handle_tap)


def make_sweep_view(on_select: Callable[..., object]) -> View:
    """Return the view of `bci.sweep`'s output. `on_select` receives the settings of a clicked cell."""
    return View(draw_sweep, attach=partial(_attach_taps, on_select))
