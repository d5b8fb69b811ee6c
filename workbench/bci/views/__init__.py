"""Plots of a BCI result."""

import xarray as xr

from workbench.bci.views.cells import CELLS
from workbench.bci.views.heat_map import make_sweep_view
from workbench.bci.views.learning import LEARNING
from workbench.bci.views.scores import SCORECARD, format_scorecard_html
from workbench.plotting.sections import Sections

__all__ = ["CELLS", "LEARNING", "SCORECARD", "build_sections", "format_scorecard_html", "make_sweep_view"]


def build_sections(result: xr.Dataset) -> Sections:
    """Return the sections for which `result` has variables."""
    sections = {"Learning": LEARNING} if "success_rate" in result else {}
    return sections | ({"Scorecard": SCORECARD} if "effect" in result else {}) | {"Cells": CELLS}
