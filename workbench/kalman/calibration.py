"""Adaptive calibration of forecast intervals, after Gibbs and Candès (2021)."""

import numpy as np
from scipy.special import ndtri

from workbench.core.compilation import jit

CALIBRATED_LEVEL = 0.9
CALIBRATED_Z_SCORE = float(ndtri((1 + CALIBRATED_LEVEL) / 2))
_STEP_SIZE = 0.02
_MAX_DELAYED_STEP_SIZE = 0.5  # bounds step size × horizon, since delayed feedback can oscillate


@jit()
def adapt_interval_factors(z_scores: np.ndarray, horizon: int) -> np.ndarray:
    """Return the factors on the forecast SD at each origin of `z_scores` (origin, channel), and at the next.

    A channel's factor starts at 1. It rises after a value outside the 90% interval, and falls after one
    inside. A forecast affects it only `horizon` origins later, when its outcome is known.
    """
    factors = np.ones((len(z_scores) + 1, z_scores.shape[1]))
    step_size = min(_STEP_SIZE, _MAX_DELAYED_STEP_SIZE / horizon)
    growth, decay = np.exp(step_size * CALIBRATED_LEVEL), np.exp(step_size * (CALIBRATED_LEVEL - 1))
    for origin in range(horizon, len(factors)):
        for channel in range(factors.shape[1]):
            z_score = abs(z_scores[origin - horizon, channel]) / factors[origin - horizon, channel]
            change = 1.0 if np.isnan(z_score) else growth if z_score > CALIBRATED_Z_SCORE else decay
            factors[origin, channel] = factors[origin - 1, channel] * change
    return factors
