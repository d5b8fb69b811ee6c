"""Plots as HoloViews objects, which users restyle and exports draw."""

import threading
from dataclasses import replace
from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh

from workbench.plotting.bokeh_style import AxesStyle
from workbench.plotting.elements import Layer, Plot
from workbench.plotting.view import Card, Note, Rows

OPTIONS_LOCK = threading.RLock()  # HoloViews numbers its option trees without a lock

if "matplotlib" not in hv.Store.renderers:  # otherwise the user has chosen a backend
    hv.Store.set_current_backend("bokeh")


def _convert_layer(layer: Layer) -> Any:
    element_type, columns = getattr(hv, layer.kind), layer.columns
    naming = {"label": layer.label, "group": layer.name or layer.kind}
    if layer.kind == "Image":
        element = hv.Image(columns["pixels"][::-1], ["x", "y"], "value", bounds=columns["bounds"], **naming)
    elif layer.kind == "Contours":
        names = ["x", "y", *list(columns)[2:]]
        paths = [dict(zip(names, path, strict=True)) for path in zip(*columns.values(), strict=True)]
        element = hv.Contours(paths, names[:2], names[2:], **naming)
    else:
        names, key_count = list(columns), element_type.param.kdims.bounds[0]
        element = element_type(
            columns, names[:key_count], names[key_count:], datatype=["dictionary"], **naming
        )
    return element.opts(backend="bokeh", axiswise=True, **layer.options)


def convert_plot(plot: Plot) -> hv.Overlay:
    """Return `plot` with its options set for HoloViews' Bokeh backend."""
    options = {"title": "", "hooks": [plot.style], "shared_axes": False, "legend_position": "top"}
    with OPTIONS_LOCK:
        overlay = hv.Overlay(list(map(_convert_layer, plot.layers)), group=plot.name)
        return overlay.opts(backend="bokeh", **{"padding": 0.04} | options | plot.options)


def convert_rows(rows: Rows) -> Rows:
    """Return `rows` with HoloViews objects as their cards' plots."""

    def convert_card(card: Card) -> Card:
        return replace(card, plots=list(map(convert_plot, card.plots)))

    return [row if isinstance(row, Note) else list(map(convert_card, row)) for row in rows]


def get_options(element: Any, backend: str = "bokeh") -> dict[str, Any]:
    """Return the options that were set on `element` itself."""
    options: dict[str, Any] = {}
    if element.id in hv.Store.custom_options(backend=backend):
        for group in ("plot", "style"):
            options |= hv.Store.lookup_options(backend, element, group, defaults=False).kwargs
    return options


def get_axes_style(plot: Any) -> AxesStyle:
    hooks = get_options(plot).get("hooks", [])
    return next((hook for hook in hooks if isinstance(hook, AxesStyle)), AxesStyle())
