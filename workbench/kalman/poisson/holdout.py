"""Segments of a recording, the values that scoring withholds from them, and bits per spike."""

from typing import NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.evaluation.metrics import divide_or_nan
from workbench.kalman.sequences import Sequences

GROUP_COUNT = 4
_MAX_SEGMENT_STEPS, _MIN_SEGMENT_STEPS, _MIN_SEGMENT_COUNT = 200, 8, 10
_ORIGIN_SPACING = 40  # steps between the forecast origins that a long segment provides
_MIN_RATE = 1e-9


def cut_segments(data: Sequences, max_values: int, first_step: np.ndarray | int = 0) -> Sequences:
    """Return the trials from `first_step` as float32, with long ones cut into segments.

    If they hold more than `max_values` values, evenly spaced segments are kept.
    """
    first_step = np.broadcast_to(first_step, len(data.y))
    lengths = data.trial_lengths - first_step
    max_length = np.clip(lengths.sum() // _MIN_SEGMENT_COUNT, _MIN_SEGMENT_STEPS, _MAX_SEGMENT_STEPS)
    segment_counts = -(-lengths // max_length)
    trial = np.repeat(np.arange(len(lengths)), segment_counts)
    index = np.arange(len(trial)) - (segment_counts.cumsum() - segment_counts)[trial]
    start, stop = (
        first_step[trial] + i * lengths[trial] // segment_counts[trial] for i in (index, index + 1)
    )
    max_count = max(max_values // (data.y.shape[2] * (stop - start).max(initial=1)), _MIN_SEGMENT_COUNT)
    kept = np.linspace(0, len(trial) - 1, min(len(trial), max_count)).round().astype(int)
    segments = data.gather_blocks(trial[kept], start[kept], stop[kept])
    return Sequences(segments.y.astype(np.float32), segments.u, segments.trial_lengths)


def find_validation_segments(segments: Sequences, period: int) -> np.ndarray:
    """Return the mask of every `period`-th segment, or of the last one if there are fewer."""
    return np.arange(len(segments.y)) % period == min(period, len(segments.y)) - 1


class Holdout(NamedTuple):
    """The values that a prediction must not see: some units at every step, or every unit's last steps."""

    units: np.ndarray  # (unit,) mask
    horizon: int = 0  # the number of last steps, up to a third of a segment; 0 is every step

    def find_steps(self, data: Sequences) -> np.ndarray:
        """Return the (segment, time) mask of the withheld steps."""
        lengths, is_valid = data.trial_lengths, data.mask.is_valid
        first_step = lengths - np.minimum(self.horizon, -(-lengths // 3)) if self.horizon else 0 * lengths
        return is_valid & (np.arange(data.y.shape[1]) >= first_step[:, None])

    def list_truncations(self, data: Sequences) -> list[Sequences]:
        """Return `data` and, for forward prediction, truncations whose ends are further origins."""
        cuts = range(_ORIGIN_SPACING, data.y.shape[1] - _ORIGIN_SPACING // 2, _ORIGIN_SPACING)
        return [data, *(data.truncate_trials(np.array(cut)) for cut in cuts if self.horizon)]

    def mask_data(self, data: Sequences) -> Sequences:
        """Return a copy of `data` in which the withheld values are missing."""
        y = np.where(self.find_steps(data)[..., None] & self.units, np.nan, data.y)
        return Sequences(y, data.u, data.trial_lengths)

    def select(self, values: np.ndarray, data: Sequences) -> np.ndarray:
        """Return the withheld entries of (segment, time, unit) `values`, as (step, unit)."""
        return values[..., self.units][self.find_steps(data)]


def make_holdouts(unit_count: int, horizon: int) -> list[Holdout]:
    """Return the co-smoothing holdouts, of every GROUP_COUNT-th unit, and then that of forward prediction."""
    group = np.arange(unit_count) % GROUP_COUNT
    groups = [Holdout(group == index) for index in range(min(GROUP_COUNT, unit_count))]
    return [*groups, Holdout(np.ones(unit_count, bool), horizon)]


def compute_loglik_gains(rates: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each count's Poisson log-likelihood above that of its unit's mean in `counts`, in bits.

    Units are on the last axis. The gain of a missing count is 0.
    """
    axes, is_observed = tuple(range(counts.ndim - 1)), ~np.isnan(counts)
    null_rates = np.nansum(counts, axes, float) / np.maximum(is_observed.sum(axes), 1)
    rates, null_rates = np.maximum(rates, _MIN_RATE), np.maximum(null_rates, _MIN_RATE)
    return np.where(is_observed, counts * np.log(rates / null_rates) - rates + null_rates, 0) / np.log(2)


def compute_bits_per_spike(rates: np.ndarray, counts: np.ndarray) -> float:
    """Return the Poisson log-likelihood above that of each unit's mean count, in bits per spike.

    Parameters
    ----------
    rates, counts : array_like
        The expected and the observed counts, with units on the last axis. NaN in ``counts`` is skipped.

    Returns
    -------
    float
        Bits per spike (Pei et al. 2021), or NaN if there are no spikes. Higher is better.
    """
    rates, counts = np.asarray(rates, float), np.asarray(counts, float)
    if rates.shape != counts.shape:
        raise WorkbenchError(f"rates has shape {rates.shape} but counts has {counts.shape}")
    return float(divide_or_nan(compute_loglik_gains(rates, counts).sum(), np.nansum(counts)))
