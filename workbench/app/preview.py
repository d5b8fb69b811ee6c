"""Small pictures of data, as SVG paths and PNG images. They render much faster than Bokeh plots."""

import base64
import io

import numpy as np
from PIL import Image, ImageColor

from workbench.io.describe import Preview
from workbench.plotting.theme import BLUE, RED, decimate_min_max

_SPARKLINE_POINTS = 600
_MAX_IMAGE_SHAPE = 240, 800  # rows and columns


def format_svg_path(x: np.ndarray, y: np.ndarray, x_limits: np.ndarray, y_limits: np.ndarray) -> str:
    """Return a line in a view box of 1000 × 100 that spans the values in the limits. It breaks at NaN."""

    def normalize(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
        finite = limits[np.isfinite(limits)]
        return (values - finite.min()) / (np.ptp(finite) or 1) if finite.size else values

    is_finite = np.isfinite(y)
    commands = np.where(np.concatenate([[False], is_finite[:-1]]), "L", "M")
    points = zip(commands, 1000 * normalize(x, x_limits), 96 - 92 * normalize(y, y_limits), strict=True)
    return "".join(f"{command}{a:.0f} {b:.0f}" for command, a, b in points if np.isfinite(b))


def format_sparklines(preview: Preview) -> list[tuple[str, str]]:
    """Return the name and the SVG path of each trace."""
    sparklines = []
    for name, values in zip(
        preview.traces["channel"].values, preview.traces.values.T.astype(float), strict=True
    ):
        indices = decimate_min_max(values, _SPARKLINE_POINTS)
        path = format_svg_path(indices, values[indices], np.array([0, len(values) - 1]), values)
        sparklines.append((str(name), path))
    return sparklines


def _pool_blocks(values: np.ndarray, operation: np.ufunc) -> np.ndarray:
    for axis, limit in enumerate(_MAX_IMAGE_SHAPE):
        starts = np.arange(0, values.shape[axis], -(-values.shape[axis] // limit))
        values = operation.reduceat(values, starts, axis)
    return values


def _encode_png(opacity: np.ndarray, colour: str) -> str:
    pixels = np.empty((*opacity.shape, 4), np.uint8)
    pixels[..., :3], pixels[..., 3] = ImageColor.getrgb(colour), 255 * opacity
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_raster(counts: np.ndarray) -> str:
    """Return spike counts, shaped (channel, step), as an image's data URL. Each row has its own scale."""
    totals = _pool_blocks(np.nan_to_num(counts), np.add)
    return _encode_png(np.sqrt(totals / np.maximum(totals.max(axis=1, keepdims=True), 1)), BLUE)


def encode_gap_map(is_missing: np.ndarray) -> str:
    """Return an image's data URL, in which a pixel is red if any value that it covers is missing."""
    return _encode_png(_pool_blocks(is_missing, np.logical_or), RED)
