"""Quadratic forms of each part's values, and their adjoint, the weighted moments.

NumPy arrays go through compiled kernels, which store no pairwise products. In both functions, `values` is
(model or 1, step, part, value).
"""

import math
from collections.abc import Callable

import numpy as np

from workbench.core.backend import Array
from workbench.inference.linalg import inline_kernel, kernel
from workbench.inference.simd import (
    VECTOR_WIDTH,
    accumulate_vector,
    add,
    allocate_padded,
    as_writeable_contiguous,
    axpy,
    load_masked,
    load_scalar,
    load_vector,
    store_vector,
    zero_vector,
)


def _allocate_with_slack(allocate: Callable[[int], np.ndarray], *shape: int) -> np.ndarray:
    """Return an array whose last row may be accessed in whole vectors, since masked stores are slow."""
    return allocate(math.prod(shape) + VECTOR_WIDTH)[:-VECTOR_WIDTH].reshape(shape)


def _flatten_rows(array: np.ndarray) -> np.ndarray:
    """Return (model, step, part, column) as (model, row, column)."""
    return as_writeable_contiguous(array).reshape(len(array), -1, array.shape[3])


def _multiply_pairs(values: Array) -> Array:
    return (values[..., None] * values[..., None, :]).reshape(*values.shape[:-1], -1)


@inline_kernel
def _get_four_rows(first: int, row_count: int) -> tuple[int, int, int, int]:
    """Return four consecutive indices, with the last row repeated past the end."""
    last = row_count - 1
    return first, min(first + 1, last), min(first + 2, last), min(first + 3, last)


@inline_kernel
def _add_scaled(sums: tuple, v: np.ndarray, rows: tuple, column: int, terms: tuple) -> tuple:
    """Return sums + v[rows, column] × terms, for four rows."""
    return (
        axpy(load_scalar(v, rows[0], column), terms[0], sums[0]),
        axpy(load_scalar(v, rows[1], column), terms[1], sums[1]),
        axpy(load_scalar(v, rows[2], column), terms[2], sums[2]),
        axpy(load_scalar(v, rows[3], column), terms[3], sums[3]),
    )


@inline_kernel
def _load_rows(matrix: np.ndarray, rows: tuple, c: int, count: int) -> tuple:
    return (
        load_masked(matrix, rows[0], c, count),
        load_masked(matrix, rows[1], c, count),
        load_masked(matrix, rows[2], c, count),
        load_masked(matrix, rows[3], c, count),
    )


