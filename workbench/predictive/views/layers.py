"""The frames of one inference: each layer's values, predictions and errors, and the energy."""

from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr
from bokeh.palettes import Viridis256

from workbench.plotting import theme
from workbench.plotting.elements import (
    make_colour_scale,
    make_labels,
    make_line,
    make_plot,
    make_rectangles,
    make_reference_line,
    split_corners,
    split_xy,
)
from workbench.plotting.view import Card, Frames
from workbench.predictive.inference import Inference
from workbench.predictive.views.images import get_intensity_range, locate_cells, make_grid_plot
from workbench.predictive.views.training import LEVEL_COLOURS

_PITCH = 1.1
_ROWS = {"value": 0.0, "prediction": _PITCH, "error": 2 * _PITCH}
_MASKED: dict[str, Any] = {"clipping_colors": {"NaN": "#8a8a8a55"}}
_CAPTION = (
    "Each layer predicts the one to its left and sends its errors to the right. Grey inputs are hidden."
)


def compute_cell_corners(
    unit_count: int, image_coords: xr.Dataset | None = None, gap: float = 0
) -> np.ndarray:
    """Return the left, top, right and bottom of each unit's cell in a unit square, with y downwards."""
    row, column = locate_cells(unit_count, image_coords)
    size = 1 / (max(row.max(), column.max()) + 1)
    centres = 0.5 + size * np.array([column - column.max() / 2, row - row.max() / 2])
    return np.concatenate([centres - size * (1 - gap) / 2, centres + size * (1 - gap) / 2]).astype(np.float32)


def _name_levels(result: xr.Dataset, count: int) -> list[str]:
    hidden = [f"hidden {k}" for k in range(1, count)]
    return ["pixels", *hidden[:-1], "label"] if "accuracy" in result else ["senses", *hidden]


def _normalize_activity(result: xr.Dataset, name: str, values: np.ndarray, final: np.ndarray) -> np.ndarray:
    """Map a layer's activity to the colour scale's range of 0 to 1."""
    if name == "pixels":
        low, high = get_intensity_range(result)
        return (values * result["scale"].values + result["centre"].values - low) / (high - low or 1)
    if name == "label":
        return values / max(final.max(), 0.5)
    return 0.5 + values / (2 * (np.abs(final).max() or 1))


def _collect_frames(result: xr.Dataset, inference: Inference, names: list[str]) -> dict[str, np.ndarray]:
    """Return each row of the plot as (step, unit), with the layers side by side."""
    frames: dict[str, list[np.ndarray]] = {field: [] for field in _ROWS}
    for level, final in enumerate(inference.errors[::-1]):
        steps = [step.errors[-1 - level] for step in inference.history]
        for field in ("value", "prediction"):
            values = np.concatenate([getattr(step, field) for step in steps])
            frames[field].append(_normalize_activity(result, names[level], values, final.value))
        messages = np.concatenate([step.messages[-1 - level] for step in inference.history])
        frames["error"].append(messages / np.sqrt(np.where(final.precision > 0, final.precision, 1)))
    return {field: np.hstack(layers).astype(np.float32) for field, layers in frames.items()}


def plot_layers(result: xr.Dataset, inference: Inference, step: int) -> Card:
    """Plot the input and then each layer, from the data inwards."""
    sizes, is_image = [errors.value.shape[1] for errors in inference.errors[::-1]], "accuracy" in result
    names = _name_levels(result, len(sizes))
    frames, inputs = (
        _collect_frames(result, inference, names),
        compute_cell_corners(sizes[0], result if is_image else None),
    )
    grids = [inputs, *(compute_cell_corners(size, gap=0.1) for size in sizes[1:])]
    cells = np.hstack([grid + _PITCH * (k + 1) * np.c_[[1, 0, 1, 0]] for k, grid in enumerate(grids)])
    rows = {
        field: (cells + offset * np.c_[[0, 1, 0, 1]]).astype(np.float32) for field, offset in _ROWS.items()
    }
    limit = 1 if is_image else 3  # a recording's scenes are its most surprising steps
    activity, error = np.hstack([frames["value"], frames["prediction"]]), frames["error"]
    visible_input = np.where(inference.errors[-1].precision[0] > 0, frames["value"][0, : sizes[0]], np.nan)
    activity_scale = make_colour_scale(Viridis256, 0, 1, "activity (scaled)")
    error_scale = make_colour_scale(theme.make_signed_palette(), -limit, limit, "error (SD)")
    layers = [
        make_rectangles(
            *split_corners(inputs),
            visible_input,
            name="input",
            **make_colour_scale(Viridis256, 0, 1, **_MASKED),
        ),
        make_rectangles(
            *split_corners(np.hstack([rows["value"], rows["prediction"]])),
            activity[step],
            name="activity",
            **activity_scale,
        ),
        make_rectangles(*split_corners(rows["error"]), error[step], name="error", **error_scale),
    ]
    if is_image and len(labels := result["label"].values) <= 36:
        corners = rows["value"][:, -len(labels) :]
        layers.append(
            make_labels(
                *split_xy((corners[:2] + corners[2:]) / 2), [str(label)[:2] for label in labels], "white"
            )
        )
    right = _PITCH * len(sizes) + 1
    plot = make_grid_plot(
        layers,
        {0.5 + _PITCH * k: name for k, name in enumerate(["input", *names])},
        {0.5 + offset: field for field, offset in _ROWS.items()},
        (right, 2 * _PITCH + 1),
        min(100, 430 / right),
        name="layers",
    )
    columns = {"activity": {"color": activity}, "error": {"color": error}}
    return Card("Activity and errors by layer", _CAPTION, [plot], Frames(("step",), columns, f"step {step}"))


def plot_energy(result: xr.Dataset, inference: Inference, step: int) -> Card:
    misfit = np.concatenate([frame.misfit for frame in inference.history])[:, ::-1]
    steps, names = np.arange(len(misfit)), _name_levels(result, misfit.shape[1])
    layers: list[Any] = [make_line(steps, misfit.sum(axis=1), theme.MODEL, "total", 3)]
    layers += [
        make_line(steps, values, colour, name, 1.5)
        for name, values, colour in zip(names, misfit.T, cycle(LEVEL_COLOURS))
    ]
    layers.append(make_reference_line(x=step, name="step"))
    plot = make_plot(layers, "inference step", "energy above its floor (nats)", 340, ylim=(0, None))
    return Card(
        "Energy",
        "The dashed line marks the step that is shown.",
        [plot],
        Frames(("step",), {"step": {"x": steps[:, None].astype(float)}}),
    )
