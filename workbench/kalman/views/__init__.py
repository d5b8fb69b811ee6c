"""Plots of a Kalman result."""

import xarray as xr

from workbench.kalman.views.decoding import draw_decoding, draw_tuning_curves
from workbench.kalman.views.diagnostics import draw_backtest, draw_fit
from workbench.kalman.views.forecast import FORECAST
from workbench.kalman.views.population import RASTERS, draw_population_scores
from workbench.kalman.views.states import STATES
from workbench.kalman.views.trajectories import TRAJECTORIES
from workbench.plotting.sections import Sections
from workbench.plotting.view import View


def build_sections(result: xr.Dataset) -> Sections:
    sections = {"Forecast": FORECAST, "States and gaps": STATES}
    if result.sizes.get("component", 0) > 1:
        sections["Trajectories"] = TRAJECTORIES
    if "rate" in result:
        sections |= {"Rasters": RASTERS, "Population scores": View(draw_population_scores)}
    sections |= {"Backtest": View(draw_backtest), "Fit": View(draw_fit)}
    if "decoded" in result:
        sections["Decoding"] = View(draw_decoding)
    if "tuning_mean" in result:
        sections["Tuning curves"] = View(draw_tuning_curves)
    return sections
