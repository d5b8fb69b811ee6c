"""Matrices of parcels: subject maps, partial correlation and the softmax view."""

import re
from typing import Any

import numpy as np
import xarray as xr
from bokeh.palettes import Viridis256, interp_palette

from workbench.pairs.coupling import coupling_map, softmax_map
from workbench.plotting.elements import make_colour_scale, make_image, make_plot, make_reference_line
from workbench.plotting.view import Card, Control, Frames, Rows, View, make_index_control

PALETTE = interp_palette(["#0b4f8a", "#5aa7d6", "#e4e4e4", "#ee9160", "#a82a00"], 255)
COUPLING_LABEL, MATRIX_SIZE = "coupling (SD per SD)", 370
_COMPARED_SIZE = 310  # two fit side by side in a window of 1,366 pixels
_SCHAEFER_NAME = re.compile(r"\d+Networks_[LR]H_([^_]+)_")
_MIN_COLOUR_LIMIT, _NULL_COLOUR_LIMIT = 0.01, 0.2  # the second applies where no pair is significant


def sort_by_network(result: xr.Dataset) -> xr.Dataset:
    """Return `result` with its parcels grouped by their `network`, or by the one in their Schaefer names."""
    if "network" not in result.coords:
        if not all(matches := [_SCHAEFER_NAME.match(str(name)) for name in result["parcel"].values]):
            return result
        result = result.assign_coords(network=("parcel", [match[1] for match in matches if match]))
    _, first, index = np.unique(result["network"].values, return_index=True, return_inverse=True)
    order = np.argsort(first[index], kind="stable")
    return result.isel(parcel=order, target=order, source=order)


def compute_colour_limit(values: np.ndarray, has_significant_pairs: bool = False) -> float:
    """Return the limit of a symmetric colour scale. Its lower bound keeps noise near the neutral colour."""
    lower_bound = _MIN_COLOUR_LIMIT if has_significant_pairs else _NULL_COLOUR_LIMIT
    return max(float(np.quantile(abs(values), 0.999)), lower_bound)


def make_signed_image(values: np.ndarray, label: str, limit: float, name: str = "matrix") -> Any:
    return make_image(values, name=name, **make_colour_scale(PALETTE, -limit, limit, label))


def plot_matrix(result: xr.Dataset, *layers: Any, size: int = _COMPARED_SIZE) -> Any:
    """Return a square plot of parcels, with the first at the top left and any networks outlined."""
    names, borders = result["parcel"].values, []
    options: dict[str, Any] = {"x_names": names, "y_names": names, "xrotation": 45, "show_grid": False}
    options |= {
        "tools": ["pan", "wheel_zoom", "reset", "save"],
    }
    if "network" in result.coords:
        networks, first, sizes = np.unique(result["network"].values, return_index=True, return_counts=True)
        ticks = sorted(zip((first + (sizes - 1) / 2).tolist(), map(str, networks), strict=True))
        options |= {"xticks": ticks, "yticks": ticks}
        style = {"line_dash": "solid", "alpha": 0.5, "name": "decoration"}
        borders = [make_reference_line(**{axis: first - 0.5}, **style) for axis in "xy"]
    labels = "source parcel", "target parcel"
    return make_plot([*layers, *borders], *labels, size, frame_width=size, name="matrix", **options)


def draw_partial_correlation(result: xr.Dataset) -> Rows:
    result = sort_by_network(result)
    coupling, partial = coupling_map(result).values, result["partial_correlation"].values
    limit = compute_colour_limit(coupling, bool(result["significant"].any()))
    coupling_plot = plot_matrix(result, make_signed_image(coupling, COUPLING_LABEL, limit))
    partial_plot = plot_matrix(
        result, make_signed_image(partial, "partial correlation", compute_colour_limit(partial))
    )
    return [
        [
            Card("Predictive coupling", "Directed, and shown without a threshold.", [coupling_plot]),
            Card("Partial correlation", "Undirected and at zero lag, on the training set.", [partial_plot]),
        ]
    ]


def draw_subject_maps(result: xr.Dataset, subject: int) -> Rows:
    result = sort_by_network(result)
    maps = result["subject_coupling"].values.astype(np.float32, order="C")
    limit = compute_colour_limit(maps)
    one = plot_matrix(result, make_signed_image(maps[subject], COUPLING_LABEL, limit, "subject"))
    mean = plot_matrix(result, make_signed_image(maps.mean(axis=0), COUPLING_LABEL, limit))
    frames = Frames(
        ("subject",), {"subject": {"image": maps}}, str(result["training_subject"].values[subject])
    )
    caption = (
        "A full-rank ridge VAR without a threshold, which discounts neither the stimulus nor shared signals."
    )
    return [
        [
            Card("Training subject", caption, [one], frames),
            Card(f"The mean of {len(maps)} training subjects", "", [mean]),
        ]
    ]


def _list_subject_controls(result: xr.Dataset) -> list[Control]:
    return [make_index_control("subject", "Training subject", result["training_subject"].values)]


SUBJECTS = View(draw_subject_maps, _list_subject_controls)


def draw_softmax_map(result: xr.Dataset) -> Rows:
    result = sort_by_network(result)
    weight = softmax_map(result).values * result.sizes["parcel"]
    scale = make_colour_scale(
        Viridis256, weight.min(initial=0.95), weight.max(initial=1.05), "weight (1 is uniform)"
    )
    caption = (
        f"It runs from {weight.min():.3f} to {weight.max():.3f} times uniform. "
        "The model does not use it, and it says nothing of what will replicate."
    )
    return [
        [
            Card(
                "The row-wise softmax of the factors' product",
                caption,
                [plot_matrix(result, make_image(weight, **scale))],
            )
        ]
    ]
