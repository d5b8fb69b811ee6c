"""Plots of a predictive coding result."""

import xarray as xr

from workbench.plotting.sections import Sections
from workbench.plotting.view import View
from workbench.predictive.views.images import draw_reconstructions
from workbench.predictive.views.inference import INFERENCE
from workbench.predictive.views.surprise import draw_prediction, draw_surprise
from workbench.predictive.views.training import draw_training


def build_sections(result: xr.Dataset) -> Sections:
    shared = {"Inference": INFERENCE, "Training": View(draw_training)}
    if "accuracy" in result:
        return shared | {"Denoise and complete": View(draw_reconstructions)}
    return {"Surprise": View(draw_surprise), "Prediction": View(draw_prediction)} | shared
