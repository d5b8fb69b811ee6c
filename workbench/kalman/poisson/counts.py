"""Recognition, validation and preparation of spike counts."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaln

from workbench.core.backend import Array
from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.inference.poisson import Emission
from workbench.inference.trials import Trials
from workbench.kalman.sequences import Sequences

PSEUDO_COUNT = 0.1  # added to each unit's total, so that a silent unit has a finite log rate
_COUNT_UNITS, _AMBIGUOUS_UNITS = "spikes per bin", ("", "spike", "spikes", "count", "counts", "spike counts")
_MIN_ZERO_FRACTION, _FANO_RANGE = 0.01, (0.5, 2.5)
_MIN_SILENT_FRACTION, _MIN_ABSENT_SPIKES, _MIN_LATE_SPIKES = 0.1, 50, 10
_BLOCK_VALUES = 2**20
_COUNT_DTYPE = np.float32


def _get_step_blocks(data: Sequences) -> list[tuple[np.ndarray, ...]]:
    """Return the (trial, time) indices of the steps that are not padding, in blocks of bounded size."""
    steps = np.argwhere(data.mask.is_valid)
    return [
        tuple(block.T) for block in np.array_split(steps, 1 + len(steps) * data.y.shape[2] // _BLOCK_VALUES)
    ]


def _find_invalid_values(data: Sequences) -> np.ndarray:
    """Return one negative or fractional value of each channel, or NaN if it has none."""
    examples = np.full(data.y.shape[2], np.nan)
    if data.y.dtype.kind in "ub":
        return examples
    for block in _get_step_blocks(data):
        y = data.y[block]
        if (is_invalid := (y < 0) | (y > np.floor(y))).any():
            examples = np.fmin(examples, np.fmin.reduce(np.where(is_invalid, y, np.nan)))
    return examples


def validate_counts(data: Sequences, names: list | None = None) -> None:
    """Raise unless every observed value is a non-negative integer. `names` label unnamed channels."""
    examples = _find_invalid_values(data)
    if len(invalid := np.flatnonzero(~np.isnan(examples))):
        labels = data.schema.channels or names or range(len(examples))
        raise WorkbenchError(
            "observations=poisson needs non-negative integer counts, but channel "
            f"{format_name_list([f'{labels[index]} has {examples[index]:.9g}' for index in invalid])}; "
            "give counts per bin, or set observations=gaussian"
        )


def is_spike_counts(data: Sequences, units: str) -> bool:
    """Return whether the signal is non-negative integers that are labelled, or vary, as spike counts.

    Unlabelled counts have zeros, and the variance between consecutive steps is near the mean.
    """
    units = units.strip().lower()
    if units not in (_COUNT_UNITS, *_AMBIGUOUS_UNITS) or not np.isnan(_find_invalid_values(data)).all():
        return False
    if units == _COUNT_UNITS:
        return True
    totals, squares, zero_count, value_count = *np.zeros((2, data.y.shape[2])), 0, 0
    for trial, step in _get_step_blocks(data):
        y, previous = (data.y[trial[step > 0], step[step > 0] - lag].astype(float) for lag in (0, 1))
        totals += np.nansum(y + previous, axis=0)
        squares += np.nansum((y - previous) ** 2, axis=0)
        zero_count, value_count = zero_count + np.sum(y == 0), value_count + np.sum(y >= 0)
    if not (varies := squares > 0).any() or zero_count < _MIN_ZERO_FRACTION * value_count:
        return False
    return bool(_FANO_RANGE[0] <= np.median(squares[varies] / totals[varies]) <= _FANO_RANGE[1])


def mask_late_starts(data: Sequences) -> Sequences:
    """Return `data` with each unit that starts late missing before its first spike. Trials are in order.

    A start is late if the silence before it is long, and the unit's later rate predicts many spikes in it.
    """
    is_valid, y = data.mask.is_valid, data.y.copy()
    for channel in np.moveaxis(y, 2, 0):
        counts = channel[is_valid]
        first_step = int(np.argmax(counts > 0))
        if first_step > _MIN_SILENT_FRACTION * len(counts) and (
            np.count_nonzero(counts[:first_step] == 0) * np.mean(counts[first_step:] > 0) > _MIN_ABSENT_SPIKES
            and np.count_nonzero(counts > 0) > _MIN_LATE_SPIKES
        ):
            counts[:first_step] = np.nan
            channel[is_valid] = counts
    return Sequences(y, data.u, data.trial_lengths)


def compute_max_counts(data: Sequences) -> np.ndarray:
    """Return each unit's outlier threshold: 5 more than twice the 99th percentile of its nonzero counts."""
    channels = (channel[data.mask.is_valid] for channel in np.moveaxis(data.y, 2, 0))
    return 5.0 + 2 * np.array([np.quantile(np.append(y[y > 0], 1.0), 0.99, method="lower") for y in channels])


def compute_mean_counts(counts: Trials) -> np.ndarray:
    """Return each unit's mean count per observed step. It is positive."""
    step_counts = np.bincount(counts.pattern_index.ravel(), minlength=len(counts.patterns))
    observed_counts = np.einsum("k,kc->c", step_counts, counts.patterns)
    return (counts.y.sum(axis=(0, 1), dtype=float) + PSEUDO_COUNT) / np.maximum(observed_counts, 1)


def to_counts(data: Sequences, max_counts: np.ndarray) -> Trials:
    """Return `data` clipped at `max_counts`, with 0 in place of missing values and padding."""
    y = data.y.astype(_COUNT_DTYPE)
    np.minimum(np.fmax(y, 0, out=y), max_counts.astype(_COUNT_DTYPE), out=y)
    y[~data.mask.is_valid] = 0
    return data.to_trials()._replace(y=y)


class CountSums(NamedTuple):
    """The statistics of the ELBO's terms that do not depend on the states."""

    totals: Array  # (..., unit): Σ y
    input_moments: Array  # (..., unit, input): Σ y uᵀ
    log_factorials: Array  # (...): Σ log y!

    @classmethod
    def from_counts(cls, counts: Trials) -> Self:
        y = counts.y
        log_factorials = gammaln(y[y > 1].astype(float) + 1).sum()
        return cls(y.sum(axis=(0, 1), dtype=float), np.einsum("btp,btm->pm", y, counts.u), log_factorials)

    def compute_elbo_terms(self, emission: Emission) -> Array:
        """Return Σ y (D u + d) − log y!."""
        unit_terms = self.totals * emission.d + (self.input_moments * emission.D).sum(-1)
        return unit_terms.sum(-1) - self.log_factorials
