"""A numba type of 16 float32 SIMD lanes, with arithmetic operators in which scalars are broadcast.

Pointers to these vectors replace arrays, whose slices and vectorised loops take far longer to compile.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from workbench.inference.simd import allocate_padded

LANE_COUNT = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)

jit_callee = njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class LanesType(types.Type):
    """The numba type of LANE_COUNT float32 values."""


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: LanesType) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_LANES = LanesType("Float32Lanes")


def allocate_lanes(*shape: int) -> np.ndarray:
    """Return float32 zeros, (*shape, lane), with the alignment that vectors need."""
    return allocate_padded(*shape, LANE_COUNT // 2).view(np.float32)


def _emit_vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Emit each of `args` as a vector."""

    def emit_broadcast(value: Any, numba_type: Any) -> Any:
        scalar = context.cast(builder, value, numba_type, types.float32)
        first = builder.insert_element(_VECTOR(None), scalar, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))

    return [x if t == _LANES else emit_broadcast(x, t) for x, t in zip(args, signature.args, strict=True)]


def _register_operator(function: Any, instruction: str) -> None:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = _emit_vectors(context, builder, signature, args)
        return getattr(builder, instruction)(*vectors, flags=["contract"])

    type_callable(function)(lambda _context: lambda x, y: _LANES if _LANES in (x, y) else None)
    for operands in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
        lower_builtin(function, *operands)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_operator(getattr(operator, _name), _instruction)
    _register_operator(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def broadcast(_typing: Any, scalar: Any) -> Any:
    return _LANES(scalar), lambda *arguments: _emit_vectors(*arguments)[0]


@intrinsic
def select_less(_typing: Any, x: Any, y: Any, if_less: Any, otherwise: Any) -> Any:
    """Return `if_less` in the lanes where x < y, and `otherwise` in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = _emit_vectors(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered("<", *vectors[:2]), *vectors[2:])

    return _LANES(x, y, if_less, otherwise), emit


@intrinsic
def is_all_less(_typing: Any, x: Any, y: Any) -> Any:
    """Return whether x < y in every lane."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(LANE_COUNT))
        return builder.icmp_signed("==", mask, mask.type(-1))

    return types.boolean(_LANES, _LANES), emit


def _make_math_intrinsic(name: str) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        signature, symbol = ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.{name}.v{LANE_COUNT}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), args)

    return intrinsic(lambda _typing, x: (_LANES(_LANES), emit))


exp, log = map(_make_math_intrinsic, ("exp", "log"))


def _make_pointer_intrinsic(element_type: Any) -> Any:
    """Return an intrinsic that converts an address to a pointer, which is indexed without bounds checks."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda _typing, address: (types.CPointer(element_type)(types.intp), emit))


to_lanes_pointer, to_float_pointer = map(_make_pointer_intrinsic, (_LANES, types.float32))


@intrinsic
def offset_pointer(_typing: Any, pointer: Any, index: Any) -> Any:
    """Return a pointer to pointer[index]."""
    return pointer(pointer, types.intp), lambda _context, builder, _, args: builder.gep(args[0], args[1:])
