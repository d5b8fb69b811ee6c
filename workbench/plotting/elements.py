"""The layers and plots from which every view is built.

A layer's `kind` names a HoloViews element, and all options are those of HoloViews' Bokeh backend. Text is
stored unescaped.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.plotting import theme
from workbench.plotting.bokeh_style import AxesStyle

_MAX_TICK_LENGTH = 32
_CORNERS = ["x", "y", "x_end", "y_end"]


@dataclass(frozen=True, eq=False)
class Layer:
    kind: str
    columns: dict[str, Any]
    options: dict[str, Any]
    name: str = ""  # identifies it in exported tables and in `Frames`
    label: str = ""  # its legend entry


@dataclass(frozen=True, eq=False)
class Plot:
    layers: list[Layer]
    options: dict[str, Any]
    style: AxesStyle
    name: str


def _make_layer(
    kind: str,
    columns: dict[str, Any],
    label: object = "",
    name: str = "",
    hover: dict[str, Any] | None = None,
    **options: Any,
) -> Layer:
    """Return a layer of `columns`. A `color` array is per row, and `hover` adds columns to a tooltip."""
    columns = columns | (hover or {})
    if not isinstance(options.get("color", ""), str):
        key = "value" if "cmap" in options else "colour"
        columns[key], options["color"] = options["color"], key
    if hover:
        options |= {"tools": ["hover"], "hover_tooltips": [(key, f"@{{{key}}}") for key in hover]}
    arrays = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
    return Layer(kind, dict(zip(columns, map(np.array, arrays), strict=True)), options, name, str(label))


def split_xy(values: Any) -> tuple[Any, Any]:
    x, y = values
    return x, y


def split_corners(values: Any) -> tuple[Any, Any, Any, Any]:
    x, y, x_end, y_end = values
    return x, y, x_end, y_end


def make_line(x: Any, y: Any, colour: str, label: object = "", width: float = 2, **options: Any) -> Layer:
    """Return a line, which breaks at NaN."""
    return _make_layer("Curve", {"x": x, "y": y}, label, color=colour, line_width=width, **options)


def make_points(x: Any, y: Any, colour: Any, label: object = "", size: float = 6, **options: Any) -> Layer:
    return _make_layer("Scatter", {"x": x, "y": y}, label, color=colour, size=size, **options)


def make_marked_line(x: Any, y: Any, colour: str, label: object = "") -> list[Layer]:
    """Return a line and a marker at each of its points."""
    return [make_line(x, y, colour, label), make_points(x, y, colour, size=5, name="markers")]


def make_legend_entries(colours: Mapping[str, str]) -> list[Layer]:
    """Return an invisible layer for each label, for the legend of a layer that has many colours."""
    return [
        make_points(np.nan, np.nan, colour, label, 8, name="decoration") for label, colour in colours.items()
    ]


def join_lines(lines: Any) -> np.ndarray:
    """Return `lines` (..., line, step) as one line each, with NaN between them."""
    lines = np.asarray(lines, np.result_type(lines, np.float32))
    padded = np.concatenate([lines, np.full((*lines.shape[:-1], 1), np.nan, lines.dtype)], axis=-1)
    return padded.reshape(*lines.shape[:-2], -1)


def make_lines(
    xs: Iterable[Any],
    ys: Iterable[Any],
    colours: Iterable[str],
    name: str,
    names: Iterable[object] | None = None,
    **options: Any,
) -> Layer:
    """Return many lines as one layer, which renders much faster. `names` appear in a tooltip."""
    columns: dict[str, Any] = {"xs": list(map(np.asarray, xs)), "ys": list(map(np.asarray, ys))}
    columns["colour"] = list(colours)
    if names is not None:
        columns["line"] = list(map(str, names))
        options |= {"tools": ["hover"], "hover_tooltips": [("", "@line")]}
    line_count = min(map(len, columns.values()))
    columns = {key: column[:line_count] for key, column in columns.items()}
    return Layer("Contours", columns, {"color": "colour", "show_legend": False} | options, name)


def make_band(x: Any, low: Any, high: Any, colour: str, alpha: float = 0.2, **options: Any) -> Layer:
    columns, options = {"x": x, "y": low, "y_end": high}, {"name": "band"} | options
    return _make_layer("Area", columns, color=colour, alpha=alpha, line_alpha=0, **options)


def make_segments(
    x: Any, y: Any, x_end: Any, y_end: Any, colour: Any, width: float = 2, **options: Any
) -> Layer:
    columns = dict(zip(_CORNERS, (x, y, x_end, y_end), strict=True))
    return _make_layer("Segments", columns, color=colour, line_width=width, **options)


def make_rectangles(x: Any, y: Any, x_end: Any, y_end: Any, colour: Any, **options: Any) -> Layer:
    columns = dict(zip(_CORNERS, (x, y, x_end, y_end), strict=True))
    options |= {"line_color": colour} if options.setdefault("line_alpha", 0) else {}
    return _make_layer("Rectangles", columns, color=colour, **options)


def make_bars(x: Any, heights: Any, colour: Any, **options: Any) -> Layer:
    return make_rectangles(
        np.subtract(x, 0.4), 0, np.add(x, 0.4), heights, colour, **{"name": "bars"} | options
    )


def make_horizontal_bars(lengths: Any, colour: Any, thickness: float = 0.6, **options: Any) -> Layer:
    """Return a bar at each of y = 0, 1, 2 and so on."""
    y = np.arange(len(lengths))
    return make_rectangles(
        0, y - thickness / 2, lengths, y + thickness / 2, colour, **{"name": "bars"} | options
    )


def make_labels(x: Any, y: Any, texts: Any, colour: str = theme.GREY, **options: Any) -> Layer:
    options = {"text_color": colour, "text_font_size": "12px", "name": "labels"} | options
    return _make_layer("Labels", {"x": x, "y": y, "text": np.array(texts, object)}, **options)


def make_reference_line(x: Any = None, y: Any = None, **options: Any) -> Layer:
    """Return dashed lines: vertical at `x`, horizontal at `y`, or through the points if both are given."""
    style: dict[str, Any] = {"color": theme.GREY, "line_dash": "dashed", "line_width": 1, "name": "reference"}
    style |= options
    if x is not None and y is not None:
        return _make_layer("Curve", {"x": x, "y": y}, **style)
    kind, axis, positions = ("VLines", "x", x) if y is None else ("HLines", "y", y)
    return _make_layer(kind, {axis: np.asarray(positions, float)}, **style)


def make_colour_scale(
    palette: Sequence[str], low: float, high: float, label: str | None = None, **options: Any
) -> dict[str, Any]:
    """Return the options that map a layer's values to colours. With a `label`, it gets a colour bar."""
    bar = {} if label is None else {"colorbar": True, "clabel": label}
    return {"cmap": list(palette), "clim": (float(low), float(high))} | bar | options


