"""Trees of arrays with a leading model axis, and how they are combined into one batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.inference.array_trees import Tree, map_arrays
from workbench.inference.trials import merge_axes


def index_models(tree: Tree, index: Any) -> Tree:
    """Index the first axis of every array. None adds a model axis, and an integer removes it."""
    return map_arrays(lambda array: array[index], tree)


def _concatenate_padded(*arrays: np.ndarray | None, mode: Any) -> np.ndarray:
    present = [array for array in arrays if array is not None]
    shape = np.max([array.shape for array in present], axis=0)
    return np.concatenate([
        np.zeros(shape, present[0].dtype) if array is None
        else np.pad(array, [(0, extra) for extra in shape - array.shape], mode)
        for array in arrays
    ])  # fmt: skip


def stack_models(trees: Sequence[Tree], mode: str = "constant") -> Tree:
    """Join NumPy trees of one model each. Short axes are padded with zeros, or by `numpy.pad`'s `mode`."""
    return map_arrays(partial(_concatenate_padded, mode=mode), *trees)


def select_models(mask: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Return each model from one of two trees, by `mask` (model,)."""
    xp = get_namespace(mask)
    if xp is np and len(mask) == 1:
        return if_true if mask[0] else if_false
    return map_arrays(lambda a, b: xp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), if_true, if_false)


def make_axis_indices(array: Array, axis_count: int, ndim: int) -> tuple[Array, ...]:
    """Return an index over each of the first `axis_count` axes of `array`, to broadcast among `ndim` axes."""
    xp = get_namespace(array)
    return tuple(
        xp.arange(length, device=array.device).reshape(length, *[1] * (ndim - axis - 1))
        for axis, length in enumerate(array.shape[:axis_count])
    )


def flatten_steps(array: Array) -> Array:
    """Return (model, trial, time, ...) as (model, row, ...)."""
    return merge_axes(array, 1 - array.ndim)


def flatten_matrices(array: Array) -> Array:
    return merge_axes(array, -2)
