"""How a classifier's initial weights and Adam's step size depend on its width and depth.

Adam changes every weight by about `learning_rate`, so the spectral norm σ of a matrix grows in proportion to
its width. The curvature of F is about 1 + σ², and inference diverges once that exceeds 2 / `inference_rate`.
"""

import math
from collections.abc import Sequence

# The hidden layers for which the default learning_rate and inference_rate were chosen.
REFERENCE_WIDTH, REFERENCE_DEPTH = 256, 2
_MAX_FAN_RATIO = 8  # the initial σ² is proportional to fan-out / fan-in, up to this ratio


def compute_initial_gain(sizes: Sequence[int], level: int, input_activation: str) -> float:
    """Return the factor on the initial weights into layer `level`, which are uniform in ±1/√fan-in.

    Hidden layers beyond `REFERENCE_DEPTH` preserve their input's variance, so it does not vanish with depth.
    """
    if not 2 <= level < len(sizes) - 1:
        return 1.0
    variance_gain = 1 if level <= REFERENCE_DEPTH else 6 if input_activation == "relu" else 3
    return math.sqrt(variance_gain * min(1, _MAX_FAN_RATIO * sizes[level - 1] / sizes[level]))


def compute_rate_factor(sizes: Sequence[int], level: int) -> float:
    """Return the factor, at most 1, on Adam's step size for the weights into layer `level`."""
    if level < 2:  # the input layer is clamped, so its outgoing weights add no curvature
        return 1.0
    fan_in, fan_out, depth = sizes[level - 1], sizes[level], len(sizes) - 2
    width = fan_in if level > depth else max(fan_in, math.sqrt(fan_in * fan_out))
    return min(1, REFERENCE_WIDTH / width) * math.sqrt(min(1, REFERENCE_DEPTH / depth))
