"""Batches of models, trials and parts: sized for the cache on the CPU, and for the free memory on a GPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from workbench.core.backend import Backend, get_namespace
from workbench.core.threads import map_in_threads
from workbench.inference.array_trees import Tree, map_arrays

Value = TypeVar("Value")

CPU_BATCH_VALUES = 2**19


def concatenate_models(trees: Sequence[Tree]) -> Tree:
    if len(trees) == 1:
        return trees[0]
    return map_arrays(lambda *arrays: get_namespace(arrays[0]).concat(arrays), *trees)


def select_model(tree: Tree, index: int) -> Tree:
    """Return a view of one model, with a model axis of length 1."""
    return map_arrays(lambda array: array[index : index + 1], tree)


def copy_arrays(tree: Tree) -> Tree:
    return map_arrays(lambda array: get_namespace(array).asarray(array, copy=True), tree)


def map_batches(
    backend: Backend,
    function: Callable[[Any], Value],
    *sequences: Sequence[Any],
    item_values: float,
    multiple: int = 1,
) -> list[Value]:
    """Return `function` of consecutive batches of each of `sequences`, whose items need `item_values` floats.

    On the CPU, batches run in threads and their size is a multiple of `multiple`. It does not depend on the
    thread count, so results do not. On a GPU, a batch that runs out of memory is halved and repeated.
    """
    if backend.library == "torch":

        def map_sequence(items: Sequence[Any]) -> list[Value]:
            return backend.map_batches(lambda index: function(items[index]), len(items), 8 * item_values)

        return [output for items in sequences for output in map_sequence(items)]
    batches = []
    for items in sequences:
        batch_count = math.ceil(len(items) / max(1, CPU_BATCH_VALUES // item_values))
        size = multiple * math.ceil(len(items) / batch_count / multiple)
        batches += [items[start : start + size] for start in range(0, len(items), size)]
    return map_in_threads(function, batches)
