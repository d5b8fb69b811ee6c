"""The animation of one inference. Each control runs a new inference on the trained network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from bokeh.models import BoxSelectTool, TapTool

from workbench.plotting.view import Control, Note, Rows, View, make_index_control
from workbench.predictive.replay import REPLAY_STEPS, STEP_SIZES, InferenceReplay
from workbench.predictive.views.layers import compute_cell_corners, plot_energy, plot_layers

_MASK_NAMES = ["nothing", "lower half", "upper half", "left half", "right half", "my own choice"]
_PRECISION_FACTORS = [0.01, 0.03, 0.1, 0.3, 1, 3, 10]
_GATES = [round(0.05 * step, 2) for step in range(41)]


def _create_mask(result: xr.Dataset, name: str, chosen: Sequence[int]) -> np.ndarray:
    count = result["scene_input"].shape[1]
    corners = compute_cell_corners(count, result if "accuracy" in result else None)
    x, y = (corners[:2] + corners[2:]) / 2
    masks = [np.zeros(count, bool), y > 0.501, y < 0.499, x < 0.499, x > 0.501, np.isin(range(count), chosen)]
    return masks[_MASK_NAMES.index(name)]


def draw_inference(
    result: xr.Dataset,
    scene: int,
    hide: str,
    adaptive: bool,
    precision: float,
    gate: float,
    window: int,
    step_size: float,
    step: int,
    *,
    chosen_inputs: Sequence[int] = (),
) -> Rows:
    replay, mask = InferenceReplay(result), _create_mask(result, hide, chosen_inputs)
    inference = replay.run(
        scene, mask, precision, inference_rate=step_size, gate=gate, window=window, adaptive=adaptive
    )
    step = min(step, len(inference.history) - 1)
    return [
        [plot_layers(result, inference, step), plot_energy(result, inference, step)],
        Note(f"Showing {replay.names[scene]}."),
    ]


def _list_controls(result: xr.Dataset) -> list[Control]:
    replay = InferenceReplay(result)
    return [
        make_index_control("scene", "Input", replay.names),
        Control("hide", "Hide", _MASK_NAMES, "nothing" if replay.is_temporal else "lower half"),
        Control("adaptive", "Let the step size adapt", [False, True], False, ["no", "yes"]),
        Control("precision", "Input precision (× learned)", _PRECISION_FACTORS, 1, widget="slider"),
        Control("gate", "Gate threshold (SD)", _GATES, 0.0, widget="slider"),
        Control("window", "Window (steps)", range(1, 21), 1, widget="slider"),
        Control("step_size", "Step size", STEP_SIZES, replay.find_stable_step_size(), widget="slider"),
        Control("step", "Step", range(REPLAY_STEPS + 1), REPLAY_STEPS, widget="player"),
    ]


def _draw_report(result: xr.Dataset) -> Rows:
    return INFERENCE.draw_selection(result, {"adaptive": "yes"})


def _attach_masking(pane: Any) -> None:
    """Let a click or a drag on the input hide or show its cells."""
    figure, source = pane.plots[0].figure, pane.plots[0].sources["input"]
    renderers = [renderer for renderer in figure.renderers if renderer.data_source is source]
    figure.add_tools(tap := TapTool(renderers=renderers), box := BoxSelectTool(renderers=renderers))
    figure.toolbar.update(active_tap=tap, active_drag=box)
    figure.title = "Click or drag on the input to hide more"

    def toggle_mask(_attribute: str, _old: list[int], indices: list[int]) -> None:
        if len(indices):
            mask = _create_mask(pane.result, pane.selection["hide"], pane.selection.get("chosen_inputs", ()))
            mask[indices], source.selected.indices = not mask[indices].all(), []
            pane.select(hide=_MASK_NAMES[-1], chosen_inputs=np.flatnonzero(mask))

    source.selected.on_change("indices", toggle_mask)


INFERENCE: View = View(draw_inference, _list_controls, _draw_report, attach=_attach_masking)
