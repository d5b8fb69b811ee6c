"""A float64 exponential that vectorises on any processor. Without AVX-512, NumPy's does not."""

import math

import numpy as np

from workbench.core.compilation import jit

_MIN_EXPONENT = -700.0
_ROUNDING_OFFSET = 1.5 * 2**52 + 1023  # x + this has round(x), biased as an exponent, in its low bits
_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(12, -1, -1))


@jit(fastmath={"contract"})
def exponentiate_clipped(values: np.ndarray, max_exponent: float) -> None:
    """Overwrite the 1-D `values` with exp(clip(values, -700, max_exponent)), to 1e-13. NaN is propagated."""
    for i in range(len(values)):
        x = _MIN_EXPONENT if values[i] < _MIN_EXPONENT else values[i]
        x = max_exponent if x > max_exponent else x
        # eˣ = 2ᵏ eʳ, with |r| at most ½ log 2.
        biased_k = np.float64(x * (1 / math.log(2.0)) + _ROUNDING_OFFSET)
        r, series = x - (biased_k - _ROUNDING_OFFSET) * math.log(2.0), 0.0
        for power in range(len(_TAYLOR_COEFFICIENTS)):
            series = series * r + _TAYLOR_COEFFICIENTS[power]
        values[i] = series * np.int64(biased_k.view(np.int64) << 52).view(np.float64)
