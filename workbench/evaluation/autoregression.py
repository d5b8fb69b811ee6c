"""Ridge autoregression of each channel on its own past (AR), or on every channel's past (VAR).

A signal is (trial, time, channel), with channels of about unit scale and NaN for missing values and padding.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from workbench.evaluation.baselines import forecast_persistence

_MAX_WINDOWS = 50_000
_BLOCK_VALUES = 2**20
_STEPS_PER_COPY = 10
_MIN_COMPLETE_FRACTION = 0.25


def _gather_windows(signal: np.ndarray, trial: np.ndarray, last_step: np.ndarray, length: int) -> np.ndarray:
    """Return (window, step, channel), oldest step first. Steps before a trial's start repeat its first."""
    steps = np.maximum(last_step[:, None] + np.arange(1 - length, 1), 0)
    if not signal.flags.c_contiguous:
        return signal[trial[:, None], steps]
    return signal.reshape(-1, signal.shape[2]).take(steps + signal.shape[1] * trial[:, None], axis=0)


def _find_complete_windows(is_missing: np.ndarray, length: int) -> np.ndarray:
    """Return whether none of the latest `length` steps is missing. Time is axis 1."""
    has_gap, span = is_missing.copy(), 1
    while shift := min(span, length - span):  # each round doubles the steps that `has_gap` covers
        has_gap[:, shift:] |= has_gap[:, :-shift]
        span += shift
    return ~has_gap


def _iterate_last_steps(is_usable: np.ndarray, length: int, channel_count: int) -> Iterator[tuple]:
    """Yield blocks of the (trial, step) indices at which evenly spaced windows end."""
    trial, last_step = np.nonzero(is_usable & (np.arange(is_usable.shape[1]) >= length - 1))
    stride, block_size = 1 + len(trial) // _MAX_WINDOWS, 1 + _BLOCK_VALUES // (length * channel_count)
    trial, last_step = trial[::stride], last_step[::stride]
    for start in range(0, len(trial), block_size):
        yield trial[start : start + block_size], last_step[start : start + block_size]


