"""A Bayesian filter on a grid, with Poisson tuning curves (Zhang et al. 1998) and learned transitions.

A grid covers one variable, or a pair such as x and y. A state is a bin and a direction of movement, so that
the filter has momentum, and directional cells have a tuning curve for each direction.
"""

from typing import NamedTuple

import numpy as np
import scipy  # which imports a submodule when it is first used

from workbench.core.compilation import jit
from workbench.inference.trials import sum_by_entry
from workbench.kalman.decoding.data import (
    Behaviour,
    Steps,
    embed_angles,
    estimate_correlation_steps,
    invert_embedding,
)

BIN_COUNT, DIRECTION_COUNT = 72, 3
LIKELIHOOD_WEIGHTS = (0.7, 0.25)  # below 1 discounts spikes that are more variable than Poisson

_TUNING_SD = 0.8  # in bins
_PRIOR_STEPS = 2.0  # the weight of the pooled rate in each bin's rate
_JUMP_PROBABILITY = 1e-4  # of a jump to any state, so that the filter can recover from an error


@jit(fastmath=True)
def _filter_states(
    likelihood: np.ndarray, is_start: np.ndarray, prior: np.ndarray, transition: np.ndarray
) -> None:
    """Overwrite the (step, state) `likelihood` with the filtered state probabilities."""
    # Explicit loops compile several times faster than array expressions.
    predicted = prior.copy()
    for t in range(len(likelihood)):
        total = np.float32(0)
        for state in range(len(prior)):
            likelihood[t, state] *= prior[state] if is_start[t] else predicted[state]
            total += likelihood[t, state]
            predicted[state] = 0
        for state in range(len(prior)):
            likelihood[t, state] = probability = likelihood[t, state] / total
            if probability > 1e-6:
                for next_state in range(len(prior)):
                    predicted[next_state] += probability * transition[state, next_state]


class BayesianDecoder(NamedTuple):
    grid_index: np.ndarray  # (variable,)
    centres: np.ndarray  # (variable, bin)
    rates: np.ndarray  # (grid, state, channel), in spikes per bin
    occupancy: np.ndarray  # (grid, state)
    transition: np.ndarray  # (grid, state, state)
    periods: np.ndarray
    likelihood_weight: float

    def decode(self, steps: Steps, rows: np.ndarray) -> np.ndarray:
        counts, is_start = steps.signal[rows].astype(np.float32), steps.find_segment_starts(rows)
        is_missing = np.isnan(counts)
        counts[is_missing] = 0
        decoded = np.empty((len(rows), len(self.centres)))
        for grid, rates in enumerate(self.rates):
            expected_total = ~is_missing @ rates.T if is_missing.any() else rates.sum(axis=1)
            loglik = float(self.likelihood_weight) * (counts @ np.log(rates).T - expected_total)
            posterior = np.exp(np.maximum(loglik - loglik.max(axis=1, keepdims=True), -40))
            _filter_states(posterior, is_start, self.occupancy[grid], self.transition[grid])
            marginal = posterior.reshape(len(rows), DIRECTION_COUNT, -1).sum(axis=1)
            for index in np.flatnonzero(self.grid_index == grid):
                decoded[:, index] = _estimate_value(marginal, self.centres[index], self.periods[[index]])
        return decoded


def _estimate_value(probabilities: np.ndarray, centres: np.ndarray, period: np.ndarray) -> np.ndarray:
    """Return the mean of the middle half of each row's distribution or, for an angle, its circular mean."""
    if period:
        return invert_embedding(probabilities @ embed_angles(centres[:, None], period), period)[:, 0]
    order = np.argsort(centres)
    cumulative = probabilities[:, order].cumsum(axis=1).clip(0.25, 0.75)
    return 2 * np.diff(cumulative, axis=1, prepend=0.25) @ centres[order]


