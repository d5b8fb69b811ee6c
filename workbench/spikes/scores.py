"""The log loss over time and the calibration of predicted spike probabilities."""

import numpy as np
from scipy.special import xlog1py, xlogy

from workbench.core.compilation import jit

_MAX_PERIODS, _MIN_SPIKES_PER_PERIOD, _MIN_SPIKES_PER_GROUP = 60, 30, 30
# The leading bits of a float sort probabilities into four levels an octave, from 2 ** -30 up.
_LEVEL_COUNT, _LEVEL_SHIFT = 120, 50
_FIRST_LEVEL = int(np.float64(2**-30).view(np.int64)) >> _LEVEL_SHIFT


@jit(error_model="numpy")
def _accumulate_scores(
    raster: np.ndarray,
    p: np.ndarray,
    period: np.ndarray,
    bits: np.ndarray,
    spikes: np.ndarray,
    levels: np.ndarray,
) -> None:
    float_bits = p.view(np.int64)
    for t in range(len(raster)):
        likelihood = 1.0
        for i in range(raster.shape[1]):
            likelihood *= p[t, i] if raster[t, i] else 1 - p[t, i]
            if likelihood < 1e-280:
                bits[period[t]] -= np.log2(likelihood)
                likelihood = 1.0
            level = (float_bits[t, i] >> _LEVEL_SHIFT) - _FIRST_LEVEL
            levels[level, 0] += 1
            levels[level, 1] += p[t, i]
            if raster[t, i]:
                levels[level, 2] += 1
                spikes[period[t], i] += 1
        bits[period[t]] -= np.log2(likelihood)


def compute_constant_rate_bits(spike_counts: np.ndarray, bin_counts: np.ndarray) -> np.ndarray:
    """Return each period's log loss in bits under each channel's mean rate over all periods.

    `spike_counts` is (period, channel), and `bin_counts` broadcasts against it.
    """
    rate = spike_counts.sum(axis=0) / bin_counts.sum(axis=0)
    return -(xlogy(spike_counts, rate) + xlog1py(bin_counts - spike_counts, -rate)).sum(axis=1) / np.log(2)


class ScoreAccumulator:
    """Running totals over `step_count` steps, which are divided into equal periods."""

    def __init__(self, step_count: int, channel_count: int, spike_count: int) -> None:
        period_count = max(1, min(_MAX_PERIODS, step_count, max(2, spike_count // _MIN_SPIKES_PER_PERIOD)))
        self.edges = np.arange(period_count + 1) * step_count // period_count
        self.bits, self.spikes = np.zeros(period_count), np.zeros((period_count, channel_count), np.int64)
        self.levels = np.zeros((_LEVEL_COUNT, 3))  # bins, expected spikes and spikes, by probability

    def add(self, first_step: int, raster: np.ndarray, p: np.ndarray) -> None:
        period = np.searchsorted(self.edges[1:], first_step + np.arange(len(raster)), side="right")
        _accumulate_scores(raster, p, period, self.bits, self.spikes, self.levels)

    def compute_calibration(self) -> np.ndarray:
        """Return rows of (bins, expected spikes, spikes), merging adjacent levels that have few spikes."""
        groups = [np.zeros(3)]
        for level in self.levels[self.levels[:, 0] > 0]:
            if groups[-1][1:].max() >= _MIN_SPIKES_PER_GROUP:
                groups.append(np.zeros(3))
            groups[-1] += level
        return np.array(groups)