@kernel
def _evaluate_forms(
    v: np.ndarray, part_count: int, linear_term: np.ndarray, weights: np.ndarray, scratch: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Evaluate one model's forms for four rows at a time. `linear_term` is (step, value × role)."""
    value_count, role_count, zero = v.shape[1], out.shape[1], zero_vector()
    for first in range(0, len(v), 4):
        rows = _get_four_rows(first, len(v))
        steps = rows[0] // part_count, rows[1] // part_count, rows[2] // part_count, rows[3] // part_count
        for c in range(0, role_count, VECTOR_WIDTH):
            totals = zero, zero, zero, zero
            for i in range(value_count):
                terms = _load_rows(linear_term, steps, i * role_count + c, role_count - c)
                for j in range(i + 1):
                    weight = load_vector(weights, i * value_count + j, c)
                    terms = _add_scaled(terms, v, rows, j, (weight, weight, weight, weight))
                totals = _add_scaled(totals, v, rows, i, terms)
            for index in range(4):
                store_vector(scratch, index, c, totals[index])
        for index in range(min(4, len(v) - first)):
            for c in range(0, role_count, VECTOR_WIDTH):
                store_vector(out, first + index, c, load_vector(scratch, index, c))


def evaluate_quadratic_forms(values: Array, linear_term: Array, G: Array) -> Array:
    """Return linear_termᵀ v − ½ vᵀ G v, as (model, step, part, role).

    `linear_term` is (model, step, value, role), and `G` is (model, value, value, role).
    """
    model_count, value_count, _, role_count = G.shape
    if not isinstance(values, np.ndarray):
        return values @ linear_term - _multiply_pairs(values) @ (G / 2).reshape(
            model_count, 1, -1, role_count
        )
    weights, scratch = (
        allocate_padded(model_count, value_count**2, role_count),
        allocate_padded(4, role_count),
    )
    weights[..., :role_count] = (G * (np.eye(value_count) / 2 - 1)[..., None]).reshape(
        model_count, -1, role_count
    )
    (_, step_count, part_count, _), rows = values.shape, _flatten_rows(values)
    out = _allocate_with_slack(np.empty, model_count, step_count * part_count, role_count)
    for model, linear in enumerate(linear_term.reshape(model_count, step_count, -1)):
        _evaluate_forms(rows[model % len(rows)], part_count, linear, weights[model], scratch, out[model])
    return out.reshape(model_count, step_count, part_count, role_count)


@kernel
def _sum_moments(
    v: np.ndarray, part_count: int, probability: np.ndarray, sums: np.ndarray, gram: np.ndarray
) -> None:
    """Add one model's moments, four rows at a time. `sums` is (step, value × role), and has slack."""
    value_count, role_count, zero = v.shape[1], probability.shape[1], zero_vector()
    for first in range(0, len(v), 4):
        rows, row_count = _get_four_rows(first, len(v)), len(v) - first
        steps = rows[0] // part_count, rows[1] // part_count, rows[2] // part_count, rows[3] // part_count
        for c in range(0, role_count, VECTOR_WIDTH):
            weights = _load_rows(probability, rows, c, role_count - c)
            weights = (
                weights[0],
                weights[1] if row_count > 1 else zero,
                weights[2] if row_count > 2 else zero,
                weights[3] if row_count > 3 else zero,
            )
            for i in range(value_count):
                terms = _add_scaled((zero, zero, zero, zero), v, rows, i, weights)
                for j in range(i + 1):
                    total = load_vector(gram, i * value_count + j, c)
                    total = axpy(load_scalar(v, rows[0], j), terms[0], total)
                    total = axpy(load_scalar(v, rows[1], j), terms[1], total)
                    total = axpy(load_scalar(v, rows[2], j), terms[2], total)
                    total = axpy(load_scalar(v, rows[3], j), terms[3], total)
                    store_vector(gram, i * value_count + j, c, total)
                column = i * role_count + c
                if steps[0] == steps[3]:
                    accumulate_vector(
                        sums, steps[0], column, add(add(terms[0], terms[1]), add(terms[2], terms[3]))
                    )
                else:
                    accumulate_vector(sums, steps[0], column, terms[0])
                    accumulate_vector(sums, steps[1], column, terms[1])
                    accumulate_vector(sums, steps[2], column, terms[2])
                    accumulate_vector(sums, steps[3], column, terms[3])


def sum_weighted_moments(values: Array, probability: Array) -> tuple[Array, Array]:
    """Return Σ p v over parts, (model, step, value, role), and Σ p v vᵀ, (model, value, value, role).

    `probability` is (model, step, part, role).
    """
    model_count, step_count, _, role_count = probability.shape
    value_count = values.shape[3]
    gram_shape = model_count, value_count, value_count, role_count
    if not isinstance(values, np.ndarray):
        # One product for each step, because a single one over all steps would occupy few of a GPU's cores.
        gram = (_multiply_pairs(values).mT @ probability).sum(axis=1)
        return values.mT @ probability, gram.reshape(gram_shape)
    sums = _allocate_with_slack(np.zeros, model_count, step_count, value_count, role_count)
    lower = allocate_padded(model_count, value_count**2, role_count)
    rows, weights = _flatten_rows(values), _flatten_rows(probability)
    for model, model_sums in enumerate(sums.reshape(model_count, step_count, -1)):
        _sum_moments(rows[model % len(rows)], values.shape[2], weights[model], model_sums, lower[model])
    lower = lower[..., :role_count].reshape(gram_shape)
    return sums, np.where(np.tri(value_count, dtype=bool)[..., None], lower, lower.swapaxes(1, 2))
