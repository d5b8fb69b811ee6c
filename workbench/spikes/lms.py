"""The compiled steps of the online predictor, which learns by a fixed-step gradient (LMS) rule."""

import numpy as np
from numba import njit

from workbench.core.compilation import jit

_MAX_LOGIT = 20.0


@njit(forceinline=True, error_model="numpy")
def compute_sigmoid(logit: float) -> float:
    """Return the sigmoid to 1e-14. Unlike libm's exp, this vectorises and is the same on every processor."""
    x = min(max(logit, -_MAX_LOGIT), _MAX_LOGIT) / 32
    square = x * x
    even = ((square + 840) * square + 75600) * square + 665280
    odd = ((42 * square + 10080) * square + 332640) * x
    numerator, denominator = even + odd, even - odd  # their ratio is the [6/6] Padé approximant of exp(x)
    for _ in range(5):
        numerator, denominator = numerator * numerator, denominator * denominator
    return numerator / (numerator + denominator)


@jit(nogil=False, forceinline=True, error_model="numpy", _nrt=False)
def predict_step(columns: np.ndarray, bias: np.ndarray, active: np.ndarray, p: np.ndarray) -> None:
    for i in range(len(p)):
        p[i] = bias[i]
    for column in active:
        for i in range(len(p)):
            p[i] += columns[column, i]
    for i in range(len(p)):
        p[i] = compute_sigmoid(p[i])


@jit(error_model="numpy", _nrt=False)
def predict_and_update(
    columns: np.ndarray,
    bias: np.ndarray,
    active: np.ndarray,
    active_count: int,
    delta: np.ndarray,
    learning_rate: float,
    xor_threshold: float,
    raster: np.ndarray,
    p: np.ndarray,
) -> int:
    """Predict each step into `p`, then update the weights. Return the new `active_count`.

    `columns` is Wᵀ, and the history h is 1 at active[:active_count]. A bin of `raster` is inverted where
    p exceeds `xor_threshold`.
    """
    channel_count = len(bias)
    for t in range(len(raster)):
        predict_step(columns, bias, active[:active_count], p[t])
        spike_count = 0
        for i in range(channel_count):
            spike = raster[t, i] != (p[t, i] > xor_threshold)
            delta[i] = learning_rate * (spike - p[t, i])
            bias[i] += delta[i]
            spike_count += spike
        retained_count = 0
        for column in active[:active_count]:
            for i in range(channel_count):
                columns[column, i] += delta[i]
            active[retained_count] = column - channel_count
            retained_count += column >= channel_count
        active_count = retained_count
        for i in range(channel_count if spike_count else 0):
            active[active_count] = len(columns) - channel_count + i
            active_count += raster[t, i] != (p[t, i] > xor_threshold)
    return active_count
