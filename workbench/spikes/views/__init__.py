"""Plots of a spike result."""

import xarray as xr

from workbench.plotting.sections import Sections
from workbench.plotting.view import View
from workbench.spikes.views.learning import draw_learning
from workbench.spikes.views.raster import RASTER
from workbench.spikes.views.sizes import draw_sizes
from workbench.spikes.views.weights import WEIGHTS


def build_sections(_result: xr.Dataset) -> Sections:
    return {"Raster": RASTER, "Learning": View(draw_learning), "Weights": WEIGHTS, "Sizes": View(draw_sizes)}
