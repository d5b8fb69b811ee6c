"""The plot of a sweep: each metric against the grid."""

import html
import json
from typing import Any

import numpy as np
import xarray as xr
from bokeh.embed import components
from bokeh.layouts import column as bokeh_column
from bokeh.layouts import row as bokeh_row
from bokeh.models import Div
from bokeh.resources import Resources

from workbench.core.grid import expand_grid, format_point
from workbench.core.settings import format_value
from workbench.io.output_file import SWEEP_PLOT_PREFIX, OutputFile
from workbench.plotting.elements import make_line, make_plot, make_points
from workbench.plotting.live_plot import LivePlot
from workbench.plotting.sections import load_notebook_extension
from workbench.plotting.theme import PALETTE, make_column
from workbench.plotting.view import Card, Note, Rows, View, arrange_in_rows, list_cards
from workbench.runs.sweep_results import describe_failures, get_metric_variables

_MARKERS = ("circle", "square", "triangle", "diamond")
_MAX_FAILURE_LINES = 10
_NO_METRICS_TEXT = "The study has no metrics, and its result has no scalar variables."
_CAPTION_TEXT = "Each dot is a fit, and lines join their means."


def _select_axes(sweep: xr.Dataset) -> tuple[str, str | None]:
    """Return the settings for the x axis and for colour. `seed` is used only if nothing else varies."""
    names = [name for name in json.loads(sweep.attrs["grid"]) if sweep.sizes[name] > 1]
    names = [name for name in names if name != "seed"] or names or list(map(str, sweep.dims))
    return names[0], names[1] if len(names) > 1 else None


def _plot_metric(
    values: xr.DataArray, labels: xr.DataArray, x_setting: str, colour_setting: str | None
) -> Card:
    x, layers = values[x_setting].values, []
    options: dict[str, Any] = {}
    if x.dtype.kind not in "iuf" or x_setting == "seed":
        x, options = np.arange(len(x)), {"x_names": [format_value(item) for item in x.tolist()]}
    else:
        options = {"logx": bool(x.min() > 0 and x.max() >= 50 * x.min())}
        options |= {"xticks": sorted(x.tolist())} if x.dtype.kind in "iu" and len(x) <= 12 else {}
    for index in range(values.sizes[colour_setting] if colour_setting else 1):
        group = {colour_setting: index} if colour_setting else {}
        y, point_labels = (
            array.isel(group).transpose(x_setting, ...).values.reshape(len(x), -1)
            for array in (values, labels)
        )
        colour, marker = PALETTE[index % len(PALETTE)], _MARKERS[index // len(PALETTE) % len(_MARKERS)]
        label = format_point({name: values[name][index].item() for name in group})
        style = {"alpha": 0.8, "marker": marker, "hover": {"point": point_labels.ravel(), "value": y.ravel()}}
        layers.append(make_points(np.repeat(x, y.shape[1]), y.ravel(), colour, label, 7, **style))
        if "x_names" not in options:
            order, mean = x.argsort(), np.ma.masked_invalid(y).mean(axis=1).filled(np.nan)
            layers.append(make_line(x[order], mean[order], colour, width=1, name=f"mean {label}".strip()))
    name = values.attrs["long_name"].replace("_", " ")
    return Card(name, "", [make_plot(layers, x_setting.replace("_", " "), name, 240, **options)])


def draw_sweep(sweep: xr.Dataset) -> Rows:
    """Return a plot of each metric, with a marker for each fit and a line through their means."""
    template = sweep["failure"]
    texts = [format_point(point) for point in expand_grid(json.loads(sweep.attrs["grid"]))]
    labels = template.copy(data=np.reshape(texts, template.shape))
    cards = [_plot_metric(values, labels, *_select_axes(sweep)) for values in get_metric_variables(sweep)]
    failures = [Note(line, "") for line in describe_failures(sweep)[:_MAX_FAILURE_LINES]]
    return [Note(_CAPTION_TEXT if cards else _NO_METRICS_TEXT), *arrange_in_rows(cards, 3), *failures]


SWEEP_SECTIONS = {"Sweep": View(draw_sweep)}


def build_sweep_view(sweep: xr.Dataset) -> Any:
    load_notebook_extension()
    return make_column(SWEEP_SECTIONS["Sweep"](sweep, is_live=False))


def _build_sweep_figures(sweep: xr.Dataset) -> Any:
    rows = [
        bokeh_row([LivePlot(card.plots[0]).figure for card in cards], sizing_mode="stretch_width")
        for row in draw_sweep(sweep)
        if (cards := list_cards([row]))
    ]
    return bokeh_column(*rows or [Div(text=_NO_METRICS_TEXT)], sizing_mode="stretch_width")


def save_sweep_plot(sweep: xr.Dataset, output: OutputFile) -> None:
    """Write the plots as one HTML file that needs no network."""
    # Bokeh's own file_html would also link to Panel's scripts, which only a server has.
    bokeh_script = "\n".join(Resources("inline", components=["bokeh"]).js_raw)
    script, plots = components(_build_sweep_figures(sweep))
    study_name = html.escape(sweep.attrs["study"])
    page = (
        f"{SWEEP_PLOT_PREFIX}{study_name}</title><script>{bokeh_script}</script>"
        f'<body style="font-family:sans-serif;margin:20px"><h2>A sweep of {study_name}</h2>'
        f"<p>{_CAPTION_TEXT}</p>{plots}{script}"
    )
    with output.write() as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
