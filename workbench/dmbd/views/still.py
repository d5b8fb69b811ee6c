"""One frame of the animation, with the labels and latents over time, for exports."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import make_choice_error
from workbench.core.recording import get_trial_lengths
from workbench.dmbd.evidence import describe_warning
from workbench.dmbd.views import colours
from workbench.dmbd.views.animation_data import PART_AXIS, AnimationData, Colouring, compute_range
from workbench.plotting import theme
from workbench.plotting.elements import (
    make_colour_scale,
    make_image,
    make_legend_entries,
    make_lines,
    make_plot,
    make_points,
    make_reference_line,
)
from workbench.plotting.time_window import TimeWindow
from workbench.plotting.view import Card, Control, Note, Rows, make_trial_control

_MAX_LEGEND_ENTRIES = 15


def _plot_parts(data: AnimationData, colour_by: str, frame: int, plane: list[str]) -> Card:
    """Plot the parts at one frame or, if there is only one part, that part at every frame."""
    names, palette, index, probability = data.colourings[colour_by]
    selected = np.s_[0, :, 0] if index.shape[2] == 1 else np.s_[0, frame]
    x, y, labels = *(data.axes[name][selected] for name in plane), index[selected]
    is_ring = (data.colourings["class"].most_probable[selected] == 1) & (
        data.show_rings and colour_by == "object"
    )
    size, layers = float(np.clip(100 / np.sqrt(len(x)), 4, 20)), []
    for parts, style in (
        (~is_ring, {"name": "parts"}),
        (is_ring, {"name": "boundary", "fill_alpha": 0, "line_width": 2}),
    ):
        if parts.any():
            hover = {"label": np.array(names)[labels[parts]], "probability": probability[selected][parts]}
            layers.append(
                make_points(
                    x[parts], y[parts], np.array(palette)[labels[parts]], size=size, hover=hover, **style
                )
            )
    layers += make_legend_entries({names[k]: palette[k] for k in np.unique(index)[:_MAX_LEGEND_ENTRIES]})
    x_label, y_label = (
        name if name == PART_AXIS else theme.format_axis_label(data.result["signal"], name) for name in plane
    )
    is_spatial = data.is_spatial and tuple(plane) == data.plane
    plot = make_plot(layers, x_label, y_label, 440, is_equal_aspect=is_spatial, padding=0.1)
    title = f"Trial {data.result['trial'].item()}" + (
        "" if index.shape[2] == 1 else f", t = {data.result['time'].values[frame]:.6g}"
    )
    return Card(title + (" (rings are boundaries)" if is_ring.any() else ""), "", [plot])


def _plot_timeline(data: AnimationData, colouring: Colouring, frame: int) -> list[Any]:
    result, order = data.result, data.get_row_order(0)
    window = TimeWindow(time := result["time"].values)
    scale = make_colour_scale(colouring.colours, -0.5, len(colouring.colours) - 0.5)
    raster = make_image(colouring.most_probable[0].T[order], window.edges, name="label_index", **scale)
    classes, rows = np.unique(result["latent_class"].values, return_inverse=True)
    latents = result["latent_mean"].values[0].T
    scaled = [
        row + 0.4 - 0.8 * np.interp(latent, compute_range(latent), (0, 1))
        for row, latent in zip(rows, latents, strict=True)
    ]
    names, palette = colours.get_member_names(result, "latent"), colours.get_member_colours(result, "latent")
    lines = make_lines([time] * len(scaled), scaled, palette, "scaled_latents", names, line_width=1.3)
    cursor, x_label = (
        make_reference_line(x=time[frame], name="decoration"),
        theme.format_axis_label(result["time"]),
    )
    return [
        window.make_plot(
            [raster, cursor], x_label, "part", 200, y_names=result["channel"].values[order], xaxis=None
        ),
        window.make_plot(
            [lines, cursor], x_label, "latents (scaled)", 240, y_names=result["class"].values[classes]
        ),
    ]


def draw_still(
    result: xr.Dataset,
    trial: int,
    step: int,
    colour_by: str | None = None,
    x_axis: str | None = None,
    y_axis: str | None = None,
) -> Rows:
    data = AnimationData(result, np.array([trial]))
    colour_by, plane = data.select_colouring(colour_by), [x_axis or data.plane[0], y_axis or data.plane[1]]
    if unknown := [name for name in plane if name not in data.axes]:
        raise make_choice_error("axis", unknown[0], data.axes)
    frame = min(round(step / data.stride), data.frame_counts[0] - 1)
    timeline = Card(
        f"The {colour_by} of each part, and the latents",
        "",
        _plot_timeline(data, data.colourings[colour_by], frame),
    )
    warnings = [Note(warning, theme.BANNER)] if (warning := describe_warning(result)) else []
    return [*warnings, [_plot_parts(data, colour_by, frame, plane), timeline]]


def list_still_controls(result: xr.Dataset) -> list[Control]:
    lengths = get_trial_lengths(result)
    trial = int(np.flatnonzero(lengths)[0])
    return [
        make_trial_control(result, trial),
        Control("step", "Step", range(lengths.max()), lengths[trial] // 2),
    ]
