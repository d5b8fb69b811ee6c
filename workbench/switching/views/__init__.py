"""Plots of a switching result."""

import xarray as xr

from workbench.plotting.sections import Sections
from workbench.plotting.view import View
from workbench.switching.views.evidence import draw_evidence
from workbench.switching.views.forecast import FORECAST
from workbench.switching.views.profiles import draw_behaviour, draw_profiles
from workbench.switching.views.timeline import draw_timeline

# Each title, with a variable that its view needs.
_VIEWS = {
    "States": ("state", View(draw_timeline)),
    "Each state": ("state_mean", View(draw_profiles)),
    "Behaviour": ("behaviour", View(draw_behaviour)),
    "Evidence": ("test_loglik", View(draw_evidence)),
    "Forecast": ("forecast_mean", FORECAST),
}


def build_sections(result: xr.Dataset) -> Sections:
    return {title: view for title, (variable, view) in _VIEWS.items() if variable in result}
