"""Plots of a planning result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from bokeh.events import Pan, Tap
from bokeh.models import CustomJS

from workbench.planning.goals import describe_miss
from workbench.plotting import theme
from workbench.plotting.elements import (
    join_lines,
    make_colour_scale,
    make_image,
    make_line,
    make_plot,
    make_points,
    make_reference_line,
    split_xy,
)
from workbench.plotting.sections import Sections
from workbench.plotting.view import Card, Note, Rows, View

_COLOURS = {"optimal": theme.MODEL, "shooting": theme.BASELINE}
_ANGLES = np.linspace(0, 2 * np.pi, 41)
_CIRCLE_90 = np.sqrt(-2 * np.log(0.1)) * np.array([np.cos(_ANGLES), np.sin(_ANGLES)])
_MAX_INPUT_PLOTS = 6  # more inputs are the rows of a heat map
_OPEN_LOOP_CAPTION = (
    "Each planner's mean path. Ellipses hold 90% of where noise would take it, if nobody corrected it."
)
_CLOSED_LOOP_CAPTION = "Each planner replans at every step from noisy observations. Both meet the same noise."
_MOVE_GOAL_JS = "goal.data.x[0] = cb_obj.x; goal.data.y[0] = cb_obj.y; goal.change.emit()"


def _project_to_plane(values: np.ndarray) -> np.ndarray:
    """Return the first two steered channels. The second is 0 if there is only one."""
    return np.concatenate([values, np.zeros_like(values)], axis=-1)[..., :2]


def _compute_ellipses(centres: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """Return the x and y of the 90% ellipses at about eight steps, from the last backwards."""
    steps = slice(len(cov) - 1, None, -max(1, len(cov) // 8))
    values, vectors = np.linalg.eigh(np.pad(cov[steps], ((0, 0), (0, 1), (0, 1)))[:, :2, :2])
    outlines = centres[steps, :, None] + vectors * np.sqrt(np.maximum(values, 0))[:, None] @ _CIRCLE_90
    return join_lines(outlines.swapaxes(0, 1))


def _compute_limits(points: np.ndarray) -> dict[str, tuple[float, float]]:
    """Return axis limits for `points` (start, goal, then paths), with room to drag. They cut a divergence."""
    span, midpoint = np.ptp(points[:2], axis=0).max() or 1, points[:2].mean(axis=0)
    points = np.clip(points, midpoint - 2.5 * span, midpoint + 2.5 * span)
    half_width = max(1.3 * span, 0.6 * np.ptp(points, axis=0).max())
    centres = zip(("xlim", "ylim"), (points.min(axis=0) + points.max(axis=0)) / 2, strict=True)
    return {name: (float(centre - half_width), float(centre + half_width)) for name, centre in centres}


def _plot_paths(result: xr.Dataset, prefix: str) -> Any:
    start, goal, paths = (
        _project_to_plane(result[name].values) for name in ("start", "goal", f"{prefix}path")
    )
    layers = []
    for index, (method, colour) in reversed(list(enumerate(_COLOURS.items()))):  # the optimum is on top
        if not prefix:
            ellipses = _compute_ellipses(paths[index], result["path_cov"].values[index])
            layers.append(
                make_line(*split_xy(ellipses), colour, width=1, alpha=0.45, name=f"{method}_spread")
            )
        layers.append(
            make_line(
                *split_xy(np.vstack([start, paths[index]]).T),
                colour,
                method,
                2.5,
                name=f"{prefix}{method}_path",
            )
        )
    layers += [
        make_points(*split_xy(start), theme.GREY, "start", 11),
        make_points(*split_xy(goal), theme.GREEN, "goal", 22, marker="star"),
    ]
    channels = result["steered"].rename("channel")
    labels = [*(theme.format_member_label(result["goal"], channel) for channel in channels), ""]
    options = {"tools": ["zoom_out", "zoom_in", "reset", "save"], "name": f"{prefix}paths"}
    return make_plot(
        layers, labels[0], labels[1], 440, **_compute_limits(np.vstack([start, goal, *paths])), **options
    )


def _plot_actions(result: xr.Dataset, prefix: str) -> Card:
    actions, step, bounds = result[f"{prefix}action"], result["step"].values, result["bounds"].values
    if (input_count := result.sizes["input"]) > _MAX_INPUT_PLOTS:
        limit, edges = float(abs(actions).max()) or 1, (step[0] - 0.5, step[-1] + 0.5)
        scale = make_colour_scale(
            theme.make_signed_palette(), -limit, limit, theme.format_axis_label(actions, "action")
        )
        axes = {"y_names": result["input"].values, "xlim": edges, "show_grid": False}
        plots = [
            make_plot(
                [make_image(values.T, edges, name=f"{method}_actions", **scale)],
                "step",
                f"input ({method})",
                220,
                **axes,
            )
            for method, values in zip(_COLOURS, actions.values, strict=True)
        ]
        return Card("Actions", f"All {input_count} inputs.", plots)
    plots = []
    for index in range(input_count):
        layers = [
            make_line(
                step, values[:, index], colour, interpolation="steps-mid", name=f"{method}_action_{index}"
            )
            for (method, colour), values in zip(_COLOURS.items(), actions.values, strict=True)
        ][::-1]
        layers.append(
            make_reference_line(y=bounds[np.isfinite(bounds[:, index]), index], name=f"bounds_{index}")
        )
        label, height = (
            theme.format_member_label(actions, result["input"][index]),
            220 if input_count <= 2 else 150,
        )
        plots.append(make_plot(layers, "step", label, height, has_integer_x=True))
    return Card("Actions", "Dashed lines are the bounds.", plots)


def _describe_outcome(result: xr.Dataset) -> Note:
    if result["reached"].values[0]:
        return Note("The optimal plan reaches the goal.", "")
    distance = f"{result['distance'].values[0]:.3g} {result['distance'].attrs.get('units', '')}".strip()
    message = f"The goal is not reached in {result.sizes['step']} steps{describe_miss(result)}"
    return Note(f"{message}: the best plan ends {distance} from it.", theme.ERROR_TEXT)


def draw_plan(result: xr.Dataset) -> Rows:
    paths = Card("Paths", _OPEN_LOOP_CAPTION, [_plot_paths(result, "")])
    return [_describe_outcome(result), [paths, _plot_actions(result, "")]]


def draw_closed_loop(result: xr.Dataset) -> Rows:
    paths = Card("Paths", _CLOSED_LOOP_CAPTION, [_plot_paths(result, "closed_loop_")])
    return [[paths, _plot_actions(result, "closed_loop_")]]


def _attach_dragging(on_goal: Callable[[list[float]], object], pane: Any) -> None:
    """Let the goal follow the pointer. The axes then stay as long as the start and the goal are visible."""
    plot, steered = pane.plots[0], pane.result["steered"].values.tolist()
    ranges = {"x": plot.figure.x_range, "y": plot.figure.y_range}

    def should_keep_ranges() -> bool:
        points = plot.sources["start"].data, plot.sources["goal"].data
        is_visible = all(r.start <= point[axis][0] <= r.end for axis, r in ranges.items() for point in points)
        return is_visible and steered == pane.result["steered"].values.tolist()

    def handle_drag(event: Any) -> None:
        if event.x is not None and event.y is not None:
            steered[:], goal = pane.result["steered"].values.tolist(), pane.result["goal"].values.tolist()
            digits = 3 - int(np.log10(ranges["x"].end - ranges["x"].start))
            on_goal([*[round(event.x, digits), round(event.y, digits)][: len(goal)], *goal[2:]])

    plot.should_keep_ranges, plot.figure.title = should_keep_ranges, "Drag the goal"
    move_goal = CustomJS(args={"goal": plot.sources["goal"]}, code=_MOVE_GOAL_JS)
    for event in (Pan, Tap):
        plot.figure.js_on_event(event, move_goal)
        plot.figure.on_event(event, handle_drag)


def build_sections(_result: xr.Dataset, on_goal: Callable[[list[float]], object] | None = None) -> Sections:
    """Return the views. On a page, `on_goal` receives each goal that the user drags to."""
    attach = None if on_goal is None else partial(_attach_dragging, on_goal)
    return {"Plan": View(draw_plan, attach=attach), "Closed loop": View(draw_closed_loop, attach=attach)}
