"""The encoder's search for each channel's partner: the earlier channel, and the lag, that best predict it.

The choice is written into the stream, so this search can improve without a new format.
"""

import numpy as np

from workbench.core.compilation import jit
from workbench.spikes.format1.arithmetic import ONE, floor_log2, jit_inline, log2
from workbench.spikes.format1.context_model import LAG_COUNT, PARTNER_COUNT

_MAX_SAMPLED_SPIKES, _MAX_PAIRS_PER_BIN = 4096, 2  # for each channel
_MIN_SAVING = 20 * ONE  # coding a partner costs 15 bits, and its weights must be learned


@jit_inline
def _compute_log_likelihood_ratio(observed: int, expected: int) -> int:
    """Return the Poisson log-likelihood ratio of `observed` above `expected`, which is in 256ths."""
    if observed * ONE <= expected:
        return 0
    return observed * (log2(observed * ONE) - log2(expected + 1)) - (observed * ONE - expected) * 369 // ONE


@jit_inline
def _count_coincidences(spike_masks: np.ndarray, spike_steps: np.ndarray, coincidences: np.ndarray) -> None:
    for step in spike_steps:
        for lag in range(LAG_COUNT):
            bits = np.int64(spike_masks[step + LAG_COUNT - 1 - lag])
            while bits:
                coincidences[floor_log2(bits & -bits), lag] += 1
                bits &= bits - 1


@jit_inline
def _estimate_saving(coincidences: np.ndarray, expected: int) -> tuple[int, int]:
    """Return the bits saved by a peak at one lag plus an excess over all lags, and the lag to use."""
    peak_lag = total = 0
    for lag in range(LAG_COUNT):
        total += coincidences[lag]
        peak_lag = lag if coincidences[lag] > coincidences[peak_lag] else peak_lag
    peak_saving = _compute_log_likelihood_ratio(
        coincidences[peak_lag], max(expected, total * ONE // LAG_COUNT)
    )
    broad_saving = _compute_log_likelihood_ratio(total, LAG_COUNT * expected) // LAG_COUNT
    return peak_saving + broad_saving, peak_lag if peak_saving > max(
        broad_saving, _MIN_SAVING // 2
    ) else LAG_COUNT // 2


@jit(error_model="numpy")
def choose_partners(step_count: int, offsets: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return each channel's LAG_COUNT × partner_offset + lag + LAG_COUNT / 2, or -1 for no change."""
    choices = np.zeros(len(offsets) - 1, np.int64)
    spike_masks = np.zeros(
        step_count + LAG_COUNT, np.uint32
    )  # a bit for each of the last 32 channels, in each bin
    for channel in range(len(choices)):
        spike_steps = steps[offsets[channel] : offsets[channel + 1]]
        first_candidate = max(channel - PARTNER_COUNT, 0)
        best_saving = _MIN_SAVING
        choices[channel], candidate_spike_count = -1, offsets[channel] - offsets[first_candidate]
        if candidate_spike_count and len(spike_steps):
            sample_size = max(
                1,
                min(
                    _MAX_SAMPLED_SPIKES,
                    _MAX_PAIRS_PER_BIN * step_count * step_count // (LAG_COUNT * candidate_spike_count),
                ),
            )
            sample = spike_steps[:: -(-len(spike_steps) // sample_size)]
            coincidences = np.zeros((PARTNER_COUNT, LAG_COUNT), np.int64)
            _count_coincidences(spike_masks, sample, coincidences)
            for candidate in range(first_candidate, channel):
                expected = len(sample) * (offsets[candidate + 1] - offsets[candidate]) * ONE // step_count
                saving, lag = _estimate_saving(coincidences[candidate % PARTNER_COUNT], expected)
                if saving > best_saving:
                    best_saving, choices[channel] = saving, LAG_COUNT * (channel - 1 - candidate) + lag
        bit = np.uint32(1 << channel % PARTNER_COUNT)
        if channel >= PARTNER_COUNT:
            for step in steps[offsets[first_candidate] : offsets[first_candidate + 1]]:
                spike_masks[step + LAG_COUNT // 2 - 1] &= ~bit
        for step in spike_steps:
            spike_masks[step + LAG_COUNT // 2 - 1] |= bit
    return choices
