"""Block elimination for `latent_chain.solve_chains`, with one chain in each SIMD lane. With L = Λ[t + 1, t]:

    forward:    K[t] = L S[t]⁻¹,   S[t+1] = Λ[t+1, t+1] − K[t] Lᵀ
                y[t] = r[t] S[t]⁻¹,   r[t+1] = shift[t+1] − y[t] Lᵀ
    backward:   Cov(x[t+1], x[t]) = −Cov(x[t+1]) K[t],   Cov(x[t]) = S[t]⁻¹ + K[t]ᵀ Cov(x[t+1]) K[t]
                mean[t] = y[t] − mean[t+1] K[t]

Each vector is stored as row n of its matrix, so that one product updates both. Only the lower triangle of
S[t]⁻¹ is kept for the backward pass, since computing K[t] again is faster than reading it from memory.
"""

import math
from typing import Any

import numpy as np

from workbench.inference.lanes import add_lane_product, gather_lanes, scatter_lanes
from workbench.inference.linalg import inline_kernel, internal_kernel, kernel, set_zero
from workbench.inference.simd import (
    VECTOR_WIDTH,
    accumulate_vector,
    add,
    allocate_padded,
    as_writeable_contiguous,
    axpy,
    clip,
    divide,
    extract_element,
    load_vector,
    multiply,
    store_vector,
    subtract,
    sum_vector,
    zero_vector,
)

_SCRATCH, _PIVOTS, _LENGTHS, _LOG_DETERMINANT = range(4)  # the rows of `vectors`
_MAX_HISTORY_BYTES = 2**27
_MAX_LATENTS = 40  # beyond which the matrices of a step do not fit the cache


def is_faster_in_lanes(chain_count: int, step_count: int, n: int) -> bool:
    """Return whether chains of `n` latents fill enough lanes to beat `solve_tridiagonal`."""
    history_bytes = 8 * VECTOR_WIDTH * step_count * math.comb(n + 2, 2)
    return n <= min(_MAX_LATENTS, 7 * chain_count) and history_bytes <= _MAX_HISTORY_BYTES


@inline_kernel
def _load(matrix: np.ndarray, i: int, j: int) -> Any:
    return load_vector(matrix, i, j * VECTOR_WIDTH)


@inline_kernel
def _store(matrix: np.ndarray, i: int, j: int, value: Any) -> None:
    store_vector(matrix, i, j * VECTOR_WIDTH, value)


@inline_kernel
def _mask_step(lengths: Any, t: int) -> Any:
    """Return 1 in the lanes whose chain has a step `t`, and 0 in the others."""
    return clip(subtract(lengths, float(t)), 0.0, 1.0)


@inline_kernel
def _add_logarithms(out: np.ndarray, vector: Any) -> None:
    for lane in range(VECTOR_WIDTH):
        out[lane] += np.log(extract_element(vector, lane))


@internal_kernel
def _sweep(S: np.ndarray, n: int, vectors: np.ndarray) -> None:
    """Overwrite the lower triangle of [S; r] with that of [−S⁻¹; r S⁻¹], by sweeps (Goodnight 1979)."""
    for p in range(n):
        scale = divide(1.0, _load(S, p, p))
        _store(vectors, _PIVOTS, p, _load(S, p, p))
        for i in range(n + 1):
            _store(vectors, _SCRATCH, i, _load(S, max(i, p), min(i, p)))
        for i in range(0, n + 1, 2):  # the upper triangle, and any row after r, are unused
            factor, next_factor = _load(vectors, _SCRATCH, i), _load(vectors, _SCRATCH, i + 1)
            factor, next_factor = multiply(factor, scale), multiply(next_factor, scale)
            for j in range(min(i + 2, n)):
                entry = _load(vectors, _SCRATCH, j)
                _store(S, i, j, subtract(_load(S, i, j), multiply(factor, entry)))
                _store(S, i + 1, j, subtract(_load(S, i + 1, j), multiply(next_factor, entry)))
        for i in range(n + 1):
            _store(S, max(i, p), min(i, p), multiply(_load(vectors, _SCRATCH, i), scale))
        _store(S, p, p, multiply(-1.0, scale))


