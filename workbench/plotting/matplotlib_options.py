"""The translation of a HoloViews object's Bokeh options into matplotlib's."""

from typing import Any

import holoviews as hv
import holoviews.plotting.mpl
from matplotlib.colors import ListedColormap

from workbench.plotting.holoviews_plots import OPTIONS_LOCK, get_options

POINTS_PER_PIXEL = 0.5
_MARKERS = {"circle": "o", "square": "s", "triangle": "^", "diamond": "D", "star": "*", "dash": "_"}
_RENAMED = {
    "line_dash": "linestyle",
    "line_color": "edgecolor",
    "fill_color": "facecolor",
    "text_color": "color",
    "text_align": "horizontalalignment",
}
# These have the same name in both backends, and another meaning.
_BOKEH_ONLY = (
    "hooks",
    "colorbar_opts",
    "legend_position",
    "legend_opts",
    "size",
    "width",
    "height",
    "aspect",
)


def _translate_options(element: Any) -> dict[str, Any]:
    given = get_options(element)
    options = {_RENAMED.get(name, name): value for name, value in given.items() if name not in _BOKEH_ONLY}
    if isinstance(width := given.get("line_width"), int | float):
        options["linewidth"] = POINTS_PER_PIXEL * width
    if isinstance(size := given.get("size"), int | float):
        options |= {"s": (POINTS_PER_PIXEL * size) ** 2} | (
            {} if "linewidth" in options else {"linewidth": 0}
        )
    if given.get("line_alpha") == 0:
        options["linewidth"] = 0
    if given.get("fill_alpha") == 0:
        options |= {"edgecolors" if "size" in given else "edgecolor": options.pop("color", None)}
        options["facecolors" if "size" in given else "facecolor"] = "none"
    if isinstance(marker := given.get("marker"), str):
        options["marker"] = _MARKERS.get(marker, "o")
    if isinstance(palette := given.get("cmap"), list):
        options["cmap"] = ListedColormap(palette)
    if isinstance(element, hv.Labels):
        options["size"] = POINTS_PER_PIXEL * 12
    groups = hv.Store.options(backend="matplotlib")[type(element).__name__].groups.values()
    return {name: value for name, value in options.items() if any(name in g.allowed_keywords for g in groups)}


def add_matplotlib_options(plot: Any, **overrides: Any) -> Any:
    """Return a copy of `plot` that looks the same in matplotlib. Its own matplotlib options are kept."""

    def translate(element: Any) -> Any:
        if isinstance(element, hv.VLines | hv.HLines):  # HoloViews would relabel the figure's first axes
            line_type = hv.VLine if isinstance(element, hv.VLines) else hv.HLine
            options = _translate_options(element) | {"apply_ranges": True}
            return hv.Overlay(
                [
                    line_type(position).opts(backend="matplotlib", **options)
                    for position in element.dimension_values(0).tolist()
                ]
            )
        groups = hv.Store.options(backend="matplotlib")[type(element).__name__].groups
        options = _translate_options(element) | get_options(element, "matplotlib")
        options |= {
            name: value for name, value in overrides.items() if name in groups["plot"].allowed_keywords
        }
        return element.opts({type(element).__name__: options}, backend="matplotlib", clone=True)

    with OPTIONS_LOCK:
        return plot.map(translate, [hv.Element, hv.Overlay, hv.NdOverlay])
