"""Simple forecasts that models are compared with."""

import numpy as np


def forecast_persistence(signal: np.ndarray, fallback: np.ndarray | float = 0.0) -> np.ndarray:
    """Return the forecast made at each step for all later steps: each channel's latest observed value.

    `signal` is (trial, time, channel), with NaN for missing values. `fallback` is used until a channel has
    been observed.
    """
    steps = np.where(np.isnan(signal), 0, np.arange(signal.shape[1])[:, None])
    latest = np.take_along_axis(signal, np.maximum.accumulate(steps, axis=1), axis=1)
    return np.where(np.isnan(latest), fallback, latest)
