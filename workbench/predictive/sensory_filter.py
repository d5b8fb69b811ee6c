"""Each channel's prediction from its own past. The temporal network predicts what remains."""

from typing import NamedTuple, Self

import numpy as np
import xarray as xr

from workbench.evaluation.autoregression import Autoregression

MAX_GAP_STEPS = 200


def find_long_gaps(y: np.ndarray) -> np.ndarray:
    """Return the mask of the (trial, time, channel) values that follow MAX_GAP_STEPS missing steps."""
    is_long_gap = np.zeros(y.shape, bool)
    if (is_missing := np.isnan(y)).any():
        missing_counts = np.pad(is_missing.cumsum(axis=1, dtype=np.int32), ((0, 0), (1, 0), (0, 0)))[:, :-1]
        recent_counts = missing_counts[:, MAX_GAP_STEPS:] - missing_counts[:, :-MAX_GAP_STEPS]
        is_long_gap[:, MAX_GAP_STEPS:] = recent_counts == MAX_GAP_STEPS
    return is_long_gap


class SensoryFilter(NamedTuple):
    """A per-channel autoregression, in SDs of each channel."""

    model: Autoregression

    def predict(self, y: np.ndarray) -> np.ndarray:
        """Return each step of the (trial, time, channel) `y` as predicted from the steps before it.

        A missing value is replaced by its own prediction or, far into a gap, by the mean.
        """
        mean, coefficients = self.model
        is_missing = np.isnan(y)
        is_replaced = find_long_gaps(y) | (np.arange(y.shape[1]) == 0)[:, None]
        y = np.where(is_missing & is_replaced, mean, y)
        trial, step = np.nonzero(np.isnan(y).any(axis=2))
        if len(step):
            forecast = next(self.model.iterate_forecasts(y, trial, step - 1))
            y[trial, step] = np.where(np.isnan(y[trial, step]), forecast, y[trial, step])
        centred = np.pad(y - mean, ((0, 0), (len(coefficients), 0), (0, 0)), "edge")
        prediction = np.zeros(y.shape)
        for index, weights in enumerate(coefficients):
            prediction[:, 1:] += weights * centred[:, index + 1 : index + y.shape[1]]
        return prediction + mean

    def to_variables(self) -> dict[str, tuple]:
        return {
            "sensory_centre": ("varying_channel", self.model.mean),
            "sensory_weights": (("sensory_lag", "varying_channel"), self.model.coefficients[::-1]),
        }

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self | None:
        if "sensory_weights" not in dataset:
            return None
        return cls(Autoregression(dataset["sensory_centre"].values, dataset["sensory_weights"].values[::-1]))
