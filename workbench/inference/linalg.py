"""Allocation-free linear algebra on matrices from `simd.allocate_padded`, and on blocks of them.

Rows are read and written in whole vectors, so an operation accesses columns past a block's last, up to
the next multiple of VECTOR_WIDTH. A root of a covariance P is any U with UᵀU = P.

Constants are passed as np.intp or np.bool_, or numba would compile a specialisation for each literal.
"""

from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features
from numba import njit

from workbench.core.compilation import jit
from workbench.inference.simd import (
    VECTOR_WIDTH,
    assume_contiguous_rows,
    axpy,
    erase_layout,
    extract_element,
    load_masked,
    load_scalar,
    load_vector,
    store_vector,
    sum_vector,
    unit_vector,
    zero_leading_elements,
    zero_vector,
)

# These functions allocate nothing, and reference counting would cost more than their arithmetic.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
# Functions that only compiled code calls need no Python wrapper, which is slow to compile.
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Each states `forceinline`, since a function would otherwise inherit it from its first caller.
kernel = jit(forceinline=False, **_OPTIONS)
internal_kernel = njit(forceinline=False, **_NO_WRAPPERS, **_OPTIONS)
inline_kernel = njit(forceinline=True, **_NO_WRAPPERS, **_OPTIONS)
# numba optimises and generates code for a function, and again within each caller. It instead pastes one of
# these into its caller, which suits a thin wrapper or a large function with a single call site.
macro_kernel = njit(inline="always")

_HAS_WIDE_REGISTERS = bool(get_host_cpu_features().get("avx512f"))  # otherwise eight vectors would spill
_UNDERFLOW_THRESHOLD = 1e-290
_PIVOT_TOLERANCE = 1e-14  # relative to the diagonal entry


@inline_kernel
def _multiply_row(a: np.ndarray, i: int, b: np.ndarray, c: int, start: int) -> Any:
    """Return a[i, start:] @ b[start:, c : c + VECTOR_WIDTH], with two accumulators to hide latency."""
    even = odd = zero_vector()
    j = start
    while j + 1 < len(b):
        even = axpy(load_scalar(a, i, j), load_vector(b, j, c), even)
        odd = axpy(load_scalar(a, i, j + 1), load_vector(b, j + 1, c), odd)
        j += 2
    if j < len(b):
        even = axpy(load_scalar(a, i, j), load_vector(b, j, c), even)
    return axpy(1.0, even, odd)


@inline_kernel
def _accumulate_four_rows(sums: Any, a: np.ndarray, i: int, j: int, row: Any) -> Any:
    return (
        axpy(load_scalar(a, i, j), row, sums[0]),
        axpy(load_scalar(a, i + 1, j), row, sums[1]),
        axpy(load_scalar(a, i + 2, j), row, sums[2]),
        axpy(load_scalar(a, i + 3, j), row, sums[3]),
    )


@inline_kernel
def _multiply_four_rows(a: np.ndarray, i: int, b: np.ndarray, c: int, start: int) -> Any:
    """Return `_multiply_row` for rows i to i + 3, so that each load of b serves four accumulators."""
    even = odd = zero_vector(), zero_vector(), zero_vector(), zero_vector()
    j = start
    while _HAS_WIDE_REGISTERS and j + 1 < len(b):
        even = _accumulate_four_rows(even, a, i, j, load_vector(b, j, c))
        odd = _accumulate_four_rows(odd, a, i, j + 1, load_vector(b, j + 1, c))
        j += 2
    while j < len(b):
        even = _accumulate_four_rows(even, a, i, j, load_vector(b, j, c))
        j += 1
    if not _HAS_WIDE_REGISTERS:
        return even
    return (
        axpy(1.0, even[0], odd[0]),
        axpy(1.0, even[1], odd[1]),
        axpy(1.0, even[2], odd[2]),
        axpy(1.0, even[3], odd[3]),
    )


@inline_kernel
def _store_product(out: np.ndarray, i: int, c: int, scale: float, value: Any) -> None:
    store_vector(out, i, c, axpy(scale, value, load_vector(out, i, c)) if scale else value)


