"""Layers and images, drawn as grids of cells."""

import math
from typing import Any

import numpy as np
import xarray as xr
from bokeh.palettes import Viridis256

from workbench.plotting.elements import make_colour_scale, make_image, make_plot
from workbench.plotting.view import Card, Rows

_MAX_IMAGES = 10


def locate_cells(unit_count: int, image_coords: xr.Dataset | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's row and column, from the coordinates of those names or in row-major order."""
    if image_coords is not None and {"row", "column"} <= set(image_coords.coords):
        row, column = (
            np.unique(image_coords[name].values, return_inverse=True)[1] for name in ("row", "column")
        )
        return row, column
    return np.divmod(np.arange(unit_count), math.ceil(math.sqrt(unit_count)))


def make_grid_plot(
    layers: list[Any],
    columns: dict[float, str],
    rows: dict[float, str],
    size: tuple[float, float],
    scale: float,
    origin: float = 0,
    **options: Any,
) -> Any:
    """Return a plot of `size` data units at `scale` pixels each, with headings above and to the left."""
    width, height = (round(scale * extent) for extent in size)
    axes = {
        "xlim": (origin, origin + size[0]),
        "ylim": (origin, origin + size[1]),
        "invert_yaxis": True,
        "xaxis": "top",
    }
    axes |= {
        "xticks": list(columns.items()),
        "yticks": list(rows.items()),
        "show_grid": False,
        "tools": ["save"],
    }
    return make_plot(layers, "", "", height, frame_width=width, **axes, **options)


def get_intensity_range(result: xr.Dataset) -> tuple[float, float]:
    originals = np.nan_to_num(result["gallery"].sel(stage="original").values)
    return float(originals.min()), float(originals.max())


def draw_reconstructions(result: xr.Dataset) -> Rows:
    gallery = result["gallery"].isel(scene=slice(_MAX_IMAGES))
    labels = [name.rpartition(" (")[0] for name in gallery["scene"].values]
    generated = result["generated"].assign_coords(label=result["label"].astype(str)).sel(label=labels)
    images = np.concatenate([gallery.values, generated.values[None]])
    names = [*gallery["stage"].values.tolist(), "from the label alone"]
    row, column = locate_cells(result.sizes["channel"], result)
    height, width = row.max() + 2, column.max() + 2  # one pixel separates the images
    mosaic = np.full((len(names) * height, len(labels) * width), np.nan, np.float32)
    stage, scene, unit = np.indices(images.shape)
    mosaic[stage * height + row[unit], scene * width + column[unit]] = images
    plot = make_grid_plot(
        [
            make_image(
                mosaic[:-1, :-1], **make_colour_scale(Viridis256, *get_intensity_range(result), "intensity")
            )
        ],
        {float(width * (k + 0.5) - 1): label[:12] for k, label in enumerate(labels)},
        {float(height * (k + 0.5) - 1): name for k, name in enumerate(names)},
        (mosaic.shape[1] - 1, mosaic.shape[0] - 1),
        50 / max(height, width),
        -0.5,
    )
    caption = (
        "Held-out images, repaired without their labels. Denoising brings the RMS error from "
        "{noisy_error:.3g} to {denoising_error:.3g} (the mean image: {mean_denoising_error:.3g}). The hidden "
        "half is filled in with error {completion_error:.3g} (the mean image: {mean_completion_error:.3g})."
    ).format_map({name: result[name].item() for name in result if str(name).endswith("_error")})
    return [[Card("Denoising, completion and generation", caption, [plot])]]