def make_image(
    values: np.ndarray,
    x_range: Sequence[float] | None = None,
    first_row: int = 0,
    name: str = "image",
    **options: Any,
) -> Layer:
    """Return `values` (row, column) with its rows at y = `first_row` onwards. NaN is transparent.

    `x_range` holds the outer edges of the columns, which by default are centred on x = 0, 1, 2 and so on.
    """
    left, right = (-0.5, values.shape[1] - 0.5) if x_range is None else x_range
    bounds = float(left), first_row - 0.5, float(right), first_row + len(values) - 0.5
    values = values.astype(np.float32) if values.dtype == float else values
    return Layer("Image", {"pixels": values, "bounds": bounds}, options, name)


def build_ticks(names: Sequence[Any] | np.ndarray, limit: int = 12) -> list[tuple[int, str]]:
    """Return at most `limit` evenly spaced (index, label) ticks.

    Long labels lose the words with which all of them start, and then their middle.
    """
    labels = {index: str(names[index]) for index in range(0, len(names), -(-len(names) // limit) or 1)}
    if max(map(len, labels.values()), default=0) > _MAX_TICK_LENGTH:
        prefix = re.sub(r"[^\W_]*$", "", os.path.commonprefix(list(labels.values())))  # noqa: RUF071
        labels = {index: label.removeprefix(prefix) for index, label in labels.items()}
    return [
        (index, label if len(label) <= _MAX_TICK_LENGTH else f"{label[:12]}…{label[13 - _MAX_TICK_LENGTH :]}")
        for index, label in labels.items()
    ]


def make_plot(
    layers: Iterable[Layer], x_label: str, y_label: str, height: int = theme.HEIGHT, /, **options: Any
) -> Plot:
    """Return `layers` on labelled axes. `options` are HoloViews' own, a `name`, and those of `AxesStyle`.

    `x_names` and `y_names` name the positions 0, 1, 2 and so on; named rows run downwards. With the option
    `frame_width`, the plot area has a fixed size, and `height` is its height.
    """
    name, tools = options.pop("name", "Overlay"), options.pop("tools", theme.TOOLS)
    x_names, y_names = options.pop("x_names", ()), options.pop("y_names", ())
    is_equal_aspect, has_integer_x = (
        options.pop("is_equal_aspect", False),
        options.pop("has_integer_x", False),
    )
    defaults: dict[str, Any] = {"frame_height": height}
    if "frame_width" not in options:
        defaults = {"height": height, "responsive": True}
    if len(x_names):
        defaults |= {"xticks": build_ticks(x_names), "xlim": (-0.5, len(x_names) - 0.5)}
    if len(y_names):
        defaults |= {"yticks": build_ticks(y_names, max(height // 18, 1)), "ylim": (-0.5, len(y_names) - 0.5)}
        defaults["invert_yaxis"] = True
    style = AxesStyle(
        tuple(map(str, x_names)), tuple(map(str, y_names)), is_equal_aspect, has_integer_x, tuple(tools)
    )
    defaults |= {"xlabel": x_label, "ylabel": y_label, "show_grid": True}
    return Plot(list(layers), defaults | options, style, name)
