import subprocess
import sys
from pathlib import Path

import holoviews as hv
import numpy as np
import pytest
from bokeh.core.properties import Array, Float
from bokeh.document import Document
from bokeh.model import DataModel
from bokeh.models import HoverTool, Title
from holoviews.core.util import dimension_sanitizer

from workbench.plotting import elements
from workbench.plotting.holoviews_plots import convert_plot
from workbench.plotting.live_plot import LivePlot
from workbench.plotting.tuning import tune_bokeh

STORED = Path(__file__).parents[1] / "stored" / "format1"
X = np.arange(6.0)
GAPS = np.array([np.nan, 1, 2, np.nan, np.nan, 4])
SCALE = elements.make_colour_scale(["red", "blue"], 0, 5)
ELEMENTS = {
    "line": lambda: elements.make_line(X, GAPS, "red", hover={"time (s)": -X}),
    "points": lambda: elements.make_points(X, -X, X, **SCALE),
    "lines": lambda: elements.make_lines([X, X[:3]], [GAPS, -X[:3]], ["red", "blue"], "lines", "ab"),
    "band": lambda: elements.make_band(X, -X, GAPS, "red"),
    "empty band": lambda: elements.make_band([], [], [], "red"),
    "segments": lambda: elements.make_segments(X, X + 1, X + 2, X + 3, "red"),
    "rectangles": lambda: elements.make_rectangles(X, X, 2, -X, ["red", "blue"] * 3),
    "labels": lambda: elements.make_labels([0, 1], [2, 3], ["a", "b"]),
    "reference": lambda: elements.make_reference_line(y=[1, 2]),
    "image": lambda: elements.make_image(GAPS.reshape(2, 3), (10, 16), 4, **SCALE),
}


def render_both(plot):
    """Return the figures of LivePlot and of HoloViews."""
    return LivePlot(plot).figure, hv.renderer("bokeh").get_plot(convert_plot(plot), doc=Document()).state


def describe_glyph(glyph):
    """Return the glyph's visible properties, with the range and colours of a colour mapper."""
    description = {"type": type(glyph)}
    for name, value in glyph.properties_with_values().items():
        if mapper := value if name == "color_mapper" else getattr(value, "transform", None) or None:
            value = [getattr(mapper, key, None) for key in ("low", "high", "palette")]
        if name != "tags" and not name.startswith("hatch"):
            description[name] = value
    return description | ({"line_color": None} if description.get("line_alpha") == 0 else {})


@pytest.mark.parametrize("name", ELEMENTS)
def test_a_layer_has_the_glyph_and_columns_that_holoviews_gives_it(name):
    figures = render_both(elements.make_plot([ELEMENTS[name]()], "x", "y"))
    actual, expected = (figure.renderers[0] for figure in figures)
    assert describe_glyph(actual.glyph) == describe_glyph(expected.glyph)
    for key in expected.data_source.data.keys() - {"colour", dimension_sanitizer("time (s)")}:
        np.testing.assert_equal(list(actual.data_source.data[key]), list(expected.data_source.data[key]))


def test_a_tooltip_names_a_column_whose_name_has_spaces():
    for figure in render_both(elements.make_plot([ELEMENTS["line"]()], "x", "y")):
        ((label, field),) = figure.select_one({"type": HoverTool}).tooltips
        assert label == "time (s)"
        np.testing.assert_equal(figure.renderers[0].data_source.data[field[2:-1]], -X)


@pytest.mark.parametrize(
    "options",
    [
        {"logx": True, "xticks": [1, 2, 4], "xlim": (1, 4), "ylim": (0, 9)},
        {"x_names": "abc", "y_names": "de", "xrotation": 45, "xaxis": "top"},
        {"yaxis": None, "frame_width": 200, "xlim": (1, 4), "ylim": (0, 9), "invert_yaxis": True},
    ],
)
def test_axes_and_legends_are_those_of_holoviews(options):
    def describe_figure(figure):
        names = "visible", "axis_label", "major_label_overrides", "major_label_orientation"
        return (
            [
                (type(a), getattr(a.ticker, "ticks", None), *(getattr(a, n) for n in names))
                for a in figure.axis
            ],
            [(r.start, r.end) for r in (figure.x_range, figure.y_range)],
            [type(item) for item in figure.above],
            [(item.label.value, len(item.renderers)) for item in figure.legend.items],
            [figure.frame_width, figure.frame_height, figure.height, figure.sizing_mode],
        )

    layers = [elements.make_line(X + 1, X, "red", "a"), elements.make_points(X + 1, X, "blue", "b")]
    actual, expected = map(describe_figure, render_both(elements.make_plot(layers, "x", "y", **options)))
    assert actual == expected


_SERIALISE_TWICE = """
import json, re, sys
from bokeh.document import Document
from bokeh.themes import built_in_themes
import workbench as wb
from workbench.plotting.tuning import tune_bokeh

def serialise():
    document = Document(theme=built_in_themes["dark_minimal"])
    document.add_root(wb.view(sys.argv[1]).get_root(document))
    ids = {}
    text = json.dumps(document.to_json(deferred=False), sort_keys=True)
    text = re.sub(r"(p|Column)\\d{4,}", lambda match: str(ids.setdefault(match[0], len(ids))), text)
    return text, len(document.models)

expected = serialise()
tune_bokeh()
assert expected[1] > 100 and serialise() == expected
"""


def test_tuning_does_not_change_a_serialised_view():
    subprocess.run([sys.executable, "-c", _SERIALISE_TWICE, STORED / "planning.nc"], check=True)


def test_a_plugins_model_may_have_an_array_as_a_default():
    class Samples(DataModel):
        values = Array(Float, default=X)

    tune_bokeh()
    np.testing.assert_equal(Samples().values, X)


def test_cached_defaults_keep_themes_and_lists_apart():
    tune_bokeh()
    plain, themed = Title(), Title()
    assert plain.align == themed.align == "left"
    themed.apply_theme({"align": "right"})
    themed.tags.append(1)
    assert (plain.align, themed.align, plain.tags, themed.tags) == ("left", "right", [], [1])
