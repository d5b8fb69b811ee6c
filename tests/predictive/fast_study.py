"""Settings and a patch that make a study quick."""

from functools import partial
from unittest import mock

from workbench.predictive import baselines

FAST_SETTINGS = {"epochs": 2, "hidden": [6, 3], "batch": 16}

# A decorator for tests that do not compare with the Kalman baseline, whose fit is most of a small study.
limit_kalman_baseline = mock.patch.object(
    baselines, "identify", partial(baselines.identify, states=1, iterations=2)
)
