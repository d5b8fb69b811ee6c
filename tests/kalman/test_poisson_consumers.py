"""The studies that are built on a Gaussian model refuse a Poisson one."""

import numpy as np
import pytest

import workbench as wb
from workbench.kalman import identify
from workbench.planning import plan
from workbench.predictive import TemporalNetwork


def test_log_rates_are_not_taken_for_linear_outputs():
    model = identify(
        np.random.default_rng(0).poisson(1, (200, 4)), states=1, iterations=1, observations="poisson"
    )
    with pytest.raises(wb.WorkbenchError, match="needs Gaussian observations"):
        plan(model, start=[0], goal=[1], horizon=3)
    with pytest.raises(wb.WorkbenchError, match="needs Gaussian observations"):
        TemporalNetwork.from_state_space(model)
