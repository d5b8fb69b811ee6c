"""The codec's size beside general-purpose compressors."""

from typing import Any

import xarray as xr

from workbench.plotting import theme
from workbench.plotting.elements import make_horizontal_bars, make_labels, make_plot
from workbench.plotting.view import Card, Rows
from workbench.spikes.labels import CODEC


def _plot_bars(size: xr.DataArray) -> Any:
    names, values = size[size.dims[0]].values.tolist(), size.values
    layers = [
        make_horizontal_bars(values, [theme.MODEL if name == CODEC else theme.GREY for name in names]),
        make_labels(
            values + 0.01 * values.max(), range(len(names)), [f"{v:,}" for v in values], text_align="left"
        ),
    ]
    return make_plot(
        layers, "size (bytes)", "", 70 + 36 * len(names), y_names=names, xlim=(0, 1.12 * values.max())
    )


def draw_sizes(result: xr.Dataset) -> Rows:
    step_count = int(result["compared_steps"])
    extent = "All" if step_count == result["period_end"][-1] else "The first"
    caption = (
        f"{extent} {step_count:,} bins, as spike or no spike, with xz -9e and zstd -19. XOR keeps only "
        "the online predictor's yes or no. The codec uses the probabilities of its own model, "
        "which the settings do not affect."
    )
    rows: Rows = [[Card("Compressed size of the raster", caption, [_plot_bars(result["size"])])]]
    if "count_size" in result:
        caption = "Some bins hold several spikes. The codec keeps those counts."
        rows.append([Card("Compressed size of the counts", caption, [_plot_bars(result["count_size"])])])
    return rows
