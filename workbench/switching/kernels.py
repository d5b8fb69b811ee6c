"""The primitives of a Gaussian model: compiled for NumPy arrays, and matrix products for torch.

`rows` is (model, row, width) and finite, and `is_used` is (model, row).
"""

import math
from typing import Any

import numpy as np

from workbench.core.backend import Array
from workbench.core.compilation import jit
from workbench.inference.dense import make_identity, solve_linear
from workbench.inference.linalg import inline_kernel, internal_kernel, transpose
from workbench.inference.simd import (
    VECTOR_WIDTH,
    accumulate_vector,
    allocate_padded,
    as_writeable_contiguous,
    axpy,
    load_masked,
    load_scalar,
    load_vector,
    multiply,
    store_vector,
    zero_vector,
)

_BLOCK_ROWS = 136  # an odd number of cache lines, which avoids cache-set conflicts along a column
_TILE_ROWS = 4
_MAX_NARROW_WIDTH = 64  # BLAS spends longer packing fewer columns than multiplying them
# A row with a lower weight is omitted from that state's moments. The M step's loss is of second order in it.
_MIN_WEIGHT = 1e-8
_EIGENVALUE_RESOLUTION = 1e-10  # an eigenvalue this close to 1 may not be raised to it
_MAX_SIGN_SCALE = 1.69  # nearer √3, the iteration is unstable (Chen and Chow 2014)


@inline_kernel
def _multiply_tile(a: np.ndarray, i: int, b: np.ndarray, c: int, length: int) -> Any:
    """Return a tile of a[:length].T @ b[:length] from row i and column c, which fits AVX2's registers."""
    s0 = s1 = s2 = s3 = zero_vector()
    for j in range(length):
        row = load_vector(b, j, c)
        s0, s1 = axpy(load_scalar(a, j, i), row, s0), axpy(load_scalar(a, j, i + 1), row, s1)
        s2, s3 = axpy(load_scalar(a, j, i + 2), row, s2), axpy(load_scalar(a, j, i + 3), row, s3)
    return s0, s1, s2, s3


