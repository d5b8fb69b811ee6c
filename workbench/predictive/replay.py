"""Replay one inference of a result's trained network, under other conditions."""

import contextlib
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import Diverged
from workbench.predictive.inference import Inference
from workbench.predictive.model import Network
from workbench.predictive.temporal_model import TemporalNetwork

REPLAY_STEPS = 60
STEP_SIZES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5)


class InferenceReplay:
    """Inference on a result's `scene` inputs: held-out images, or a recording's most surprising steps."""

    def __init__(self, result: xr.Dataset) -> None:
        self._result, self.names = result, result["scene"].values.tolist()
        self.is_temporal = "accuracy" not in result
        network_class, name = (TemporalNetwork, "network") if self.is_temporal else (Network, "generator")
        self.network = network_class.from_dataset(
            result, name, exact=False, adaptive=False, gate=0.0, window=1
        )
        self._precision = self.network.layers[-1].precision

    def run(
        self, scene: int, is_masked: Any = False, precision_factor: float = 1.0, **rules: Any
    ) -> Inference:
        """Record inference on one scene, with inputs masked and their learned precision multiplied."""
        observed = np.where(is_masked, np.nan, self._result["scene_input"].values[scene])
        names = [f"scene_previous_{level}" for level in range(len(self.network.sizes))]
        previous = [self._result[name].values[scene] for name in names] if self.is_temporal else None
        self.network.set(-1, precision=precision_factor * self._precision)
        return self.network.infer(
            None, observed, previous=previous, record=True, inference_steps=REPLAY_STEPS, **rules
        )

    def find_stable_step_size(self) -> float:
        """Return the entry of STEP_SIZES two below the largest at which F decreases at every step."""
        for index in range(len(STEP_SIZES) - 4, 2, -1):
            with contextlib.suppress(Diverged):
                history = self.run(0, inference_rate=STEP_SIZES[index]).history
                misfit = np.array([step.misfit.sum() for step in history])
                if (np.diff(misfit) <= 1e-4 * misfit[0]).all():
                    return STEP_SIZES[index - 2]
        return STEP_SIZES[0]
