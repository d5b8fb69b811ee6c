"""The spike raster at the end of the recording, with predicted probabilities and surprise."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from bokeh.palettes import interp_palette

from workbench.plotting import theme
from workbench.plotting.elements import make_colour_scale, make_image, make_plot, make_segments
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Rows, View
from workbench.spikes.views.channels import format_channel_label, select_most_active

_CAPTION = (
    "The end of the recording; drag to go back. Blue is the probability of a spike, given the bins before. "
    "Each mark is a spike: yellow if it was expected, red if it was a surprise. Below are the bits that each "
    "bin cost, over all channels."
)
_MAX_CHANNELS, _MAX_MARKS = 64, 20_000
_PROBABILITY_SCALE = make_colour_scale(
    theme.make_opacity_palette(theme.MODEL, 2), 1e-3, 1, "probability of a spike", logz=True
)
_SURPRISE_SCALE = make_colour_scale(
    interp_palette([theme.YELLOW, theme.ORANGE, theme.RED, "#b0002a"], 32), 0, 8, "surprise of a spike (bits)"
)
_TOOLS = {"tools": ["xpan", "xwheel_zoom", "reset", "save"]}


def draw_raster(result: xr.Dataset, time_range: Any = None, *, margin: float = 1) -> Rows:
    """Show a few spikes per channel by default. `margin` more windows on each side are sent, to pan to."""
    channels, time = select_most_active(result, _MAX_CHANNELS), result["time"].values
    counts = result["counts"].values[:, channels]
    if time_range is None:
        bin_count = max(150, 6 * counts.size // max(int(np.count_nonzero(counts)), 1))
        time_range = TimeWindow(time[-bin_count:]).limits
    start, end = limits = TimeWindow(time, time_range).limits
    window = TimeWindow(time, (start - margin * (end - start), end + margin * (end - start)))
    p, surprise = result["probability"].values[window.steps, channels], result["surprise"].values
    step, row = (index[-_MAX_MARKS:] for index in np.nonzero(counts[window.steps]))
    x, bits = window.time[step], surprise[window.steps][step, channels[row]]
    hover = {"probability": p[step, row], "surprise": bits}
    layers = [
        make_image(p.T, window.edges, name="probability", **_PROBABILITY_SCALE),
        make_segments(x, row - 0.3, x, row + 0.3, bits, name="spikes", hover=hover, **_SURPRISE_SCALE),
    ]
    axes = {
        "y_names": result["channel"].values[channels],
        "xaxis": None,
        "show_grid": False,
        "name": "raster",
    }
    total = window.make_line(
        surprise.sum(axis=1), theme.RED, width=1, interpolation="steps-mid", name="total"
    )
    plots = [
        make_plot(layers, "", format_channel_label(channels, result), 370, xlim=limits, **axes, **_TOOLS),
        make_plot(
            [total], theme.format_axis_label(result["time"]), "surprise (bits)", 150, xlim=limits, **_TOOLS
        ),
    ]
    return [[Card("Spikes and their predicted probability", _CAPTION, plots, is_zoomable=True)]]


RASTER = View(draw_raster, draw_report=partial(draw_raster, margin=1000))
