"""NumPy's SFC64 generator and its ziggurat sampler of normal deviates (Marsaglia and Tsang 2000), inlined.

They give NumPy's stream, to rounding. numba's own binding calls through a pointer and branches on each
deviate's sign, which is several times slower.
"""

import math

import numpy as np
from numba import njit, uint64

State = tuple[int, int, int, int]

_LAYER_COUNT, _TAIL_START = 256, 3.6541528853610088
_MANTISSA_RANGE = 2**52


def _build_ziggurat() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return by layer the signed scale of a mantissa, the mantissa of the inner edge, and the density."""
    tail_density = math.exp(-(_TAIL_START**2) / 2)
    area = _TAIL_START * tail_density + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    edges = np.zeros(_LAYER_COUNT)
    edges[-1] = _TAIL_START
    for layer in range(_LAYER_COUNT - 2, 0, -1):
        edges[layer] = math.sqrt(
            -2 * math.log(area / edges[layer + 1] + math.exp(-(edges[layer + 1] ** 2) / 2))
        )
    widths = np.r_[area / tail_density, edges[1:]]  # layer 0 is the base, which includes the tail
    inner_edges = (np.roll(edges, 1) / widths * _MANTISSA_RANGE).astype(np.int64)
    return np.r_[widths, -widths] / _MANTISSA_RANGE, inner_edges, np.exp(-(edges**2) / 2)


_SCALES, _INNER_EDGES, _DENSITIES = _build_ziggurat()


def get_state(rng: np.random.Generator) -> np.ndarray:
    """Return the four words of an SFC64 generator."""
    return rng.bit_generator.state["state"]["state"]


@njit(forceinline=True)
def draw_word(state: State) -> tuple[int, State]:
    """Return 64 random bits, and the next state."""
    a, b, c, counter = state
    word, rotated = a + b + counter, c << uint64(24) | c >> uint64(40)
    return word, (b ^ b >> uint64(11), c + (c << uint64(3)), rotated + word, counter + uint64(1))


@njit(forceinline=True)
def _draw_uniform(state: State) -> tuple[float, State]:
    word, state = draw_word(state)
    return np.int64(word >> uint64(11)) * 2.0**-53, state


@njit(forceinline=True, error_model="numpy")
def draw_normal(state: State) -> tuple[float, State]:
    """Return a standard normal deviate, and the next state."""
    while True:
        word, state = draw_word(state)
        layer, mantissa = word & uint64(255), np.int64(word >> uint64(9)) & (_MANTISSA_RANGE - 1)
        x = mantissa * _SCALES[word & uint64(511)]
        if mantissa < _INNER_EDGES[layer]:
            return x, state
        while layer == 0:
            u, state = _draw_uniform(state)
            v, state = _draw_uniform(state)
            excess = -math.log1p(-u) / _TAIL_START
            if -2 * math.log1p(-v) > excess * excess:
                return (-1 if mantissa & 256 else 1) * (_TAIL_START + excess), state
        u, state = _draw_uniform(state)
        density = _DENSITIES[layer]
        if density + u * (_DENSITIES[layer - uint64(1)] - density) < math.exp(-x * x / 2):
            return x, state
