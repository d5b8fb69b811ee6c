"""The colours of the states, which the switching plots share."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.plotting import theme
from workbench.plotting.elements import make_line, make_plot

# After the theme's palette come colours after Paul Tol's muted scheme, which also show on a dark page.
_COLOURS = [*theme.PALETTE, "#7766CC", "#AA4499", "#999933", "#44AA99", "#CC6677"]


def get_state_colours(result: xr.Dataset) -> list[str]:
    return np.resize(_COLOURS, result.sizes["regime"]).tolist()


def overlay_states(
    result: xr.Dataset, points: list[tuple], x_label: str, y_label: str, **options: Any
) -> Any:
    """Return a line in each state's colour, through that state's `points` (x, y)."""
    lines = [
        make_line(x, y, colour, f"state {state}")
        for state, ((x, y), colour) in enumerate(zip(points, get_state_colours(result), strict=True))
    ]
    return make_plot(lines, x_label, y_label, **options)
