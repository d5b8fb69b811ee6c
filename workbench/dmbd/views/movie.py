"""The animation as a GIF or an MP4."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from PIL import Image, ImageColor, ImageDraw, ImageFont

from workbench.core.errors import WorkbenchError
from workbench.core.recording import get_trial_lengths
from workbench.dmbd.evidence import describe_warning
from workbench.dmbd.views.animation_data import AnimationData, compute_range
from workbench.io.output_file import MOVIE_COMMENT, OutputFile
from workbench.io.relocation import list_recorded_inputs

_WIDTH, _SUPERSAMPLING, _FRAME_RATE, _MAX_FRAMES = 640, 2, 20, 400
_LEGEND_TOP, _LEGEND_LINE_HEIGHT = 552, 20
_SCATTER_BOX, _RASTER_BOX = (24, 32, 616, 440), (24, 464, 616, 544)  # left, top, right, bottom
_TEXT_COLOUR, _WARNING_COLOUR = "#333333", "#b34700"


def _compute_pixel_positions(data: AnimationData) -> tuple[np.ndarray, np.ndarray, float]:
    """Return supersampled pixel positions (frame, part, 2), the pendulums' pivots, and a part's radius."""
    values = np.stack([data.axes[name][0] for name in data.plane], axis=2)
    low, high = np.array([compute_range(values[..., axis]) for axis in range(2)]).T
    corner, size = np.array(_SCATTER_BOX[:2]), np.subtract(_SCATTER_BOX[2:], _SCATTER_BOX[:2])
    scale = 0.94 * size / (high - low + 2 * data.radius * data.is_spatial)
    scale = np.full(2, scale.min()) if data.is_spatial else scale

    def to_pixels(points: np.ndarray) -> np.ndarray:
        return _SUPERSAMPLING * (corner + size / 2 + (points - (low + high) / 2) * scale * [1, -1])

    pivots, radius = (data.get_part_coordinate("pivot"), data.radius) if data.is_spatial else (None, 0)
    pivots = np.empty((0, 2)) if pivots is None else to_pixels(np.column_stack([pivots, 0 * pivots]))
    return (
        to_pixels(values),
        pivots,
        _SUPERSAMPLING * (radius * scale[0] or np.clip(44 / np.sqrt(values.shape[1]), 1.5, 7)),
    )


def _lay_out_legend(data: AnimationData, colour_by: str, font: Any) -> list[tuple[int, float, str, str]]:
    """Return the player's legend as supersampled (x, y, kind, content): a disc, a ring or a text."""
    names, palette, index, _ = data.colourings[colour_by]
    entries: dict[str, list[tuple[str, str]]] = {}
    for label in np.unique(index):  # a class's roles are side by side
        entries.setdefault(names[label].split(",")[0], []).append(("disc", palette[label]))
    if data.show_rings and colour_by == "object":
        entries |= {"boundary": [("ring", _TEXT_COLOUR)], "interior": [("disc", _TEXT_COLOUR)]}
    left, _, right, _ = (_SUPERSAMPLING * edge for edge in _RASTER_BOX)
    x, y, items = left, _SUPERSAMPLING * (_LEGEND_TOP + _LEGEND_LINE_HEIGHT / 2), []
    for name, swatches in entries.items():
        if x > left and x + 26 * len(swatches) + font.getlength(name) > right:
            x, y = left, y + _SUPERSAMPLING * _LEGEND_LINE_HEIGHT
        for kind, content in (*swatches, ("text", name)):
            items.append((x, y, kind, content))
            x += font.getlength(name) + 30 if kind == "text" else 26
    return items


