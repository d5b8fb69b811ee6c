"""Matrices whose entries are SIMD vectors, with one independent problem in each lane.

Entry (i, j) is matrix[i, j * VECTOR_WIDTH : (j + 1) * VECTOR_WIDTH]. For small matrices this wastes no lanes
on padding, and a recursion waits on the latency of one step for eight problems at once.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench.inference.linalg import inline_kernel, internal_kernel
from workbench.inference.simd import (
    VECTOR_WIDTH,
    VectorType,
    assume_contiguous_rows,
    axpy,
    erase_layout,
    load_vector,
    store_vector,
    zero_vector,
)

_VECTOR_TYPE = VectorType("Float64Vector")


def _emit_lane_addresses(context: Any, builder: Any, array_type: Any, args: Any) -> list[Any]:
    """Emit the address of array[lane, row, column] for each lane. Spare lanes repeat the last."""
    array, (row, column) = context.make_array(array_type)(context, builder, args[0]), args[1:3]
    lane_count, addresses = builder.extract_value(array.shape, 0), []
    for lane in map(row.type, range(VECTOR_WIDTH)):
        index = builder.select(
            builder.icmp_signed("<", lane, lane_count), lane, builder.sub(lane_count, row.type(1))
        )
        addresses.append(cgutils.get_item_pointer(context, builder, array_type, array, [index, row, column]))
    return addresses


@intrinsic
def gather_lanes(_typing: Any, array: Any, row: Any, column: Any) -> Any:
    """Return array[:, row, column] as a vector, with its last element repeated in any spare lanes."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector = ir.Constant(ir.VectorType(ir.DoubleType(), VECTOR_WIDTH), None)
        for lane, address in enumerate(_emit_lane_addresses(context, builder, array, args)):
            vector = builder.insert_element(vector, builder.load(address), ir.IntType(32)(lane))
        return vector

    return _VECTOR_TYPE(array, types.intp, types.intp), emit


@intrinsic
def scatter_lanes(_typing: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """Set array[:, row, column] to the first lanes of `value`."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        addresses = _emit_lane_addresses(context, builder, array, args)
        for lane in reversed(range(VECTOR_WIDTH)):  # so that the last element overwrites the spare lanes
            builder.store(builder.extract_element(args[3], ir.IntType(32)(lane)), addresses[lane])

    return types.void(array, types.intp, types.intp, _VECTOR_TYPE), emit


@internal_kernel
def _add_blocks(out: np.ndarray, scale: float, a: np.ndarray, b: np.ndarray, lower: bool) -> None:
    out, a, b = assume_contiguous_rows(out), assume_contiguous_rows(a), assume_contiguous_rows(b)
    for i in range(0, len(a), 2):
        for j in range(0, min(len(b), i + 1) if lower else len(b), 2):
            s00 = s01 = s10 = s11 = zero_vector()
            for c in range(0, b.shape[1], VECTOR_WIDTH):
                a0, a1 = load_vector(a, i, c), load_vector(a, i + 1, c)
                b0, b1 = load_vector(b, j, c), load_vector(b, j + 1, c)
                s00, s01, s10, s11 = (
                    axpy(a0, b0, s00),
                    axpy(a0, b1, s01),
                    axpy(a1, b0, s10),
                    axpy(a1, b1, s11),
                )
            left, right = j * VECTOR_WIDTH, (j + 1) * VECTOR_WIDTH
            store_vector(out, i, left, axpy(scale, s00, load_vector(out, i, left)))
            store_vector(out, i, right, axpy(scale, s01, load_vector(out, i, right)))
            store_vector(out, i + 1, left, axpy(scale, s10, load_vector(out, i + 1, left)))
            store_vector(out, i + 1, right, axpy(scale, s11, load_vector(out, i + 1, right)))


@inline_kernel
def add_lane_product(out: np.ndarray, scale: float, a: np.ndarray, b: np.ndarray, lower: bool) -> None:
    """Add scale a bᵀ to `out` in each lane, or at least its lower triangle if `lower`.

    It works in blocks of 2 × 2, so the memory of all three must extend to an even number of rows, and that of
    `out` to an even number of columns. `b` gives the inner dimension.
    """
    _add_blocks(erase_layout(out), scale, erase_layout(a), erase_layout(b), np.bool_(lower))