@inline_kernel
def _multiply_row_blocks(out: np.ndarray, scale: float, a: np.ndarray, b: np.ndarray, upper: bool) -> None:
    for c in range(0, out.shape[1], VECTOR_WIDTH):
        for i in range(0, len(out) - 3, 4):
            rows = _multiply_four_rows(a, i, b, c, i if upper else 0)
            _store_product(out, i, c, scale, rows[0])
            _store_product(out, i + 1, c, scale, rows[1])
            _store_product(out, i + 2, c, scale, rows[2])
            _store_product(out, i + 3, c, scale, rows[3])


@internal_kernel
def _dispatch_row_blocks(out: np.ndarray, scale: float, a: np.ndarray, b: np.ndarray, upper: bool) -> None:
    if a.strides[1] == a.itemsize:  # not transposed
        _multiply_row_blocks(out, scale, assume_contiguous_rows(a), b, upper)
    else:
        _multiply_row_blocks(out, scale, a, b, upper)


@inline_kernel
def _multiply(out: np.ndarray, scale: float, a: np.ndarray, b: np.ndarray, upper: bool) -> None:
    """Add scale a @ b to `out`, or overwrite it if `scale` is 0. Remainder rows are inlined."""
    if len(out) >= 4:
        _dispatch_row_blocks(out, scale, a, b, upper)
    for i in range(len(out) - len(out) % 4, len(out)):
        for c in range(0, out.shape[1], VECTOR_WIDTH):
            _store_product(out, i, c, scale, _multiply_row(a, i, b, c, i if upper else 0))


