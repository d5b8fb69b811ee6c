"""SIMD intrinsics for numba, on vectors of eight float64 lanes.

numba does not vectorise loops of a dozen elements, and a BLAS call costs more than a small product.
LLVM lowers these intrinsics to the vector instructions that the processor has.
"""

import ctypes
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, models, register_model

VECTOR_WIDTH = 8
_VECTOR = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)
_POINTER = _VECTOR.as_pointer()
_INDEX = ir.IntType(32)
_INDICES = ir.VectorType(_INDEX, VECTOR_WIDTH)
_ZEROS = ir.Constant(_VECTOR, None)
_BITS = ir.VectorType(ir.IntType(64), VECTOR_WIDTH)
_ROUNDING_OFFSET = 1.5 * 2**52 + 1023  # x + this has round(x), biased as an exponent, in its low bits


class VectorType(types.Type):
    """The numba type of VECTOR_WIDTH float64 values."""


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_VECTOR_TYPE = VectorType("Float64Vector")


def allocate_padded(*shape: int) -> np.ndarray:
    """Return zeros whose last axis is padded to a multiple of VECTOR_WIDTH and aligned to cache lines."""
    shape = *shape[:-1], -(-shape[-1] // VECTOR_WIDTH) * VECTOR_WIDTH
    buffer = np.zeros(math.prod(shape) + VECTOR_WIDTH)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))  # much faster than buffer.ctypes
    return np.ndarray(shape, float, buffer, -address % (8 * VECTOR_WIDTH))


def as_writeable_contiguous(array: np.ndarray) -> np.ndarray:
    """Return `array` C-contiguous and writeable, so that numba compiles one specialisation for it."""
    return array if array.flags.carray else np.array(array, order="C")


def _disable_unrolling(builder: Any) -> None:
    """Optimise for size: unrolled loops over a few rows are slower, and take 50% longer to compile."""
    builder.function.attributes.add("optsize")


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], matrix, args[1:3])


def _emit_vector_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit a vector pointer. The last axis is assumed contiguous, whatever the array's layout type."""
    row = _emit_address(context, builder, signature, [*args[:2], args[2].type(0)])
    return builder.bitcast(builder.gep(row, [args[2]]), _POINTER)


def emit_broadcast(builder: Any, value: Any) -> Any:
    """Emit a vector with the scalar `value` in every lane. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(
        ir.Constant(ir.VectorType(value.type, VECTOR_WIDTH), None), value, _INDEX(0)
    )
    return builder.shuffle_vector(first, first, ir.Constant(_INDICES, None))


def _emit_mask(builder: Any, comparison: str, index: Any) -> Any:
    """Emit the mask of the lanes whose index satisfies `comparison` with `index`."""
    lane_indices = ir.Constant(_INDICES, list(range(VECTOR_WIDTH)))
    return builder.icmp_signed(
        comparison, lane_indices, emit_broadcast(builder, builder.trunc(index, _INDEX))
    )


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@intrinsic
def erase_layout(_typing: Any, matrix: Any) -> Any:
    """Return `matrix` typed with any layout, so that numba compiles one specialisation of its consumer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return impl_ret_borrowed(context, builder, signature.return_type, args[0])

    return matrix.copy(layout="A")(matrix), emit


@intrinsic
def assume_contiguous_rows(_typing: Any, array: Any) -> Any:
    """Return `array` with a constant unit stride on its last axis, which frees registers."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, args[0])
        view.strides = builder.insert_value(view.strides, context.get_constant(types.intp, 8), array.ndim - 1)
        return impl_ret_borrowed(context, builder, array, view._getvalue())

    return array(array), emit


@intrinsic
def load_scalar(_typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return matrix[row, column], without wrapping negative indices."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _disable_unrolling(builder)
        return builder.load(_emit_address(context, builder, signature, args))

    return types.float64(matrix, types.intp, types.intp), emit


@intrinsic
def load_vector(_typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return matrix[row, column : column + VECTOR_WIDTH], without bounds checks."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_vector_address(context, builder, signature, args), align=8)

    return _VECTOR_TYPE(matrix, types.intp, types.intp), emit


@intrinsic
def store_vector(_typing: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """Set matrix[row, column : column + VECTOR_WIDTH] to `value`, without bounds checks."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[3], _emit_vector_address(context, builder, signature, args), align=8)

    return types.void(matrix, types.intp, types.intp, _VECTOR_TYPE), emit


@intrinsic
def load_masked(_typing: Any, matrix: Any, row: Any, column: Any, count: Any) -> Any:
    """Load the first `count` lanes as `load_vector` does, and return 0 in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _disable_unrolling(builder)
        address, mask = (
            _emit_vector_address(context, builder, signature, args),
            _emit_mask(builder, "<", args[3]),
        )
        return _emit_call(
            builder, f"llvm.masked.load.v{VECTOR_WIDTH}f64.p0", _VECTOR, address, _INDEX(8), mask, _ZEROS
        )

    return _VECTOR_TYPE(matrix, types.intp, types.intp, types.intp), emit


@intrinsic
def store_masked(_typing: Any, matrix: Any, row: Any, column: Any, count: Any, value: Any) -> Any:
    """Store the first `count` lanes as `store_vector` does."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _disable_unrolling(builder)
        address, mask = (
            _emit_vector_address(context, builder, signature, args),
            _emit_mask(builder, "<", args[3]),
        )
        _emit_call(
            builder,
            f"llvm.masked.store.v{VECTOR_WIDTH}f64.p0",
            ir.VoidType(),
            args[4],
            address,
            _INDEX(8),
            mask,
        )

    return types.void(matrix, types.intp, types.intp, types.intp, _VECTOR_TYPE), emit


