"""The sparse design matrix of a spike-history GLM, stored as a list of spikes."""

from typing import NamedTuple, Self

import numpy as np

from workbench.core.compilation import jit


class SpikeHistory(NamedTuple):
    """The occupied bins of concatenated trials, in time order.

    The regressors of step t are the spikes from ``first[t]`` up to ``stop[t]``. They are indexed as the last
    `history` steps are when flattened, oldest first.
    """

    positions: np.ndarray  # indices into the flattened (time, channel) raster
    first: np.ndarray
    stop: np.ndarray
    history: int
    channel_count: int

    @classmethod
    def from_raster(cls, raster: np.ndarray, trial_lengths: np.ndarray, history: int) -> Self:
        positions, steps = np.flatnonzero(raster), np.arange(len(raster))
        stop = np.searchsorted(positions, steps * raster.shape[1])
        trial_start = np.repeat(np.cumsum(trial_lengths) - trial_lengths, trial_lengths)
        return cls(positions, stop[np.maximum(steps - history, trial_start)], stop, history, raster.shape[1])

    @property
    def regressor_count(self) -> int:
        return self.history * self.channel_count


@jit(forceinline=True)
def get_regressor_index(design: SpikeHistory, step: int, spike_index: int) -> int:
    return design.positions[spike_index] - (step - design.history) * design.channel_count
