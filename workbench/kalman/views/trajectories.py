"""Latent trajectories by condition, in two and three dimensions, and the variance that they explain."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.kalman.views.conditions import (
    MAX_STEPS,
    Condition,
    group_trials,
    make_grouping_control,
    make_legend,
)
from workbench.plotting import theme
from workbench.plotting.elements import (
    join_lines,
    make_bars,
    make_labels,
    make_line,
    make_lines,
    make_plot,
    make_points,
    split_xy,
)
from workbench.plotting.view import Card, Control, Frames, Rows, View

_MAX_TRIALS = 80  # drawn singly, over all conditions
_HEIGHT = 400
_AZIMUTH, _ELEVATION = 35, 25  # degrees
_ROTATE_JS = """
const {sin, cos} = Math, [a, e] = values.map(degrees => degrees * Math.PI / 180)
const apply = (f, p, q, r) => typeof p == "number" ? f(p, q, r) : p.map((v, i) => apply(f, v, q[i], r[i]))
stores.forEach(({data: {l1, l2, l3}}, layer) => {
  const {data} = sources[layer], [x, y] = "xs" in data ? ["xs", "ys"] : ["x", "y"]
  data[x] = apply((p, q) => p * cos(a) - q * sin(a), l1, l2, l3)
  data[y] = apply((p, q, r) => (p * sin(a) + q * cos(a)) * sin(e) + r * cos(e), l1, l2, l3)
})"""


def _compute_latents(result: xr.Dataset) -> np.ndarray:
    """Return the first three principal latents, centred, as (trial, time, latent)."""
    latents = result["state_mean"].values[:, :MAX_STEPS] @ result["latent_weights"].values[:, :3]
    return (latents - np.nanmean(latents, axis=(0, 1))).astype(np.float32)


def _collect_paths(latents: np.ndarray, conditions: list[Condition]) -> dict[str, list[np.ndarray]]:
    """Return each layer's coordinates, with an array (latent, ...) for each condition."""
    count = max(_MAX_TRIALS // len(conditions), 1)
    means = [condition.average(latents).T.astype(np.float32) for condition in conditions]
    return {
        "trials": [join_lines(np.moveaxis(latents[c.sample_trials(count)], 2, 0)) for c in conditions],
        "means": means,
        "starts": [mean[:, 0] for mean in means],
    }


def _make_layers(paths: dict[str, list[np.ndarray]], conditions: list[Condition], width: float) -> list[Any]:
    """Return single trials, each condition's mean and its first step, from two-dimensional `paths`."""
    labels, colours, _ = zip(*conditions, strict=True)
    return [
        make_lines(
            *split_xy(zip(*paths["trials"], strict=True)), colours, "trials", labels, alpha=0.25, line_width=1
        ),
        make_lines(*split_xy(zip(*paths["means"], strict=True)), colours, "means", labels, line_width=width),
        make_points(*split_xy(np.transpose(paths["starts"])), colours, size=9, name="starts"),
    ]


def _plot_in_three_dimensions(
    latents: np.ndarray, conditions: list[Condition], width: float, azimuth: float, elevation: float
) -> Card:
    """Plot an orthographic projection, which `_ROTATE_JS` updates."""
    a, e = np.radians([azimuth, elevation])
    projection = np.array(
        [[np.cos(a), -np.sin(a), 0], [np.sin(a) * np.sin(e), np.cos(a) * np.sin(e), np.cos(e)]]
    )
    tips = 1.2 * np.diag(np.nanmax(np.abs(latents), axis=(0, 1)))
    paths = _collect_paths(latents, conditions) | {
        "axes": [np.outer(tip, [0, 1]) for tip in tips],
        "labels": list(1.1 * tips),
        "decoration": list(1.3 * tips),  # invisible, so that the axes' range has room for the labels
    }
    projected = {
        name: [(projection @ path).astype(np.float32) for path in layer] for name, layer in paths.items()
    }
    layers = [
        *_make_layers(projected, conditions, width),
        make_lines(
            *split_xy(zip(*projected["axes"], strict=True)),
            [theme.GREY] * 3,
            "axes",
            line_dash="dashed",
            line_width=1,
        ),
        make_labels(*split_xy(np.transpose(projected["labels"])), ["latent 1", "latent 2", "latent 3"]),
        make_points(*split_xy(np.transpose(projected["decoration"])), theme.GREY, size=0, name="decoration"),
    ]
    bare = {"xaxis": None, "yaxis": None, "show_grid": False}
    plot = make_plot(layers, "", "", _HEIGHT - 50, name="trajectories_3d", is_equal_aspect=True, **bare)
    columns = {
        name: {f"l{k + 1}": [path[k] for path in layer] for k in range(3)} for name, layer in paths.items()
    }
    frames = Frames(("azimuth", "elevation"), columns, code=_ROTATE_JS)
    return Card("Three latents", "The same trajectories. The sliders rotate them.", [plot], frames)


def _plot_variance_explained(result: xr.Dataset) -> Card:
    percent, component = 100 * result["variance_explained"].values, result["component"].values
    layers = [
        make_bars(component, percent, theme.MODEL, label="each latent"),
        make_line(component, percent.cumsum(), theme.OBSERVED, "cumulative"),
    ]
    plot = make_plot(layers, "latent", "variance explained (%)", 240, has_integer_x=True, ylim=(0, 103))
    caption = "Shares of the variance that the states account for, with each channel in units of its noise."
    return Card("Variance explained", caption, [plot])


def draw_trajectories(
    result: xr.Dataset, group_by: str | None, azimuth: int = _AZIMUTH, elevation: int = _ELEVATION
) -> Rows:
    latents, conditions = _compute_latents(result), group_trials(result, group_by)
    caption = "Thin lines are single trials, and thick lines their mean" + (
        f" by {group_by}" if group_by else ""
    )
    caption, width = (caption, 3) if len(latents) > 1 else (f"The first {latents.shape[1]} steps", 1)
    layers = _make_layers(_collect_paths(latents[..., :2], conditions), conditions, width) + make_legend(
        conditions
    )
    plot = make_plot(layers, "latent 1 (noise SD)", "latent 2 (noise SD)", _HEIGHT, is_equal_aspect=True)
    cards = [Card("Two latents", f"{caption}. A dot marks the start.", [plot])]
    if latents.shape[2] == 3:
        cards.append(_plot_in_three_dimensions(latents, conditions, width, azimuth, elevation))
    return [cards, [_plot_variance_explained(result)]]


def _list_controls(result: xr.Dataset) -> list[Control]:
    rotation = [
        Control("azimuth", "Azimuth (°)", range(-180, 181), _AZIMUTH, widget="slider"),
        Control("elevation", "Elevation (°)", range(-90, 91), _ELEVATION, widget="slider"),
    ]
    return [make_grouping_control(result), *(rotation if result.sizes["component"] > 2 else [])]


TRAJECTORIES = View(draw_trajectories, _list_controls)