def _render_frames(data: AnimationData, colour_by: str) -> Iterator[Image.Image]:
    _, palette, index, probability = data.colourings[colour_by]
    opacity = 0.1 + 0.9 * probability[0, ..., None] ** 1.5
    part_colours = (
        255 + opacity * (np.array([ImageColor.getrgb(c) for c in palette])[index[0]] - 255)
    ).astype(np.uint8)
    show_rings = (data.colourings["class"].most_probable[0] == 1) & (
        data.show_rings and colour_by == "object"
    )
    positions, pivots, radius = _compute_pixel_positions(data)
    left, top, right, bottom = (_SUPERSAMPLING * edge for edge in _RASTER_BOX)

    font = ImageFont.load_default(_SUPERSAMPLING * 13)
    legend = _lay_out_legend(data, colour_by, font)
    background = Image.new(
        "RGB", (_SUPERSAMPLING * _WIDTH, int(legend[-1][1]) + _SUPERSAMPLING * 14), "white"
    )
    raster = Image.fromarray(part_colours.swapaxes(0, 1)[data.get_row_order(0)])
    background.paste(raster.resize((right - left, bottom - top), Image.Resampling.NEAREST), (left, top))
    draw = ImageDraw.Draw(background)
    caption = f"Trial {data.result['trial'].item()}: {data.plane[1]} against {data.plane[0]}"
    draw.text((left, top - 8), f"{caption}; below, each part over time", _TEXT_COLOUR, font, "ld")
    draw.text((left, 36), describe_warning(data.result), _WARNING_COLOUR, font, "lm")
    for x, y, kind, content in legend:
        if kind == "text":
            draw.text((x, y), content, _TEXT_COLOUR, font, "lm")
        else:
            draw.circle((x + 10, y), 10, "white" if kind == "ring" else content, content, 4)

    for frame, time in enumerate(data.result["time"].values):
        # A single part's past positions stay visible.
        if frame and positions.shape[1] == 1 and np.isfinite(positions[frame - 1]).all():
            ImageDraw.Draw(background).circle(
                tuple(positions[frame - 1, 0]), 2.5 * _SUPERSAMPLING, tuple(part_colours[frame - 1, 0])
            )
        image = background.copy()
        draw = ImageDraw.Draw(image)
        for part in np.flatnonzero(np.isfinite(positions[frame]).all(axis=1)):
            position, colour = tuple(positions[frame, part]), tuple(part_colours[frame, part])
            if len(pivots):
                draw.line([tuple(pivots[part]), position], "#999999", _SUPERSAMPLING)
            draw.circle(
                position, radius, "white" if show_rings[frame, part] else colour, colour, round(0.42 * radius)
            )
        cursor = left + (frame + 0.5) / len(positions) * (right - left)
        draw.line([cursor, top - 4, cursor, bottom + 4], _TEXT_COLOUR, 2 * _SUPERSAMPLING)
        draw.text((right, top - 8), f"t = {time:.6g}", _TEXT_COLOUR, font, "rd")
        yield image.reduce(_SUPERSAMPLING)


def _write_gif(frames: Iterator[Image.Image], path: Path) -> None:
    images = (frame.quantize(128, Image.Quantize.FASTOCTREE) for frame in frames)
    timing = {"duration": 1000 // _FRAME_RATE, "loop": 0}
    next(images).save(
        path, "GIF", save_all=True, append_images=images, optimize=False, comment=MOVIE_COMMENT, **timing
    )


def _write_mp4(frames: Iterator[Image.Image], path: Path) -> None:
    import av

    with av.open(path, "w", "mp4") as file:
        stream = file.add_stream("libx264", _FRAME_RATE, {"preset": "veryfast", "crf": "20"})
        codec, first = stream.codec_context, next(frames)
        (codec.width, codec.height), codec.pix_fmt = first.size, "yuv420p"
        file.metadata["comment"] = MOVIE_COMMENT
        for frame in chain([first], frames):
            file.mux(stream.encode(av.VideoFrame.from_image(frame)))
        file.mux(stream.encode())


def write_movie(
    result: xr.Dataset,
    path: str | os.PathLike[str],
    trial: int,
    colour_by: str | None,
    plane: tuple[str, str] | None = None,
    overwrite: bool = False,
) -> Path:
    writers, trial_lengths = {".gif": _write_gif, ".mp4": _write_mp4}, get_trial_lengths(result)
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise WorkbenchError(
            f"cannot write a movie called {Path(path).name!r}; end its name with .gif or .mp4"
        )
    if not 0 <= trial < len(trial_lengths) or not trial_lengths[trial]:
        raise WorkbenchError(f"trial={trial} has no steps; it is an index from 0 to {len(trial_lengths) - 1}")
    data = AnimationData(result, np.array([trial]), _MAX_FRAMES)
    if plane and plane != data.plane:
        data.plane, data.is_spatial = plane, False
    frames = _render_frames(data, data.select_colouring(colour_by))
    output = OutputFile(path, "movie", list_recorded_inputs(result.attrs), overwrite=overwrite)
    with output.write() as temporary_path:
        writers[suffix](frames, temporary_path)
    return output.path


def save_movie(
    result: xr.Dataset,
    path: str | os.PathLike[str],
    trial: int = 0,
    colour_by: str | None = None,
    *,
    overwrite: bool = False,
) -> Path:
    """Write the animation of one trial as a GIF or an MP4.

    Parameters
    ----------
    result : xarray.Dataset
        A result of the study, or the output of ``DMBD.label``.
    path : str or os.PathLike
        The output file, ending in ``.gif`` or ``.mp4``.
    trial : int, default 0
        The index of the trial, whatever its label. The movie shows the label.
    colour_by : {"class", "role", "object"}, optional
        By default, ``object`` if there are several, and otherwise ``class``.
    overwrite : bool, default False
        Also replace a file that is not an earlier movie of this function.

    Returns
    -------
    pathlib.Path
        The file that was written.
    """
    return write_movie(result, path, trial, colour_by, overwrite=overwrite)
