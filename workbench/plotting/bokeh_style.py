"""The theme of a plot's Bokeh figure, whether a page or HoloViews has built it."""

from typing import Any, NamedTuple

from bokeh.models import ColorBar, Drag, HoverTool, NoOverlap, WheelZoomTool

from workbench.plotting import theme

# Bokeh lays a legend out as a grid, which a narrow plot cannot hold.
_WRAPPING_LEGEND_CSS = ".bk-grid {display: flex; flex-wrap: wrap; width: auto; gap: 0 10px !important}"
_LEGEND_STYLE = {
    "orientation": "horizontal",
    "location": "top_left",
    "click_policy": "hide",
    "padding": 2,
    "margin": 2,
    "glyph_width": 16,
    "label_standoff": 3,
    "label_text_font_size": "12px",
    "background_fill_alpha": 0,
    "border_line_alpha": 0,
}
_COLOUR_BAR_STYLE = {
    "width": 10,
    "padding": 4,
    "title_standoff": 5,
    "background_fill_alpha": 0,
    "title_text_font_style": "normal",
}


def make_colour_bar(colour_mapper: Any, label: str) -> ColorBar:
    return ColorBar(color_mapper=colour_mapper, title=theme.escape_tex(label), **_COLOUR_BAR_STYLE)


def _replace_colour_bars(rendered: Any) -> None:
    """Give each layer that asks for a colour bar its own. HoloViews draws only the first."""
    figure = rendered.state
    figure.right = [item for item in figure.right if not isinstance(item, ColorBar)]
    for layer in rendered.subplots.values():
        mappers = [mapper for name, mapper in layer.handles.items() if name.endswith("color_mapper")]
        if mappers and layer.colorbar:
            figure.add_layout(make_colour_bar(mappers[-1], layer.clabel), "right")


class AxesStyle(NamedTuple):
    """What HoloViews has no options for. It is the plot's Bokeh hook, and exports read its fields."""

    x_names: tuple[str, ...] = ()
    y_names: tuple[str, ...] = ()
    is_equal_aspect: bool = False
    has_integer_x: bool = False
    tools: tuple[str, ...] = ()  # the first drag tool is active, and `wheel_zoom`

    def _replace_tools(self, figure: Any) -> None:
        """Replace the tools that HoloViews collects from the layers, whose wheel zoom blocks scrolling."""
        figure.tools = [tool for tool in figure.tools if isinstance(tool, HoverTool)]
        figure.add_tools(*self.tools)
        wheel = next((tool for tool in figure.tools if isinstance(tool, WheelZoomTool)), None)
        figure.toolbar.active_drag = next((tool for tool in figure.tools if isinstance(tool, Drag)), None)
        figure.toolbar.active_scroll = wheel if "wheel_zoom" in self.tools else None

    def apply(self, figure: Any, has_grid: bool) -> None:
        theme.style_figure(figure)
        self._replace_tools(figure)
        figure.update(match_aspect=self.is_equal_aspect, output_backend="canvas")  # WebGL starts slowly
        if figure.sizing_mode == "fixed":
            figure.sizing_mode = None  # Bokeh would warn that only the frame has a size
        figure.title.text_font_size, figure.grid.visible = "13px", has_grid
        figure.xaxis.major_label_policy = NoOverlap(min_distance=2)
        figure.yaxis.major_label_policy = NoOverlap(min_distance=1)
        if self.has_integer_x:
            figure.xaxis.ticker.min_interval = 1
        for axis in figure.axis:
            axis.axis_label = theme.escape_tex(axis.axis_label or "")
            axis.major_label_overrides = {
                tick: theme.escape_tex(label) for tick, label in axis.major_label_overrides.items()
            }
            if hasattr(axis.formatter, "power_limit_high"):
                axis.formatter.power_limit_high = 8
        for legend in figure.legend:
            legend.update(stylesheets=[_WRAPPING_LEGEND_CSS], **_LEGEND_STYLE)

    def __call__(self, rendered: Any, _element: Any) -> None:
        self.apply(rendered.state, rendered.show_grid)
        _replace_colour_bars(rendered)