@intrinsic
def extract_element(_typing: Any, vector: Any, index: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return types.float64(_VECTOR_TYPE, types.intp), emit


@intrinsic
def zero_leading_elements(_typing: Any, vector: Any, index: Any) -> Any:
    """Return `vector` with 0 in the lanes before `index`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(_emit_mask(builder, ">=", args[1]), args[0], _ZEROS)

    return _VECTOR_TYPE(_VECTOR_TYPE, types.intp), emit


@intrinsic
def zero_vector(_typing: Any) -> Any:
    return _VECTOR_TYPE(), lambda *_: _ZEROS


@intrinsic
def unit_vector(_typing: Any, index: Any) -> Any:
    """Return 1 in lane `index`, if it is in range, and 0 in the others."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        _disable_unrolling(builder)
        return builder.uitofp(_emit_mask(builder, "==", args[0]), _VECTOR)

    return _VECTOR_TYPE(types.intp), emit


@intrinsic
def nan_to_zero(_typing: Any, vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("ord", *args, *args), args[0], _ZEROS)

    return _VECTOR_TYPE(_VECTOR_TYPE), emit


def _make_signature(*operands: Any) -> Any:
    """Return the signature of an elementwise operation, each of whose operands is a vector or a scalar."""
    return _VECTOR_TYPE(*(_VECTOR_TYPE if operand == _VECTOR_TYPE else types.float64 for operand in operands))


def _emit_arithmetic(builder: Any, instruction: str, *operands: Any) -> Any:
    """Emit an elementwise `instruction`, which LLVM may contract into a fused multiply-add."""
    vectors = (emit_broadcast(builder, operand) for operand in operands)
    return getattr(builder, instruction)(*vectors, flags=["contract"])


def _make_binary_intrinsic(instruction: str) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _emit_arithmetic(builder, instruction, *args)

    return intrinsic(lambda _typing, x, y: (_make_signature(x, y), emit))


# These are functions because numba's operator overloads are global to the process.
add, subtract, multiply, divide = map(_make_binary_intrinsic, ("fadd", "fsub", "fmul", "fdiv"))


@intrinsic
def axpy(_typing: Any, a: Any, x: Any, y: Any) -> Any:
    """Return a x + y, elementwise. Scalars are broadcast."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _emit_arithmetic(builder, "fadd", _emit_arithmetic(builder, "fmul", *args[:2]), args[2])

    return _make_signature(a, x, y), emit


@intrinsic
def clip(_typing: Any, vector: Any, low: Any, high: Any) -> Any:
    """Return `vector` limited to [low, high]. NaN is propagated."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        value, low, high = (emit_broadcast(builder, arg) for arg in args)
        value = builder.select(builder.fcmp_ordered("<", value, low), low, value)
        return builder.select(builder.fcmp_ordered(">", value, high), high, value)

    return _make_signature(vector, low, high), emit


@intrinsic
def sum_vector(_typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in the same order on every processor."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        value, stride = args[0], VECTOR_WIDTH
        while stride := stride // 2:
            permutation = ir.Constant(_INDICES, [index ^ stride for index in range(VECTOR_WIDTH)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, permutation))
        return builder.extract_element(value, _INDEX(0))

    return types.float64(_VECTOR_TYPE), emit


@intrinsic
def _shift_into_exponent(_typing: Any, vector: Any) -> Any:
    """Return 2ᵏ, given k + _ROUNDING_OFFSET."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        shifted = builder.shl(builder.bitcast(args[0], _BITS), ir.Constant(_BITS, [52] * VECTOR_WIDTH))
        return builder.bitcast(shifted, _VECTOR)

    return _VECTOR_TYPE(_VECTOR_TYPE), emit


@njit(inline="always")
def tanh(x: Any) -> Any:
    """Return (e²ˣ - 1)/(e²ˣ + 1) to 3e-16, where e²ˣ = 2ᵏ eʳ and eʳ is its [6/6] Padé approximant."""
    doubled = multiply(2.0, clip(x, -20.0, 20.0))
    biased_k = axpy(doubled, 1 / math.log(2.0), _ROUNDING_OFFSET)
    r = axpy(subtract(biased_k, _ROUNDING_OFFSET), -math.log(2.0), doubled)
    square = multiply(r, r)
    even = axpy(square, axpy(square, axpy(square, 1 / 665280, 1 / 792), 5 / 44), 1.0)
    odd = multiply(r, axpy(square, axpy(square, 1 / 15840, 1 / 66), 1 / 2))
    numerator, denominator = multiply(_shift_into_exponent(biased_k), add(even, odd)), subtract(even, odd)
    return divide(subtract(numerator, denominator), add(numerator, denominator))


@njit(inline="always")
def accumulate_vector(matrix: np.ndarray, row: int, column: int, value: Any) -> None:
    """Add `value` to matrix[row, column : column + VECTOR_WIDTH], without bounds checks."""
    store_vector(matrix, row, column, add(load_vector(matrix, row, column), value))