@inline_kernel
def _unpack_inverse(out: np.ndarray, history: np.ndarray, t: int, n: int, mask: Any) -> None:
    """Write [S[t]⁻¹; y[t]] times `mask`."""
    index, negated_mask = 0, multiply(-1.0, mask)
    for i in range(n):
        for j in range(i + 1):
            entry = multiply(negated_mask, _load(history, t, index + j))
            _store(out, i, j, entry)
            _store(out, j, i, entry)
        index += i + 1
    for j in range(n):
        _store(out, n, j, multiply(mask, _load(history, t, index + j)))


@internal_kernel
def _eliminate_forward(
    J: np.ndarray, pairs: np.ndarray, shift: np.ndarray, matrices: np.ndarray, vectors: np.ndarray,
    history: np.ndarray,
) -> None:  # fmt: skip
    """Write the swept [S[t]; r[t]] to history[t], and the log-determinant to `vectors`."""
    n, lengths, ones = shift.shape[2], _load(vectors, _LENGTHS, 0), add(1.0, zero_vector())
    successor_block, S, inverse, gain = matrices[2], matrices[4], matrices[5], matrices[6]
    lower, determinant = matrices[3, :n, : n * VECTOR_WIDTH], ones
    for t in range(len(history)):
        block, is_valid, has_successor = (
            matrices[min(t, 1)],
            _mask_step(lengths, t),
            _mask_step(lengths, t + 1),
        )
        for i in range(n):
            for j in range(i + 1):
                entry = multiply(is_valid, _load(block, i, j))
                _store(S, i, j, axpy(has_successor, _load(successor_block, i, j), entry))
            _store(S, i, i, add(_load(S, i, i), subtract(1.0, is_valid)))  # padding is a standard normal
            _store(S, n, i, gather_lanes(shift, t, i))
        for pair in range(pairs.shape[1]):
            i, j = pairs[1, pair], pairs[0, pair]
            _store(S, i, j, add(_load(S, i, j), gather_lanes(J, t, pair)))
        if t:
            _unpack_inverse(inverse, history, t - 1, n, is_valid)
            set_zero(gain)
            add_lane_product(gain, 1.0, lower, inverse[:n, : n * VECTOR_WIDTH], False)
            for j in range(n):
                _store(gain, n, j, _load(inverse, n, j))
            add_lane_product(S, -1.0, gain[: n + 1], lower, True)
        _sweep(S, n, vectors)
        for i in range(n + 1):
            for j in range(min(i + 1, n)):
                _store(history, t, i * (i + 1) // 2 + j, _load(S, i, j))
        for i in range(n):
            determinant = multiply(determinant, _load(vectors, _PIVOTS, i))
            if sum_vector(add(determinant, divide(1.0, determinant))) > 1e100:
                _add_logarithms(vectors[_LOG_DETERMINANT], determinant)
                determinant = ones
    _add_logarithms(vectors[_LOG_DETERMINANT], determinant)


@internal_kernel
def _substitute_backward(
    pairs: np.ndarray, matrices: np.ndarray, vectors: np.ndarray, history: np.ndarray, sums: np.ndarray,
    mean: np.ndarray, variance: np.ndarray, products: np.ndarray,
) -> None:  # fmt: skip
    """Write the moments. sums[3] is the transposed cross sum, and the others are lower triangles."""
    n, lengths = mean.shape[2], _load(vectors, _LENGTHS, 0)
    moments, next_moments, gain, product = matrices[4], matrices[5], matrices[6], matrices[7]
    first_sum, total_sum, last_sum, cross_sum = sums[0], sums[1], sums[2], sums[3]
    lower, gain_transposed = matrices[3, :n, : n * VECTOR_WIDTH], gain[:n, : n * VECTOR_WIDTH]
    for t in range(len(history) - 1, -1, -1):
        moments, next_moments, is_valid = next_moments, moments, _mask_step(lengths, t)
        _unpack_inverse(moments, history, t, n, is_valid)
        if t < len(history) - 1:  # the next moments are 0 on padding
            set_zero(gain)
            set_zero(product)
            add_lane_product(gain, 1.0, moments[:n], lower, False)
            add_lane_product(product, -1.0, gain_transposed, next_moments[: n + 1, : n * VECTOR_WIDTH], False)
            for i in range(n):  # held apart, since the next product may write to row n
                entry = add(_load(moments, n, i), _load(product, i, n))
                _store(vectors, _SCRATCH, i, entry)
                for j in range(n):
                    cross = axpy(entry, _load(next_moments, n, j), _load(product, i, j))
                    accumulate_vector(cross_sum, i, j * VECTOR_WIDTH, cross)
            add_lane_product(moments, -1.0, product[:n], gain_transposed, True)
            for i in range(n):
                _store(moments, n, i, _load(vectors, _SCRATCH, i))
        is_last = subtract(is_valid, _mask_step(lengths, t + 1))
        has_last = sum_vector(is_last) > 0
        for i in range(n):
            scatter_lanes(mean, t, i, _load(moments, n, i))
            scatter_lanes(variance, t, i, _load(moments, i, i))
            for j in range(i + 1):
                _store(moments, j, i, _load(moments, i, j))
                entry = axpy(_load(moments, n, i), _load(moments, n, j), _load(moments, i, j))
                accumulate_vector(total_sum, i, j * VECTOR_WIDTH, entry)
                if has_last:
                    accumulate_vector(last_sum, i, j * VECTOR_WIDTH, multiply(is_last, entry))
                if t == 0:
                    _store(first_sum, i, j, entry)
        for pair in range(pairs.shape[1]):
            i, j = pairs[0, pair], pairs[1, pair]
            scatter_lanes(
                products, t, pair, axpy(_load(moments, n, i), _load(moments, n, j), _load(moments, i, j))
            )


@kernel
def _solve_groups(inputs: tuple, workspace: tuple, outputs: tuple) -> None:
    blocks, J, pairs, shift, lengths = inputs
    matrices, vectors, history, lane_sums = workspace
    mean, variance, products, sums, log_determinant = outputs
    n, trial_count = shift.shape[2], len(lengths) // len(blocks)
    for first in range(0, len(lengths), VECTOR_WIDTH):
        stop = min(first + VECTOR_WIDTH, len(lengths))
        for index in range(4):
            set_zero(lane_sums[index])
        set_zero(vectors)
        for lane in range(VECTOR_WIDTH):  # spare lanes repeat the last chain
            chain = min(first + lane, stop - 1)
            vectors[_LENGTHS, lane] = lengths[chain]
            for index, i, j in np.ndindex(4, n, n):
                matrices[index, i, j * VECTOR_WIDTH + lane] = blocks[chain // trial_count, index, i, j]
        _eliminate_forward(J[first:stop], pairs, shift[first:stop], matrices, vectors, history)
        moments = mean[first:stop], variance[first:stop], products[first:stop]
        _substitute_backward(pairs, matrices, vectors, history, lane_sums, *moments)
        for lane in range(stop - first):
            model = (first + lane) // trial_count
            log_determinant[model] += vectors[_LOG_DETERMINANT, lane]
            for index, i, j in np.ndindex(4, n, n):
                row, column = (j, i) if index == 3 or i < j else (i, j)
                sums[model, index, i, j] += lane_sums[index, row, column * VECTOR_WIDTH + lane]


def solve_in_lanes(
    blocks: np.ndarray, J: np.ndarray, pairs: np.ndarray, shift: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the fields of a `ChainPosterior`. `lengths` is (model × trial,), and `pairs` have i ≤ j."""
    model_count, _, step_count, n = shift.shape
    outputs = np.empty(shift.shape), np.empty(shift.shape), np.empty(J.shape)
    totals = np.zeros((model_count, 4, n, n)), np.zeros(model_count)
    J, shift, *moments = (x.reshape(len(lengths), step_count, x.shape[3]) for x in (J, shift, *outputs))
    size = 2 * math.ceil((n + 1) / 2)
    workspace = (
        allocate_padded(8, size, (size + 1) * VECTOR_WIDTH),  # the four blocks, and scratch matrices
        allocate_padded(4, size * VECTOR_WIDTH),
        allocate_padded(step_count, math.comb(n + 2, 2) * VECTOR_WIDTH),
        allocate_padded(4, n, n * VECTOR_WIDTH),
    )
    inputs = tuple(map(as_writeable_contiguous, (blocks, J, pairs, shift, lengths)))
    _solve_groups(inputs, workspace, (*moments, *totals))
    return *outputs, *totals