@macro_kernel
def multiply_matrices(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Set out = a @ b."""
    _multiply(erase_layout(out), 0.0, erase_layout(a), erase_layout(b), np.bool_(False))


@macro_kernel
def multiply_triangle(out: np.ndarray, upper: np.ndarray, b: np.ndarray) -> None:
    """Set out = upper @ b, skipping the zeros below the diagonal."""
    _multiply(erase_layout(out), 0.0, erase_layout(upper), erase_layout(b), np.bool_(True))


@macro_kernel
def add_product(out: np.ndarray, scale: float, a: np.ndarray, b: np.ndarray) -> None:
    """Add scale a @ b to `out`. `scale` must not be 0."""
    _multiply(erase_layout(out), scale, erase_layout(a), erase_layout(b), np.bool_(False))


@inline_kernel
def read_row(out: np.ndarray, row: int, source: np.ndarray, source_row: int) -> None:
    """Copy a row of `source`, which need not be padded, and zero the remaining columns of `out`."""
    for c in range(0, out.shape[1], VECTOR_WIDTH):
        store_vector(out, row, c, load_masked(source, source_row, c, source.shape[1] - c))


@inline_kernel
def write_row(out: np.ndarray, row: int, source: np.ndarray, source_row: int) -> None:
    """Copy a row of `source` to `out`, which need not be padded."""
    tail_start = out.shape[1] - out.shape[1] % VECTOR_WIDTH
    for c in range(0, tail_start, VECTOR_WIDTH):  # masked stores are slow under AVX2
        store_vector(out, row, c, load_vector(source, source_row, c))
    for c in range(tail_start, out.shape[1]):
        out[np.uintp(row), np.uintp(c)] = load_scalar(source, source_row, c)


@inline_kernel
def sum_row_squares(matrix: np.ndarray, row: int) -> float:
    """Return the sum of squares of a row, including its padding."""
    squares = zero_vector()
    for c in range(0, matrix.shape[1], VECTOR_WIDTH):
        squares = axpy(load_vector(matrix, row, c), load_vector(matrix, row, c), squares)
    return sum_vector(squares)


@inline_kernel
def copy_matrix(out: np.ndarray, source: np.ndarray) -> None:
    """Apply `read_row` to every row."""
    for c in range(0, out.shape[1], VECTOR_WIDTH):
        for i in range(len(out)):
            store_vector(out, i, c, load_masked(source, i, c, source.shape[1] - c))


@inline_kernel
def transpose(out: np.ndarray, source: np.ndarray) -> None:
    for i in range(out.shape[1]):
        for j in range(len(out)):
            out[j, i] = load_scalar(source, i, j)


@inline_kernel
def set_zero(out: np.ndarray) -> None:
    for c in range(0, out.shape[1], VECTOR_WIDTH):
        for i in range(len(out)):
            store_vector(out, i, c, zero_vector())


@inline_kernel
def set_identity(out: np.ndarray, first_column: int) -> None:
    """Set `out` to zeros, with an identity block that starts at `first_column`."""
    set_zero(out)
    for i in range(min(len(out), out.shape[1] - first_column)):
        lane = (first_column + i) % VECTOR_WIDTH
        store_vector(out, i, first_column + i - lane, unit_vector(lane))


@inline_kernel
def _reflect(top_row: Any, products: Any, weights: Any) -> Any:
    """Return a reflected vector of the top row, and the multiples of the pivot column to add to `rest`."""
    row_weight, product_weight, row_shift, product_shift = weights
    reflected = axpy(product_weight, products, axpy(row_weight, top_row, zero_vector()))
    return reflected, axpy(product_shift, products, axpy(row_shift, top_row, zero_vector()))


@inline_kernel
def _compute_column_products(rest: np.ndarray, j: int, c: int) -> Any:
    """Return rest[:, j] @ rest[:, c : c + VECTOR_WIDTH], with four accumulators to hide latency."""
    s0 = s1 = s2 = s3 = zero_vector()
    blocked_count = len(rest) - len(rest) % 4
    for i in range(0, blocked_count, 4):
        s0 = axpy(load_scalar(rest, i, j), load_vector(rest, i, c), s0)
        s1 = axpy(load_scalar(rest, i + 1, j), load_vector(rest, i + 1, c), s1)
        s2 = axpy(load_scalar(rest, i + 2, j), load_vector(rest, i + 2, c), s2)
        s3 = axpy(load_scalar(rest, i + 3, j), load_vector(rest, i + 3, c), s3)
    for i in range(blocked_count, len(rest)):
        s0 = axpy(load_scalar(rest, i, j), load_vector(rest, i, c), s0)
    return axpy(1.0, axpy(1.0, s0, s1), axpy(1.0, s2, s3)) if blocked_count else s0


@inline_kernel
def _add_column(rest: np.ndarray, j: int, c: int, shift: Any) -> None:
    for i in range(len(rest)):
        store_vector(rest, i, c, axpy(load_scalar(rest, i, j), shift, load_vector(rest, i, c)))


@inline_kernel
def _eliminate_column(top: np.ndarray, rest: np.ndarray, j: int) -> Any:
    """Compute the Householder reflection that eliminates rest[:, j], and apply it to the vector holding j.

    The column stays in `rest`, since it defines the reflection. Return the weights for `_reflect`, and
    the column's inner products with the columns of that vector.
    """
    lane, c = j % VECTOR_WIDTH, j - j % VECTOR_WIDTH
    products = _compute_column_products(rest, j, c)
    pivot, squares = load_scalar(top, j, j), extract_element(products, lane)
    if squares < _UNDERFLOW_THRESHOLD:
        return (1.0, 0.0, 0.0, 0.0), products
    squares += pivot * pivot
    norm = np.sqrt(squares)
    inverse = 1 / norm
    weights = pivot * inverse, inverse, -inverse, -1 / (squares + pivot * norm)
    new, shift = _reflect(load_vector(top, j, c), products, weights)
    store_vector(top, j, c, zero_leading_elements(new, lane))
    _add_column(rest, j, c, zero_leading_elements(shift, lane + 1))
    return weights, products


@inline_kernel
def _reflect_top(top: np.ndarray, j: int, c: int, products: Any, weights: Any) -> Any:
    new, shift = _reflect(load_vector(top, j, c), products, weights)
    store_vector(top, j, c, new)
    return shift


@internal_kernel
def _eliminate_four_columns(top: np.ndarray, rest: np.ndarray, j: int) -> None:
    """Apply four Householder reflections to the later columns in one pass, to save loads and stores."""
    top, rest = assume_contiguous_rows(top), assume_contiguous_rows(rest)
    w0, _ = _eliminate_column(top, rest, j)
    w1, g1 = _eliminate_column(top, rest, j + 1)
    w2, g2 = _eliminate_column(top, rest, j + 2)
    w3, g3 = _eliminate_column(top, rest, j + 3)
    lane = j % VECTOR_WIDTH
    g10, g20, g21 = extract_element(g1, lane), extract_element(g2, lane), extract_element(g2, lane + 1)
    g30, g31, g32 = extract_element(g3, lane), extract_element(g3, lane + 1), extract_element(g3, lane + 2)
    for c in range(j - lane + VECTOR_WIDTH, top.shape[1], VECTOR_WIDTH):
        # Each product is corrected for the earlier reflections, which are not yet applied to `rest`.
        p0, p1, p2, p3 = _multiply_four_rows(rest.T, j, rest, c, np.intp(0))
        s0 = _reflect_top(top, j, c, p0, w0)
        s1 = _reflect_top(top, j + 1, c, axpy(g10, s0, p1), w1)
        s2 = _reflect_top(top, j + 2, c, axpy(g21, s1, axpy(g20, s0, p2)), w2)
        s3 = _reflect_top(top, j + 3, c, axpy(g32, s2, axpy(g31, s1, axpy(g30, s0, p3))), w3)
        for i in range(len(rest)):
            row = axpy(
                load_scalar(rest, i, j + 1), s1, axpy(load_scalar(rest, i, j), s0, load_vector(rest, i, c))
            )
            store_vector(
                rest, i, c, axpy(load_scalar(rest, i, j + 3), s3, axpy(load_scalar(rest, i, j + 2), s2, row))
            )


@internal_kernel
def _triangularise(top: np.ndarray, rest: np.ndarray) -> None:
    top, rest, blocked_count = (
        assume_contiguous_rows(top),
        assume_contiguous_rows(rest),
        len(top) - len(top) % 4,
    )
    for j in range(0, blocked_count, 4):
        _eliminate_four_columns(top, rest, j)
    for j in range(blocked_count, len(top)):
        weights, _ = _eliminate_column(top, rest, j)
        for c in range(j - j % VECTOR_WIDTH + VECTOR_WIDTH, top.shape[1], VECTOR_WIDTH):
            products = _compute_column_products(rest, j, c)
            _add_column(rest, j, c, _reflect_top(top, j, c, products, weights))


@macro_kernel
def triangularise(top: np.ndarray, rest: np.ndarray) -> None:
    """Update a QR factorisation in place: eliminate the first len(top) columns of `rest` in [top; rest].

    `top` is upper triangular with a non-negative diagonal, before and after. The eliminated columns of
    `rest` are left undefined.
    """
    _triangularise(erase_layout(top), erase_layout(rest))


@kernel
def cholesky(matrix: np.ndarray) -> None:
    """Overwrite [P | X] with [U | U⁻ᵀX], where U is the upper Cholesky factor. P may be singular."""
    for j in range(matrix.shape[0]):
        first_column, variance = j - j % VECTOR_WIDTH, matrix[j, j]
        pivot = variance
        for i in range(j):
            pivot -= matrix[i, j] * matrix[i, j]
        scale = 1 / np.sqrt(pivot) if pivot > _PIVOT_TOLERANCE * variance else 0.0
        for c in range(first_column, matrix.shape[1], VECTOR_WIDTH):
            row = load_vector(matrix, j, c)
            for i in range(j):
                row = axpy(-load_scalar(matrix, i, j), load_vector(matrix, i, c), row)
            store_vector(matrix, j, c, axpy(scale, row, zero_vector()))
        for c in range(j):
            matrix[j, c] = 0.0


@inline_kernel
def invert_triangle(out: np.ndarray, upper: np.ndarray) -> None:
    """Set out = upper⁻¹. Vectors wholly below the diagonal are not written, so they must hold zeros."""
    for j in range(out.shape[0] - 1, -1, -1):
        for c in range(j - j % VECTOR_WIDTH, out.shape[1], VECTOR_WIDTH):
            row = unit_vector(j - c)
            for i in range(out.shape[0] - 1, j, -1):
                row = axpy(-load_scalar(upper, j, i), load_vector(out, i, c), row)
            store_vector(out, j, c, axpy(1 / load_scalar(upper, j, j), row, zero_vector()))


@inline_kernel
def has_converged(root: np.ndarray, previous_root: np.ndarray, tolerance: float) -> bool:
    """Return whether two triangular roots agree to `tolerance`, relative to each column's norm."""
    for j in range(root.shape[0]):
        pivot = load_scalar(root, j, j)
        if abs(pivot - load_scalar(previous_root, j, j)) > 10 * tolerance * pivot:
            return False
        change = norm = 0.0
        for i in range(j + 1):
            change += abs(load_scalar(root, i, j) - load_scalar(previous_root, i, j))
            norm += abs(load_scalar(root, i, j))
        if change > tolerance * norm:
            return False
    return True


@kernel
def cholesky_batch(matrices: np.ndarray) -> None:
    """Apply `cholesky` to each matrix."""
    for matrix in matrices:
        cholesky(matrix)
