"""Plots of a pair-operator result."""

import xarray as xr

from workbench.pairs.views.brain import draw_brain, has_coordinates
from workbench.pairs.views.checklist import draw_gate
from workbench.pairs.views.comparisons import draw_ablation, draw_calibration, draw_rankings
from workbench.pairs.views.matrices import SUBJECTS, draw_partial_correlation, draw_softmax_map
from workbench.pairs.views.pair_map import PAIR_MAP
from workbench.plotting.sections import Sections
from workbench.plotting.view import View


def build_sections(result: xr.Dataset) -> Sections:
    return {
        "Pair map": PAIR_MAP,
        **({"Brain": View(draw_brain)} if has_coordinates(result) else {}),
        **({"Subjects": SUBJECTS} if "subject_coupling" in result else {}),
        **(
            {"Partial correlation": View(draw_partial_correlation)} if "partial_correlation" in result else {}
        ),
        "Baselines": View(draw_rankings),
        "Ablation": View(draw_ablation),
        "Calibration": View(draw_calibration),
        "Evidence gate": View(draw_gate),
        "Softmax view": View(draw_softmax_map),
    }
