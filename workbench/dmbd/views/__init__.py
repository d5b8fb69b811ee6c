"""Plots of a DMBD result."""

from typing import Any

import xarray as xr

from workbench.dmbd.views.diagnostics import ROLES, draw_restarts, draw_structure
from workbench.dmbd.views.movie import save_movie
from workbench.dmbd.views.player import ANIMATION, animation, build_preview_player
from workbench.plotting.sections import Sections
from workbench.plotting.theme import make_card
from workbench.plotting.view import View

__all__ = ["animation", "build_sections", "draw_preview", "save_movie"]


def build_sections(_result: xr.Dataset) -> Sections:
    return {
        "Animation": ANIMATION,
        "Restarts": View(draw_restarts),
        "Structure": View(draw_structure),
        "Roles": ROLES,
    }


def draw_preview(partial_result: xr.Dataset) -> Any:
    return make_card(
        "Current labels", "From the restart with the highest ELBO.", build_preview_player(partial_result)
    )
