"""The animation. Its data are sent once, and it plays in the browser (player.js)."""

import base64
import html
import json
from pathlib import Path
from typing import Any

import numpy as np
import panel as pn
import xarray as xr
from bokeh.models import Slider

from workbench.core.recording import get_trial_lengths
from workbench.dmbd.evidence import describe_warning
from workbench.dmbd.views.animation_data import MAX_FRAMES, MAX_PARTS, AnimationData, compute_range
from workbench.dmbd.views.movie import write_movie
from workbench.dmbd.views.still import draw_still, list_still_controls
from workbench.plotting.player import make_player
from workbench.plotting.theme import BANNER, CAPTION, format_axis_label, make_column, make_text
from workbench.plotting.view import Rows, View

_MAX_POINTS, _MIN_FRAMES, _MAX_TRIALS = 300_000, 100, 200
_CONTROLS = (
    '<select class="trial" aria-label="Trial"></select>'
    '<div class="modes" role="group" aria-label="Colour by">'
    + "".join(f'<button value="{mode}">{mode.capitalize()}</button>' for mode in ("class", "role", "object"))
    + "</div>"
)
_MISSING_LEVEL = 2**16 - 1


def _encode_base64(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(np.ascontiguousarray(values, dtype).data).decode()


def _quantize(values: np.ndarray) -> dict[str, Any]:
    low, high = compute_range(values)
    levels = np.nan_to_num(np.rint((values - low) / (high - low) * (_MISSING_LEVEL - 1)), nan=_MISSING_LEVEL)
    return {"low": low, "high": high, "levels": _encode_base64(levels, "<u2")}


def _select_animation_data(result: xr.Dataset) -> AnimationData:
    """Return a subset of about `_MAX_POINTS`, dropping frames before trials."""
    trial_lengths = get_trial_lengths(result)
    trials = np.flatnonzero(trial_lengths)[:_MAX_TRIALS]
    points_per_frame = min(result.sizes["channel"], MAX_PARTS)
    points_per_frame += result.sizes["latent"] // 8
    frame_count = int(np.clip(_MAX_POINTS // (points_per_frame * len(trials)), _MIN_FRAMES, MAX_FRAMES))
    return AnimationData(
        result,
        trials[: max(1, _MAX_POINTS // (points_per_frame * min(frame_count, trial_lengths.max())))],
        frame_count,
    )


def _build_payload(data: AnimationData) -> dict[str, Any]:
    subset, pivots = data.result, data.get_part_coordinate("pivot")
    mean = subset["latent_mean"].values
    low, high = np.nanmin(mean, axis=(0, 1)), np.nanmax(mean, axis=(0, 1))
    return {
        "trials": [str(name) for name in subset["trial"].values],
        "parts": [str(name) for name in subset["channel"].values],
        "frameCounts": data.frame_counts.tolist(),
        "stride": data.stride,
        "time": subset["time"].values.tolist(),
        "timeLabel": format_axis_label(subset["time"]),
        "axes": [{"name": name, **_quantize(values)} for name, values in data.axes.items()],
        "units": str(subset["signal"].attrs.get("units", "")),
        "plane": [list(data.axes).index(name) for name in data.plane],
        "spatial": data.is_spatial,
        "pivots": None if pivots is None else pivots.tolist(),
        "radius": data.radius,
        "colourBy": data.colour_by,
        "rings": data.show_rings,
        "colourings": {
            name: {
                "names": names,
                "colours": palette,
                "index": _encode_base64(index, "u1"),
                "probability": _encode_base64(np.rint(255 * probability), "u1"),
            }
            for name, (names, palette, index, probability) in data.colourings.items()
        },
        "rows": _encode_base64(
            np.stack([data.get_row_order(trial) for trial in range(len(data.frame_counts))]), "<u2"
        ),
        "latents": _quantize((mean - low) / np.maximum(high - low, 1e-3 * (high - low).max() + 1e-300)),
        "latentClass": subset["latent_class"].values.tolist(),
        "classes": subset["class"].values.tolist(),
    }


def _make_player(data: AnimationData, slider: Slider, height: int, **options: Any) -> Any:
    payload, path = html.escape(json.dumps(_build_payload(data) | options), quote=False), Path(__file__)
    body = f'<span class="payload" hidden>{payload}</span>{path.with_suffix(".html").read_text("utf-8")}'
    assets = [path.with_name(name) for name in ("rendering.js", "player.js", "player.css")]
    return make_player(slider, "Time", "blanket-player", _CONTROLS, body, assets, height)


def _make_hidden_slider(tags: list[str]) -> Slider:
    """Return the model to which the player writes its frame, with its other choices as JSON in `tags`."""
    return Slider(start=0, end=1, value=0, visible=False, tags=tags)


def build_preview_player(result: xr.Dataset) -> Any:
    """Return a player that continues from the state of the last one."""
    return _make_player(_select_animation_data(result), _make_hidden_slider([]), 420, resume=True)


def _describe_subset(result: xr.Dataset, data: AnimationData) -> str:
    lengths = get_trial_lengths(result)
    sizes = {("trial", "trials"): np.count_nonzero(lengths), ("time", "steps"): lengths.max()}
    sizes["channel", "parts"] = result.sizes["channel"]
    shown = data.result.sizes
    reductions = [
        f"{shown[axis]} of {size} {noun}" for (axis, noun), size in sizes.items() if shown[axis] < size
    ]
    return f" Showing {', '.join(reductions)}; the result holds them all." if reductions else ""


class Animation(pn.viewable.Viewer):
    """The player. Its choices outlast `update`, and its exports and movies follow them."""

    def __init__(self, result: xr.Dataset) -> None:
        super().__init__()
        self._layout, self._slider = make_column(), _make_hidden_slider(["{}"])
        self.update(result)

    def __panel__(self) -> pn.Column:
        return self._layout

    def update(self, result: xr.Dataset) -> None:
        self._result, self._data = result, _select_animation_data(result)
        self._slider = _make_hidden_slider(list(self._slider.tags))
        caption = "Fainter means less probable. Click or drag on the raster or the latents to move in time."
        self._layout.objects = [
            *([make_text(warning, BANNER)] if (warning := describe_warning(result)) else []),
            _make_player(self._data, self._slider, 550),
            make_text(caption + _describe_subset(result, self._data), CAPTION),
        ]

    def _read_choices(self) -> tuple[int, str | None, str, str]:
        """Return the trial's index, the colouring and the two axes."""
        choices, data = json.loads(self._slider.tags[0]), self._data
        indices = np.flatnonzero(get_trial_lengths(self._result)).tolist()
        trials = dict(zip(map(str, data.result["trial"].values), indices, strict=False))
        x_axis, y_axis = (
            choices[side] if choices.get(side) in data.axes else default
            for side, default in zip(("xAxis", "yAxis"), data.plane, strict=True)
        )
        return trials.get(choices.get("trial"), indices[0]), choices.get("mode"), x_axis, y_axis

    def get_rows(self) -> Rows:
        trial, *choices = self._read_choices()
        return draw_still(self._result, trial, int(self._slider.value) * self._data.stride, *choices)

    def save_movie(self, path: Path) -> None:
        trial, colour_by, x_axis, y_axis = self._read_choices()
        write_movie(self._result, path, trial, colour_by, (x_axis, y_axis))


ANIMATION = View(draw_still, list_still_controls, build_pane=Animation)


def animation(result: xr.Dataset) -> Any:
    """Return an interactive animation of the labels and latents.

    Parameters
    ----------
    result : xarray.Dataset
        A result of the study, or the output of ``DMBD.label``.

    Returns
    -------
    panel.Column
        The player and its caption, under a warning if the held-out tests do not support the labels.
    """
    return Animation(result).__panel__()
