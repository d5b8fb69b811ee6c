"""Fixed-point logarithms, the logistic function and a binary range coder."""

from math import isqrt
from typing import Any

import numpy as np
from numba import boolean, njit
from numba.extending import intrinsic

# Nothing here allocates, and reference counting would cost more than the arithmetic.
jit_inline = njit(forceinline=True, error_model="numpy", _nrt=False)

ONE = 256  # logarithms, logits and features are in 256ths of a bit
PROBABILITY_SCALE = 1 << 16  # probabilities are in 65,536ths
MAX_LOGIT = 17 * ONE


def _build_logistic_table() -> np.ndarray:
    roots = []
    for fraction in range(ONE):
        root = 1 << (fraction + 24 * ONE)
        for _ in range(8):
            root = isqrt(root)
        roots.append(root)  # floor(2 ** (24 + fraction / 256))
    logit = np.arange(MAX_LOGIT + 1, dtype=np.int64)
    odds = np.array(roots, np.int64)[logit % ONE] << (logit // ONE)
    complement = (PROBABILITY_SCALE << 24) // (odds + (1 << 24))
    return np.concatenate([complement[:0:-1], PROBABILITY_SCALE - complement]).astype(np.int32)


_LOGISTIC_TABLE = _build_logistic_table()
_LOG_TABLE = np.array([(mantissa**ONE).bit_length() - 1 - 8 * ONE for mantissa in range(256, 512)], np.uint8)


@intrinsic
def _count_leading_zeros(_typing: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], context.get_constant(boolean, False))

    return value(value), generate_code


@jit_inline
def floor_log2(value: int) -> int:
    """Return floor(log2(value)) of a positive integer."""
    return 63 - _count_leading_zeros(value)


@jit_inline
def log2(value: int) -> int:
    """Return log2(value) in 256ths, from the nine leading bits of a positive integer."""
    zero_count = _count_leading_zeros(value)
    return (63 - zero_count) * ONE + _LOG_TABLE[((value << zero_count) >> 55) & 255]


@jit_inline
def clip(value: int, limit: int) -> int:
    return max(-limit, min(limit, value))


@jit_inline
def logistic(logit: int) -> int:
    """Return the probability, in 65,536ths, for a base-2 `logit` in 256ths."""
    return _LOGISTIC_TABLE[np.uint64(clip(logit, MAX_LOGIT) + MAX_LOGIT)]


# The interval [low, high] and the decoder's `code_value` are the next seven bytes of the stream.
CODER_DTYPE = np.dtype([(name, np.int64) for name in ("decoding", "low", "high", "code_value", "position")])
_WINDOW_MASK, _TOP_BYTE_SHIFT = (1 << 56) - 1, 48


@jit_inline
def _shift_byte(coder: Any, stream: np.ndarray) -> None:
    is_in_bounds = coder.position < len(stream)
    if coder.decoding:
        coder.code_value = (coder.code_value << 8 & _WINDOW_MASK) | (
            stream[coder.position] if is_in_bounds else 0
        )
    elif is_in_bounds:
        stream[coder.position] = coder.low >> _TOP_BYTE_SHIFT
    coder.position += 1
    coder.low = coder.low << 8 & _WINDOW_MASK
    coder.high = (coder.high << 8 & _WINDOW_MASK) | 255


@jit_inline
def start_coder(coder: Any, stream: np.ndarray, decoding: bool) -> None:
    coder.decoding, coder.low, coder.high, coder.code_value, coder.position = decoding, 0, _WINDOW_MASK, 0, 0
    for _ in range(7 if decoding else 0):
        _shift_byte(coder, stream)


@jit_inline
def code_bit(coder: Any, stream: np.ndarray, probability: int, bit: bool) -> bool:
    """Encode `bit`, which is 1 with `probability`, or decode a bit. Return the bit in both cases."""
    split = coder.low + ((coder.high - coder.low) >> 16) * max(1, min(PROBABILITY_SCALE - 1, probability))
    if coder.decoding:
        bit = coder.code_value <= split
    if bit:
        coder.high = split
    else:
        coder.low = split + 1
    while (coder.low ^ coder.high) >> _TOP_BYTE_SHIFT == 0:
        _shift_byte(coder, stream)
    return bit


@jit_inline
def code_bits(coder: Any, stream: np.ndarray, width: int, value: int) -> int:
    """Encode or decode the low `width` bits of `value`, each with probability 1/2."""
    coded = 0
    for bit_index in range(width - 1, -1, -1):
        coded |= (
            1 if code_bit(coder, stream, PROBABILITY_SCALE // 2, (value >> bit_index) & 1 == 1) else 0
        ) << bit_index
    return coded


@jit_inline
def finish_coder(coder: Any, stream: np.ndarray) -> int:
    """Flush the encoder and return the stream's length. One byte suffices: the decoder pads with zeros."""
    if coder.decoding:
        return coder.position - 6
    coder.low += 1 << _TOP_BYTE_SHIFT
    _shift_byte(coder, stream)
    return coder.position
