"""A dot product and a weight update on int64 vectors. numba does not vectorise loops this short.

`weights` is a record that starts with at least as many int64 values as the tuple `features` holds.
The spike codec's format 1 depends on the exact results, including rounding and wraparound.
"""

from typing import Any

from llvmlite import ir
from numba import int64, void
from numba.core.cgutils import get_or_insert_function, unpack_tuple
from numba.extending import intrinsic


def _emit_vector(builder: Any, items: list[Any]) -> Any:
    vector = ir.VectorType(items[0].type, len(items))(None)
    for index, item in enumerate(items):
        vector = builder.insert_element(vector, item, ir.IntType(32)(index))
    return vector


def _emit_load(builder: Any, weights: Any, template: Any) -> Any:
    return builder.load(builder.bitcast(weights, template.type.as_pointer()), align=8)


@intrinsic
def compute_weighted_sum(_typing: Any, weights: Any, other_weights: Any, features: Any) -> Any:
    """Return sum((weights + other_weights) * features)."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        x = _emit_vector(builder, unpack_tuple(builder, arguments[2], len(features)))
        terms = builder.mul(
            builder.add(_emit_load(builder, arguments[0], x), _emit_load(builder, arguments[1], x)), x
        )
        function_type = ir.FunctionType(x.type.element, [x.type])
        reduce_add = get_or_insert_function(
            builder.module, function_type, f"llvm.vector.reduce.add.v{x.type.count}i64"
        )
        return builder.call(reduce_add, [terms])

    return int64(weights, other_weights, features), generate_code


@intrinsic
def update_weights(_typing: Any, weights: Any, step: Any, features: Any) -> Any:
    """Add (step * features) >> 8 to `weights` in place."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        x = _emit_vector(builder, unpack_tuple(builder, arguments[2], len(features)))
        change = builder.ashr(builder.mul(_emit_vector(builder, [arguments[1]] * x.type.count), x), x.type(8))
        updated = builder.add(_emit_load(builder, arguments[0], x), change)
        builder.store(updated, builder.bitcast(arguments[0], x.type.as_pointer()), align=8)

    return void(weights, step, features), generate_code
