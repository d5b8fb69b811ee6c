"""The columns from which Bokeh draws a layer."""

from typing import Any

import numpy as np

from workbench.plotting.elements import Layer


def _convert_band(columns: dict[str, Any]) -> dict[str, Any]:
    """Return the outline of each run of finite values, with NaN between them."""
    x, low, high = values = np.array([columns[name] for name in ("x", "y", "y_end")], float)
    edges = np.flatnonzero(np.diff(np.isfinite(values).all(axis=0), prepend=False, append=False))
    runs = [slice(*run) for run in edges.reshape(-1, 2)]

    def join_outlines(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
        parts = (part for run in runs for part in ([np.nan], forward[run], backward[run][::-1]))
        return np.concatenate([[], *parts])[1:]

    return {"x": join_outlines(x, x), "y": join_outlines(high, low)}


def _convert_rectangles(columns: dict[str, Any]) -> dict[str, Any]:
    x, y, x_end, y_end = map(columns.pop, ("x", "y", "x_end", "y_end"))
    columns |= {"left": np.minimum(x, x_end), "right": np.maximum(x, x_end)}
    return columns | {"bottom": np.minimum(y, y_end), "top": np.maximum(y, y_end)}


def _convert_image(columns: dict[str, Any]) -> dict[str, Any]:
    pixels, (left, bottom, right, top) = columns["pixels"], columns["bounds"]
    pixels = pixels.astype(np.int8 if pixels.dtype == bool else pixels.dtype)
    return {"image": [pixels], "x": [left], "y": [bottom], "dw": [right - left], "dh": [top - bottom]}


_CONVERTERS = {"Area": _convert_band, "Rectangles": _convert_rectangles, "Image": _convert_image}


def build_columns(layer: Layer) -> dict[str, Any]:
    """Return the columns of the layer's data source. Colours that vary by row are in `color`."""
    columns = _CONVERTERS.get(layer.kind, dict)(dict(layer.columns))
    if (name := layer.options.get("color")) == "colour":
        columns["color"] = list(map(str, columns.pop(name)))
    elif name == "value":  # a tooltip may show it
        columns["color"] = columns[name] if "hover_tooltips" in layer.options else columns.pop(name)
    return columns