def _choose_centres(values: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return (bin, variable) centres. Those of a pair are the busiest cells of a square grid."""
    if periods.any():
        return np.linspace([0], periods, BIN_COUNT, endpoint=False)
    low, high = np.quantile(values, [0.001, 0.999], axis=0)
    if len(periods) == 1 or (low == high).all():
        return np.linspace(low, high, BIN_COUNT)
    for cell_count in range(BIN_COUNT, 1, -2):  # the finest grid whose busiest cells hold 97% of the steps
        width = (high - low).max() / cell_count
        cells = ((values - low) // width).clip(0, cell_count - 1).astype(int) @ [BIN_COUNT, 1]
        occupancy = np.bincount(cells, minlength=BIN_COUNT**2)
        busiest = np.argsort(-occupancy, kind="stable")[:BIN_COUNT]
        if occupancy[busiest].sum() >= 0.97 * len(values):
            break
    return low + width * (np.column_stack(np.divmod(busiest, BIN_COUNT)) + 0.5)


def _assign_directions(values: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return each step's tertile of velocity along the principal axis of `values`."""
    if periods.any():
        path = np.unwrap(values[:, 0], period=periods[0])
    else:
        path = values @ np.linalg.eigh(np.atleast_2d(np.cov(values.T)))[1][:, -1]
    smoothing_steps = np.clip(estimate_correlation_steps(np.diff(path)[:, None]) / 4, 0.5, 100)
    velocity = scipy.ndimage.gaussian_filter1d(path, smoothing_steps, order=1, mode="nearest")
    return np.searchsorted(np.quantile(velocity, [1 / 3, 2 / 3]), velocity)


def _fit_grid(
    counts: np.ndarray, values: np.ndarray, is_start: np.ndarray, periods: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return one grid's centres, rates, occupancy and transition matrix."""
    centres = _choose_centres(values, periods)
    points = embed_angles(centres, periods)
    distances = np.linalg.norm(points - points[:, None], axis=2)
    bin_width = np.median(np.sort(distances, axis=1)[:, 1]) or 1
    kernel = np.exp(-0.5 * (distances / (_TUNING_SD * bin_width)) ** 2)
    kernel /= kernel.sum(axis=1, keepdims=True)
    states = (
        BIN_COUNT * _assign_directions(values, periods)
        + scipy.spatial.KDTree(points).query(embed_angles(values, periods))[1]
    )
    state_count = DIRECTION_COUNT * BIN_COUNT
    spikes, exposure = (
        kernel @ sum_by_entry(array, states, state_count).reshape(DIRECTION_COUNT, BIN_COUNT, -1)
        for array in (np.fmax(counts, 0), (counts >= 0).astype(np.float32))
    )
    # Each direction's curve is shrunk towards the curve of all directions, and that towards the mean rate.
    rates = (spikes.sum(axis=(0, 1)) + 0.5) / (exposure.sum(axis=(0, 1)) + 1)
    rates = (spikes.sum(axis=0) + _PRIOR_STEPS * rates) / (exposure.sum(axis=0) + _PRIOR_STEPS)
    rates = (spikes + 5 * _PRIOR_STEPS * rates) / (exposure + 5 * _PRIOR_STEPS)

    occupancy = (np.bincount(states, minlength=state_count) + 0.1) / (len(values) + 0.1 * state_count)
    transition = np.kron(np.full((DIRECTION_COUNT,) * 2, 1 / DIRECTION_COUNT), kernel)  # a pseudo-count
    origin = np.flatnonzero(~is_start[1:])
    np.add.at(transition, (states[origin], states[origin + 1]), 1)
    transition *= (1 - _JUMP_PROBABILITY) / transition.sum(axis=1, keepdims=True)
    return centres, rates.reshape(len(occupancy), -1), occupancy, transition + _JUMP_PROBABILITY * occupancy


def fit_bayesian(steps: Steps, behaviour: Behaviour, rows: np.ndarray) -> list[BayesianDecoder]:
    """Return a decoder for each likelihood weight, fitted to the known steps among `rows`."""
    rows, grid_index = rows[behaviour.is_known[rows]], behaviour.assign_grids()
    counts, is_start = steps.signal[rows].astype(np.float32), steps.find_segment_starts(rows)
    centres, fits = np.empty((len(grid_index), BIN_COUNT)), []
    for is_member in grid_index == np.unique(grid_index)[:, None]:
        grid_centres, *fit = _fit_grid(
            counts, behaviour.values[rows][:, is_member], is_start, behaviour.periods[is_member]
        )
        centres[is_member] = grid_centres.T
        fits.append(fit)
    rates, occupancy, transition = (np.array(arrays, np.float32) for arrays in zip(*fits, strict=True))
    return [
        BayesianDecoder(grid_index, centres, rates, occupancy, transition, behaviour.periods, weight)
        for weight in LIKELIHOOD_WEIGHTS
    ]