def iterate_windows(signal: np.ndarray, is_usable: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Yield blocks of evenly spaced windows, whose last steps are in the (trial, time) mask `is_usable`."""
    for trial, last_step in _iterate_last_steps(is_usable, length, signal.shape[2]):
        yield _gather_windows(signal, trial, last_step, length)


def compute_window_moments(signal: np.ndarray, mean: np.ndarray, length: int) -> np.ndarray:
    """Return the second moments about `mean` of windows of `length` steps, flattened as (step, channel).

    Incomplete windows are omitted or, if few would remain, completed with each channel's previous value.
    """
    is_missing = np.isnan(signal)
    is_usable = ~is_missing.all(axis=2)
    is_complete = _find_complete_windows(is_missing.any(axis=2), length)
    if is_complete[:, length - 1 :].sum() >= _MIN_COMPLETE_FRACTION * is_usable[:, length - 1 :].sum():
        is_usable = is_complete
    total, count = np.zeros((length * len(mean),) * 2), 0
    for windows in iterate_windows(signal, is_usable, length):
        windows = windows if is_usable is is_complete else forecast_persistence(windows, mean)
        rows = windows.reshape(len(windows), -1) - np.tile(mean, length)
        total += rows.T @ rows
        count += len(rows)
    return total / max(count, 1)


def compute_channel_means(signal: np.ndarray) -> np.ndarray:
    """Return each channel's mean, or 0 if it has no values."""
    is_observed = ~np.isnan(signal)
    return signal.sum(axis=(0, 1), where=is_observed) / np.maximum(is_observed.sum(axis=(0, 1)), 1)


class Autoregression(NamedTuple):
    """A linear prediction of the next step from the latest `order` steps, about `mean`."""

    mean: np.ndarray  # (channel,)
    coefficients: np.ndarray  # (step, channel) for AR, (step, source, target) for VAR; oldest step first

    @property
    def order(self) -> int:
        return len(self.coefficients)

    def predict_next(self, windows: np.ndarray) -> np.ndarray:
        """Return the step after each of `windows` (window, step, channel). Both are relative to `mean`."""
        if self.coefficients.ndim == 2:
            return np.einsum("wsc,sc->wc", windows, self.coefficients)
        matrix = self.coefficients.reshape(-1, len(self.mean))
        return windows.reshape(len(windows), len(matrix)) @ matrix

    def iterate_forecasts(
        self, signal: np.ndarray, trial: np.ndarray, origin: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield the forecasts (origin, channel) 1, 2, ... steps after each (`trial`, `origin`).

        A missing value up to the origin is replaced by its own one-step forecast.
        """
        centred = np.subtract(signal, self.mean, order="C")
        centred[:, 0] = np.nan_to_num(centred[:, 0])
        last_origin = np.zeros(len(signal), int)
        np.maximum.at(last_origin, trial, origin)
        is_incomplete = np.isnan(centred).any(axis=2) & (np.arange(signal.shape[1]) <= last_origin[:, None])
        for step in np.flatnonzero(is_incomplete.any(axis=0)):
            trials = np.flatnonzero(is_incomplete[:, step])
            expected = self.predict_next(_gather_windows(centred, trials, np.array([step - 1]), self.order))
            centred[trials, step] = np.where(np.isnan(values := centred[trials, step]), expected, values)
        windows = _gather_windows(centred, trial, origin, self.order)
        while True:  # each round appends its forecasts in place
            steps = np.empty((len(windows), self.order + _STEPS_PER_COPY, len(self.mean)))
            steps[:, : self.order] = windows
            for start in range(_STEPS_PER_COPY):
                forecast = self.predict_next(steps[:, start : start + self.order])
                steps[:, start + self.order] = forecast
                yield forecast + self.mean
            windows = steps[:, _STEPS_PER_COPY:]


class LagMoments(NamedTuple):
    """The sufficient statistics of an autoregression, from which any ridge penalty is solved."""

    mean: np.ndarray  # (channel,)
    moments: np.ndarray  # (channel, step, step) for AR, and as `compute_window_moments` for VAR

    @classmethod
    def from_signal(cls, signal: np.ndarray, order: int, *, per_channel: bool) -> Self:
        mean = compute_channel_means(signal)
        if not per_channel:
            return cls(mean, compute_window_moments(signal, mean, order + 1))
        total, count = np.zeros((len(mean), order + 1, order + 1)), np.zeros(len(mean))
        is_missing = np.isnan(signal)
        is_complete = _find_complete_windows(is_missing, order + 1)
        channels = np.subtract(np.moveaxis(signal, 2, 0), mean[:, None, None], order="C")
        for trial, last_step in _iterate_last_steps(~is_missing.all(axis=2), order + 1, len(mean)):
            steps = (signal.shape[1] * trial + last_step)[:, None] + np.arange(-order, 1)
            rows, is_included = (
                channels.reshape(len(mean), -1).take(steps, axis=1),
                is_complete[trial, last_step].T,
            )
            rows[~is_included] = 0
            total += rows.mT @ rows
            count += is_included.sum(axis=1)
        return cls(mean, total / np.maximum(count, 1)[:, None, None])

    def solve(self, penalty: float, pooling: float = 0.0) -> Autoregression:
        """Return the fit with a ridge `penalty` per sample.

        For AR, `pooling` is the weight from 0 to 1 of the channels' average moments in each channel's fit.
        """
        if self.moments.ndim == 3:
            moments = (1 - pooling) * self.moments + pooling * self.moments.mean(axis=0)
            gram = moments[:, :-1, :-1] + penalty * np.eye(moments.shape[1] - 1)
            return Autoregression(self.mean, np.linalg.solve(gram, moments[:, :-1, -1:])[..., 0].T.copy())
        p = len(self.mean)
        gram = self.moments[:-p, :-p] + penalty * np.eye(len(self.moments) - p)
        return Autoregression(self.mean, np.linalg.solve(gram, self.moments[:-p, -p:]).reshape(-1, p, p))
