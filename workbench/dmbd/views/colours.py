"""One colour for each class, object and role, on every plot."""

import colorsys

import numpy as np
import xarray as xr
from PIL import ImageColor

from workbench.dmbd.structure import CLASS_KINDS
from workbench.plotting import theme

ENVIRONMENT_COLOUR = "#94a0b0"
KIND_COLOURS = dict(zip(CLASS_KINDS, [ENVIRONMENT_COLOUR, theme.ORANGE, theme.BLUE], strict=True))
# Okabe and Ito's colours, starting with those not in KIND_COLOURS, and then Paul Tol's muted ones.
_OBJECT_COLOURS = [
    theme.GREEN, theme.PINK, theme.SKY, theme.RED, theme.ORANGE, theme.BLUE,
    "#999933", "#AA4499", "#44AA99", "#DDCC77", "#CC6677", "#7766CC",
]  # fmt: skip


def get_object_colour(object_index: int) -> str:
    return _OBJECT_COLOURS[(object_index - 1) % len(_OBJECT_COLOURS)] if object_index else ENVIRONMENT_COLOUR


def get_class_kind(class_index: int) -> str:
    return CLASS_KINDS[class_index and 2 - class_index % 2]


def _shade_colour(colour: str, shade_offset: float) -> str:
    """Return `colour` lighter for `shade_offset` < 0 and darker for > 0, with a small hue shift."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*np.divide(ImageColor.getrgb(colour), 255))
    shade = colorsys.hls_to_rgb(
        (hue - 0.015 * shade_offset) % 1,
        0.53 - 0.15 * shade_offset + (lightness - 0.5) / 4,
        min(saturation, 0.85),
    )
    return "#" + bytes(round(255 * component) for component in shade).hex()


def get_member_colours(result: xr.Dataset, dimension: str) -> list[str]:
    """Return the colour of each role or latent: a shade of its class's, or its object's if several."""
    classes = result[f"{dimension}_class"].values
    has_several_objects = result.sizes["class"] > 3
    group, colours = (classes + 1) // 2 if has_several_objects else classes, []
    for index, group_index in enumerate(group):
        base = (
            get_object_colour(group_index)
            if has_several_objects
            else KIND_COLOURS[get_class_kind(group_index)]
        )
        members = np.flatnonzero(group == group_index)
        colours.append(
            _shade_colour(base, 2 * (index - members[0]) / (len(members) - 1) - 1)
            if len(members) > 1
            else base
        )
    return colours


def get_group_colours(result: xr.Dataset) -> dict[str, str]:
    """Return the colours of which `get_member_colours` are shades, by the name of the class or object."""
    if result.sizes["class"] <= 3:
        return KIND_COLOURS
    return {f"object {n}" if n else "environment": get_object_colour(n) for n in range(result.sizes["owner"])}


def get_member_names(result: xr.Dataset, dimension: str) -> list[str]:
    classes, names = result[f"{dimension}_class"].values, result["class"].values
    return [
        f"{names[c]}, {dimension} {index - np.argmax(classes == c) + 1}" for index, c in enumerate(classes)
    ]
