"""Compiled products of a weight matrix with 16 samples, and their reuse between inference steps.

A sample's inputs to successive steps span few dimensions. Gram-Schmidt orthogonalisation writes each input
as v = Σ c q + r, where the q are earlier residuals, so W v = Σ c (W q) + W r. The product W r is needed only
if ‖r‖ exceeds the rounding error of v. With the default rules, that is one product in three.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.predictive.lanes import (
    allocate_lanes,
    broadcast,
    is_all_less,
    jit_callee,
    offset_pointer,
    to_float_pointer,
    to_lanes_pointer,
)

Pointer = Any  # to one vector of lanes for each unit

_TOLERANCE = 2.0**-20  # of ‖r‖, relative to the norm of the values that v is computed from
_MIN_SQUARED_NORM = 1e-30
_UNITS_PER_ENTRY, _MAX_ENTRY_COUNT = 16, 16  # a larger basis would cost more than it saves
_TILE_ROWS = 6  # with AVX2, they take 12 of the 16 registers


# A weight matrix in one orientation. `weights` and `basis` are addresses. The basis holds `count` entries of
# q, W q and 1 / ‖q‖², and has room for `capacity` + 1.
_FIELDS = "weights", "is_transposed", "output_count", "input_count", "basis", "capacity", "count"
MATRIX = np.dtype([(name, np.intp) for name in _FIELDS])


def build_matrices(weights: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return `MATRIX` records, (matrix, 2), of C-contiguous `weights` and their transposes.

    Also return the buffers of their bases, which must outlive them.
    """
    records, buffers = [], []
    for matrix in weights:
        capacity = min(min(matrix.shape) // _UNITS_PER_ENTRY, _MAX_ENTRY_COUNT)
        buffers.append(bases := allocate_lanes(2, capacity + 1, sum(matrix.shape) + 1))
        records += [
            (matrix.ctypes.data, is_transposed, *shape, bases[is_transposed].ctypes.data, capacity, 0)
            for is_transposed, shape in enumerate((matrix.shape, matrix.T.shape))
        ]
    return np.array(records, MATRIX).reshape(-1, 2), buffers


@jit_callee
def _multiply(out: Pointer, matrix: Any, source: Pointer) -> None:
    """Set out = matrix @ source. Both orientations read the weights in the order of memory."""
    weights, is_transposed = to_float_pointer(matrix.weights), matrix.is_transposed
    row_count, column_count = matrix.output_count, matrix.input_count
    zero = broadcast(0)
    if is_transposed:
        row_count, column_count = column_count, row_count
        for j in range(column_count):
            out[j] = zero
    for first in range(0, row_count, _TILE_ROWS):
        # Rows past the last repeat the first, with a factor of zero or a discarded sum.
        count, w0 = row_count - first, offset_pointer(weights, first * column_count)
        w1 = offset_pointer(w0, (count > 1) * column_count)
        w2 = offset_pointer(w0, (count > 2) * 2 * column_count)
        w3 = offset_pointer(w0, (count > 3) * 3 * column_count)
        w4 = offset_pointer(w0, (count > 4) * 4 * column_count)
        w5 = offset_pointer(w0, (count > 5) * 5 * column_count)
        if is_transposed:
            v0 = source[first]
            v1 = source[first + 1] if count > 1 else zero
            v2 = source[first + 2] if count > 2 else zero
            v3 = source[first + 3] if count > 3 else zero
            v4 = source[first + 4] if count > 4 else zero
            v5 = source[first + 5] if count > 5 else zero
            for j in range(column_count):
                out[j] = out[j] + w0[j] * v0 + w1[j] * v1 + w2[j] * v2 + w3[j] * v3 + w4[j] * v4 + w5[j] * v5
        else:
            v0 = v1 = v2 = v3 = v4 = v5 = zero
            for j in range(column_count):
                v = source[j]
                v0, v1, v2 = v0 + w0[j] * v, v1 + w1[j] * v, v2 + w2[j] * v
                v3, v4, v5 = v3 + w3[j] * v, v4 + w4[j] * v, v5 + w5[j] * v
            sums = v0, v1, v2, v3, v4, v5
            for i in range(count if count < _TILE_ROWS else _TILE_ROWS):
                out[first + i] = sums[i]


@jit_callee
def multiply_with_reuse(out: Pointer, matrix: Any, source: Pointer, squared_scale: Any) -> None:
    """Set out = matrix @ source. `squared_scale` is the squared norm of what `source` is computed from."""
    if not matrix.capacity:
        _multiply(out, matrix, source)
        return
    basis, count = to_lanes_pointer(matrix.basis), matrix.count
    input_count, output_count = matrix.input_count, matrix.output_count
    entry_size = input_count + output_count + 1
    residual, dot = offset_pointer(basis, count * entry_size), broadcast(0)
    # Subtracting the first input beforehand makes the rounding error of the dot products negligible.
    for i in range(input_count):
        residual[i] = source[i] - basis[i] if count else source[i]
        dot += residual[i] * basis[i]
    for i in range(output_count):
        out[i] = basis[input_count + i] if count else broadcast(0)
    for _ in range(count):
        # After the last entry comes the residual itself, so `dot` ends as ‖r‖².
        coefficient, dot = dot * basis[entry_size - 1], broadcast(0)
        for i in range(input_count):
            residual[i] -= coefficient * basis[i]
            dot += residual[i] * basis[entry_size + i]
        for i in range(output_count):
            out[i] += coefficient * basis[input_count + i]
        basis = offset_pointer(basis, entry_size)
    if count and is_all_less(dot, _TOLERANCE**2 * squared_scale):
        return
    product = offset_pointer(residual, input_count)
    _multiply(product, matrix, residual)
    for i in range(output_count):
        out[i] += product[i]
    product[output_count] = 1 / (dot + _MIN_SQUARED_NORM)
    matrix.count += count < matrix.capacity
