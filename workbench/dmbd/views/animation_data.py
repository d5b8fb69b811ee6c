"""The subset of a result that the player and the exported movies draw."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import make_choice_error
from workbench.core.recording import get_trial_lengths
from workbench.dmbd.views import colours

MAX_FRAMES, MAX_PARTS, MAX_FEATURES = 600, 2000, 6
PART_AXIS = "part"  # the axis of part indices
_PLANES = [("x", "y"), ("X", "Y"), ("pos0", "pos1"), ("pos_x", "pos_y"), ("position_x", "position_y")]


class Colouring(NamedTuple):
    names: list[str]
    colours: list[str]
    most_probable: np.ndarray  # (trial, frame, part)
    probability: np.ndarray


def make_stride_slice(count: int, limit: int) -> slice:
    return slice(None, None, -(-count // limit))


def _make_colouring(probability: np.ndarray, names: list[str], palette: list[str]) -> Colouring:
    probability = np.nan_to_num(probability)
    return Colouring(names, palette, probability.argmax(axis=3).astype(np.uint8), probability.max(axis=3))


class AnimationData:
    """Selected trials of a result, subsampled in time and in parts."""

    def __init__(self, result: xr.Dataset, trials: np.ndarray, max_frames: int = MAX_FRAMES) -> None:
        trial_lengths = get_trial_lengths(result)[trials]
        time_slice = make_stride_slice(trial_lengths.max(), max_frames)
        part_slice = make_stride_slice(result.sizes["channel"], MAX_PARTS)
        self.stride = int(time_slice.step)
        self.frame_counts = -(-trial_lengths // time_slice.step)
        self.result = subset = (
            result.assign_coords(trial=result["trial"].values, channel=result["channel"].values)
            .isel(time=slice(0, trial_lengths.max(), time_slice.step), channel=part_slice)
            .isel(trial=trials)
        )
        self.axes, self.plane, self.is_spatial = self._select_axes()

        class_probability, owner_count = subset["label_probability"].values, subset.sizes["owner"]
        kind_probability = np.stack(
            [
                class_probability[..., 0],
                class_probability[..., 1::2].sum(3),
                class_probability[..., 2::2].sum(3),
            ],
            axis=3,
        )
        owner_names = ["environment", *(f"object {n}" for n in range(1, owner_count))]
        self.colourings = {
            "class": _make_colouring(
                kind_probability, list(colours.KIND_COLOURS), list(colours.KIND_COLOURS.values())
            ),
            "role": _make_colouring(
                subset["role_probability"].values,
                colours.get_member_names(subset, "role"),
                colours.get_member_colours(subset, "role"),
            ),
            "object": _make_colouring(
                subset["object_probability"].values,
                owner_names,
                list(map(colours.get_object_colour, range(owner_count))),
            ),
        }
        self.colour_by = "object" if owner_count > 2 else "class"
        radius = subset["signal"].attrs.get("radius")
        self.radius = (
            float(radius) if isinstance(radius, float) else 0.0
        )  # of a part, in data units; 0 if unspecified
        # When colour encodes the object, rings distinguish boundaries from interiors.
        self.show_rings = bool((self.colourings["class"].most_probable == 2).any())

    def _select_axes(self) -> tuple[dict[str, np.ndarray], tuple[str, str], bool]:
        """Return the plottable axes, the initial pair, and whether that pair is spatial."""
        signal = self.result["signal"]
        names = [str(name) for name in signal["feature"].values]
        planes = [tuple(str(signal.attrs.get("plane", "")).split()), *_PLANES]
        plane = next((pair for pair in planes if len(pair) == 2 and set(pair) <= set(names)), None)
        selected = list(dict.fromkeys([*(plane or ()), *names]))[:MAX_FEATURES]
        axes = {name: signal.values[..., names.index(name)].astype(float) for name in selected}
        has_position = self.get_part_coordinate("position") is not None
        fixed_axis, position = (
            ("position", self.get_part_coordinate("position"))
            if has_position
            else (PART_AXIS, np.arange(signal.shape[2]))
        )
        axes.setdefault(fixed_axis, np.broadcast_to(np.asarray(position, float), signal.shape[:3]))
        if plane:
            return axes, (plane[0], plane[1]), True
        return (
            axes,
            (fixed_axis, names[0]) if has_position or len(selected) < 2 else (selected[0], selected[1]),
            False,
        )

    def select_colouring(self, name: str | None) -> str:
        """Return `name`, or the default if it is None. Raise if there is no such colouring."""
        if name and name not in self.colourings:
            raise make_choice_error("colouring", name, self.colourings)
        return name or self.colour_by

    def get_part_coordinate(self, name: str) -> np.ndarray | None:
        """Return a finite numeric coordinate of the parts, or None if there is none."""
        coordinate = self.result.coords.get(name)
        is_numeric = (
            coordinate is not None and coordinate.dims == ("channel",) and coordinate.dtype.kind in "iuf"
        )
        return (
            coordinate.values
            if coordinate is not None and is_numeric and np.isfinite(coordinate.values).all()
            else None
        )

    def get_row_order(self, trial: int) -> np.ndarray:
        """Return the raster's row order: by class for many moving parts, and otherwise unchanged."""
        part_count = self.result.sizes["channel"]
        if not self.is_spatial or part_count < 12:
            return np.arange(part_count)
        role = self.colourings["role"].most_probable[trial, : self.frame_counts[trial]]
        classes = self.result["role_class"].values[role]
        return np.lexsort([classes.mean(axis=0), classes[-1]])


def compute_range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    return (low, high) if high > low else (low - abs(low) - 0.5, high + abs(high) + 0.5)
