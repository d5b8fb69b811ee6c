"""A plot as a Bokeh figure without data. HoloViews' renderer would take ten times as long."""

import math
from typing import Any

from bokeh import models
from bokeh.core.properties import field, value
from bokeh.plotting import figure as make_figure

from workbench.plotting.bokeh_style import make_colour_bar
from workbench.plotting.elements import Layer, Plot

# For each kind of layer: the glyph, and the properties that differ from its defaults.
_GLYPHS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Curve": (models.Line, {}),
    "Scatter": (models.Scatter, {}),
    "Contours": (models.MultiLine, {}),
    "Area": (models.Patch, {}),
    "Segments": (models.Segment, {"x0": "x", "y0": "y", "x1": "x_end", "y1": "y_end"}),
    "Rectangles": (models.Quad, {}),
    "Labels": (models.Text, {"text_align": "center", "text_baseline": "middle"}),
    "VLines": (models.VSpan, {}),
    "HLines": (models.HSpan, {}),
    "Image": (models.Image, {}),
}
# These options of a layer are not properties of its glyph.
_COLOUR_OPTIONS = {"color", "alpha", "cmap", "clim", "logz", "clipping_colors", "colorbar", "clabel"}
_OTHER_OPTIONS = {"tools", "hover_tooltips", "show_legend", "interpolation"}


def _build_colour_mapper(options: dict[str, Any]) -> Any:
    mapper_type = models.LogColorMapper if options.get("logz") else models.LinearColorMapper
    return mapper_type(options["cmap"], nan_color=options.get("clipping_colors", {}).get("NaN", "#00000000"))


def _build_glyph(layer: Layer, colour_mapper: Any) -> Any:
    options, (glyph_type, properties) = layer.options, _GLYPHS[layer.kind]
    if options.get("interpolation") == "steps-mid":
        glyph_type, properties = models.Step, {"mode": "center"}
    if (colour := options.get("color")) in ("colour", "value"):
        colour = field("color", colour_mapper) if colour_mapper else field("color")
    shared = {"color_mapper": colour_mapper}
    for part in ("line", "fill"):
        shared |= {f"{part}_color": colour, f"{part}_alpha": options.get("alpha")}
    properties = properties | {k: v for k, v in shared.items() if v is not None and hasattr(glyph_type, k)}
    own = {name: option for name, option in options.items() if name not in _COLOUR_OPTIONS | _OTHER_OPTIONS}
    return glyph_type(**properties | own)


def _add_layer(figure: Any, layer: Layer) -> tuple[Any, Any]:
    """Return the layer's renderer, and its colour mapper or None."""
    options = layer.options
    colour_mapper = _build_colour_mapper(options) if "cmap" in options else None
    source = models.ColumnDataSource(name=layer.name or layer.label)
    # The browser would create a view of each further glyph.
    unused_glyphs = dict.fromkeys(["selection_glyph", "nonselection_glyph", "muted_glyph"])
    renderer = models.GlyphRenderer(
        data_source=source, glyph=_build_glyph(layer, colour_mapper), **unused_glyphs
    )
    if options.get("colorbar"):
        figure.add_layout(make_colour_bar(colour_mapper, options["clabel"]), "right")
    return renderer, colour_mapper


def _add_legend(figure: Any, layers: list[Layer]) -> None:
    """Add one entry for each label."""
    entries: dict[str, list[Any]] = {}
    for layer, renderer in zip(layers, figure.renderers, strict=True):
        if layer.label:
            entries.setdefault(layer.label, []).append(renderer)
    if items := [models.LegendItem(label=value(label), renderers=entries[label]) for label in entries]:
        figure.add_layout(models.Legend(items=items), "above")


def _add_tooltips(figure: Any, layers: list[Layer]) -> None:
    """Add one hover tool for each distinct tooltip."""
    tooltips: dict[tuple[Any, ...], list[Any]] = {}
    for layer, renderer in zip(layers, figure.renderers, strict=True):
        if rows := layer.options.get("hover_tooltips"):
            tooltips.setdefault(tuple(rows), []).append(renderer)
    figure.tools = [models.HoverTool(tooltips=list(rows), renderers=tooltips[rows]) for rows in tooltips]


def _set_ticks(axis: Any, ticks: Any) -> None:
    """`ticks` is a count, a list of positions, or a list of (position, label)."""
    if isinstance(ticks, int):
        axis.ticker = models.BasicTicker(desired_num_ticks=ticks)
    elif isinstance(ticks[0], tuple):
        labels = {float(position): str(label) for position, label in ticks}
        axis.update(ticker=models.FixedTicker(ticks=list(labels)), major_label_overrides=labels)
    else:
        axis.ticker = models.FixedTicker(ticks=ticks)


def _make_range(limits: Any, is_inverted: bool) -> Any:
    """Return a fixed range, or one that the browser fits to the data where a limit is None."""
    bounds = dict(zip(("start", "end")[:: -1 if is_inverted else 1], limits, strict=True))
    if None not in limits:
        return models.Range1d(**bounds)
    return models.DataRange1d(flipped=is_inverted, **{side: v for side, v in bounds.items() if v is not None})


def _build_axes(options: dict[str, Any], x_range: Any) -> Any:
    size = {name: options.get(name) for name in ("height", "frame_width", "frame_height")}
    figure = make_figure(
        x_range=x_range or _make_range(options.get("xlim", (None, None)), False),
        y_range=_make_range(options.get("ylim", (None, None)), options.get("invert_yaxis", False)),
        x_axis_type="log" if options.get("logx") else "linear",
        y_axis_type="log" if options.get("logy") else "linear",
        x_axis_location="above" if options.get("xaxis") == "top" else "below",
        sizing_mode="stretch_width" if options.get("responsive") else None,
        tools=[],  # the plot's style adds them
        width=None,
        min_border=10,
        **size,
    )
    for name, axis in zip("xy", figure.axis, strict=True):
        axis.visible = options.get(f"{name}axis", True) is not None
        if ticks := options.get(f"{name}ticks"):
            _set_ticks(axis, ticks)
        if degrees := options.get(f"{name}rotation"):
            axis.major_label_orientation = math.radians(degrees)
    return figure


def build_figure(plot: Plot, x_range: Any = None) -> tuple[Any, list[tuple[Any, Any]]]:
    """Return the figure, and each layer's data source with its colour mapper or None."""
    figure = _build_axes(plot.options, x_range)
    parts = [_add_layer(figure, layer) for layer in plot.layers]
    # If it were syncable, the browser would send its size after every layout.
    figure.update(name=plot.name, syncable=False, renderers=[renderer for renderer, _ in parts])
    _add_legend(figure, plot.layers)
    _add_tooltips(figure, plot.layers)
    plot.style.apply(figure, plot.options["show_grid"])
    return figure, [(renderer.data_source, colour_mapper) for renderer, colour_mapper in parts]