@internal_kernel
def _multiply_narrow(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Set out = aᵀ b, skipping the zeros at the end of each column of `a`."""
    for i in range(0, len(out), _TILE_ROWS):
        length = len(a)
        while length and not a[length - 1, i : i + _TILE_ROWS].any():
            length -= 1
        for c in range(0, out.shape[1], VECTOR_WIDTH):
            tile = _multiply_tile(a, i, b, c, length)
            for offset in range(_TILE_ROWS):
                store_vector(out, i + offset, c, tile[offset])


@jit(fastmath={"contract", "reassoc"})
def _write_log_densities(
    rows: np.ndarray, is_used: np.ndarray, log_normaliser: np.ndarray, whitening: np.ndarray, size: int,
    columns: np.ndarray, residuals: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """`whitening` is (width, channel × state), padded with zeros."""
    state_count = len(log_normaliser)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        transpose(columns[:, : len(block)], block)
        if len(columns) <= _MAX_NARROW_WIDTH:
            _multiply_narrow(residuals, whitening, columns)
        else:
            np.dot(whitening.T, columns, residuals)
        for state in range(state_count):
            for c in range(0, len(block), VECTOR_WIDTH):
                squares = zero_vector()
                for channel in range(size):
                    residual = load_vector(residuals, channel * state_count + state, c)
                    squares = axpy(residual, residual, squares)
                store_vector(residuals, state, c, axpy(-0.5, squares, log_normaliser[state]))
        for t in range(len(block)):
            for state in range(state_count):
                out[start + t, state] = residuals[state, t] if is_used[start + t] else 0.0


def compute_log_densities(rows: Array, is_used: Array, whitening: Array, log_normaliser: Array) -> Array:
    """Return log_normaliser − ½ |whitening @ row|² as (model, row, state), or 0 where `is_used` is false."""
    model_count, state_count, size, width = whitening.shape
    if not isinstance(rows, np.ndarray):
        residuals = (rows @ whitening.flatten(1, 2).mT).unflatten(2, (state_count, size))
        return (log_normaliser[:, None] - residuals.square_().sum(3) / 2) * is_used[..., None]
    out = np.empty((*is_used.shape, state_count))
    matrices = allocate_padded(model_count, width, size * state_count)
    matrices[..., : size * state_count] = whitening.transpose(0, 3, 2, 1).reshape(model_count, width, -1)
    buffers = allocate_padded(width, _BLOCK_ROWS), allocate_padded(matrices.shape[2], _BLOCK_ROWS)
    for model in range(model_count):
        arrays = (
            as_writeable_contiguous(array[model]) for array in (rows, is_used, log_normaliser, matrices)
        )
        _write_log_densities(*arrays, size, *buffers, out[model])
    return out


@jit(fastmath={"contract", "reassoc"})
def _add_lower_moments(
    rows: np.ndarray, is_used: np.ndarray, weights: np.ndarray, selected: np.ndarray, moments: np.ndarray
) -> None:
    width, index = rows.shape[1], np.empty(len(selected), np.intp)
    for start in range(0, len(rows), len(selected)):
        for state in range(len(moments)):
            count = 0
            for t in range(start, min(start + len(selected), len(rows))):
                index[count] = t  # without a branch, which would often be mispredicted
                count += is_used[t] & (weights[t, state] > _MIN_WEIGHT)
            for i in range(count):
                scale = np.sqrt(weights[index[i], state])
                for c in range(0, width, VECTOR_WIDTH):
                    store_vector(selected, i, c, multiply(scale, load_masked(rows, index[i], c, width - c)))
            if width <= _MAX_NARROW_WIDTH:
                for c in range(0, width, VECTOR_WIDTH):
                    for i in range(c, width, _TILE_ROWS):
                        tile = _multiply_tile(selected, i, selected, c, count)
                        for offset in range(_TILE_ROWS):
                            accumulate_vector(moments[state], i + offset, c, tile[offset])
            elif count:
                product = np.dot(selected[:count].T, selected[:count])
                for i in range(width):
                    for j in range(i + 1):
                        moments[state, i, j] += product[i, j]


def sum_weighted_moments(rows: Array, is_used: Array, weights: Array) -> Array:
    """Return Σ weights[t, state] rows[t] rows[t]ᵀ over the used rows, as (model, state, width, width)."""
    (model_count, _, width), state_count = rows.shape, weights.shape[2]
    if not isinstance(rows, np.ndarray):
        weighted = (weights * (is_used[..., None] & (weights > _MIN_WEIGHT)))[..., None] * rows[:, :, None]
        return (weighted.flatten(2).mT @ rows).unflatten(1, (state_count, width))
    selected = allocate_padded(_BLOCK_ROWS if width <= _MAX_NARROW_WIDTH else 4 * _BLOCK_ROWS, width)
    moments = allocate_padded(model_count, state_count, selected.shape[1], width)
    for model in range(model_count):
        arrays = (as_writeable_contiguous(a[model]) for a in (rows, is_used, weights))
        _add_lower_moments(*arrays, selected, moments[model])
    moments = moments[..., :width, :width]
    return np.where(np.tri(width, dtype=bool), moments, moments.mT)


def floor_eigenvalues(matrices: Array) -> Array:
    """Return positive semi-definite `matrices` with every eigenvalue below 1 raised to 1."""
    if isinstance(matrices, np.ndarray):
        values, vectors = np.linalg.eigh(matrices)
        return (vectors * values.clip(min=1)[..., None, :]) @ vectors.mT
    # torch's eigh waits for the GPU. Scaled Newton-Schulz steps give sign(matrices − I) from products alone.
    identity = make_identity(matrices)
    shifted, min_value = matrices - identity, _EIGENVALUE_RESOLUTION
    sign = solve_linear(matrices + identity, shifted).flatten(0, -3)  # its eigenvalues are in [−1, 1]
    while min_value < 1 - 1e-15:
        scale = min(_MAX_SIGN_SCALE, math.sqrt(3 / (1 + min_value + min_value**2)))
        sign = sign.baddbmm(sign, sign @ sign, beta=1.5 * scale, alpha=-0.5 * scale**3)
        min_value = 1.5 * scale * min_value - 0.5 * (scale * min_value) ** 3
    projector = (identity - sign.reshape(matrices.shape)) / 2
    return matrices - projector @ shifted @ projector.mT


def add_at(target: Array, index: tuple[Array, ...], values: Array) -> None:
    """Add `values`, of the shape of target[index], to it in place, also where an index repeats."""
    if isinstance(target, np.ndarray):
        # NumPy's fast path needs one flat index.
        flat_index = np.ravel_multi_index(index, target.shape[: len(index)]).reshape(-1, 1)
        row_size = math.prod(target.shape[len(index) :])
        flat_index = flat_index * row_size + np.arange(row_size)
        np.add.at(target.reshape(-1, copy=False), flat_index.ravel(), values.ravel())
    else:
        target.index_put_(index, values, accumulate=True)
