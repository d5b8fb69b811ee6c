"""Trees of arrays: an array, None, or a named tuple, dataclass or dict of trees."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, TypeVar

import numpy as np

from workbench.core.backend import Array

Tree = TypeVar("Tree")


def map_arrays(function: Callable[..., Array], *trees: Any) -> Any:
    """Return the tree of `function(*arrays)`. An array that one of the trees lacks is passed as None."""
    if isinstance(trees[0], np.ndarray):
        return function(*trees)
    present = [tree for tree in trees if tree is not None]
    if not present:
        return None
    if isinstance(first := present[0], dict):
        keys = dict.fromkeys(key for tree in present for key in tree)
        return {key: map_arrays(function, *(tree.get(key) for tree in trees)) for key in keys}
    if not (names := vars(first) if is_dataclass(first) else getattr(first, "_fields", None)):
        return function(*trees)
    return type(first)(
        *(map_arrays(function, *(getattr(tree, name, None) for tree in trees)) for name in names)
    )
