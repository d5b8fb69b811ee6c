"""Layers, their activation functions and the validation of their parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.core.backend import Array
from workbench.core.errors import WorkbenchError
from workbench.core.validation import to_float_array

PARAMETERS = ("weights", "bias", "recurrent", "precision")
Updates = dict[tuple[int, str], Array]  # by layer and parameter


class Activation(NamedTuple):
    function: Callable[[Any, Array], Array]  # f, from the namespace and x
    derivative: Callable[[Any, Array, Array], Array]  # f′, from the namespace, x and f(x)


ACTIVATIONS = {
    "tanh": Activation(lambda xp, x: xp.tanh(x), lambda xp, x, f: 1 - f * f),
    "relu": Activation(lambda xp, x: x * (x > 0), lambda xp, x, f: xp.astype(x > 0, x.dtype)),
    "linear": Activation(lambda xp, x: x, lambda xp, x, f: xp.ones_like(x)),
    "square": Activation(lambda xp, x: x * x, lambda xp, x, f: 2 * x),
}


@dataclass
class Layer:
    """A layer, predicted as weights · f(layer above) + recurrent · f(its previous value) + bias."""

    bias: Array
    precision: Array  # one for each unit, or a full matrix
    activation: str = "linear"  # f, as applied to this layer's own value
    weights: Array = None  # (units, units above); the top layer has none
    recurrent: Array = None  # (units, units), or its diagonal; only in the temporal form
    softmax: bool = False  # whether it holds class labels

    @property
    def size(self) -> int:
        return self.bias.shape[0]

    def compute_activity(self, xp: Any, value: Array) -> Array:
        return ACTIVATIONS[self.activation].function(xp, value)

    def compute_offset(self, previous_activity: Array) -> Array:
        """Return the part of the prediction that is constant during inference."""
        if previous_activity is None or self.recurrent is None:
            return self.bias
        diagonal = self.recurrent.ndim == 1
        return self.bias + (
            previous_activity * self.recurrent if diagonal else previous_activity @ self.recurrent.T
        )


def validate_linear(layers: Sequence[Layer], free_levels: range) -> None:
    if layers[-1].softmax or any(layers[level].activation != "linear" for level in free_levels):
        raise WorkbenchError("exact=True needs a linear network; set exact=False")


def validate_parameter(layers: list[Layer], level: int, name: str, value: Any, dtype: str) -> np.ndarray:
    """Return `value` as parameter `name` of layer `level`. A scalar is broadcast to every unit."""
    label, size = f"layer {level}'s {name}", layers[level].size
    array = to_float_array(value, label, dtype)
    shapes: list[tuple[int, ...]]
    if name == "weights":
        if level == 0:
            raise WorkbenchError("layer 0 is the top, so it has no weights; set its bias and precision")
        input_size = layers[level - 1].size
        shapes, reason = [(size, input_size)], f"it has {size} units and layer {level - 1} has {input_size}"
    else:
        shapes, reason = [(size,), *([] if name == "bias" else [(size, size)])], f"it has {size} units"
    if array.ndim == 0:
        array = np.full(shapes[0], array)
    if array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise WorkbenchError(f"{label} has shape {array.shape}, but {reason}; give shape {expected}")
    if name == "precision":
        _validate_precision(array, label, layers[level].softmax)
    return array


def _validate_precision(precision: np.ndarray, label: str, softmax: bool) -> None:
    diagonal = precision if precision.ndim == 1 else precision.diagonal()
    if diagonal.min() <= 0:
        raise WorkbenchError(
            f"{label} is {diagonal.min():g} at unit {diagonal.argmin()}; it must be positive"
        )
    if softmax and (precision.ndim == 2 or np.ptp(precision) > 0):
        raise WorkbenchError(f"{label} must be one number, because the layer holds class labels")
    if precision.ndim == 2:
        normalized = precision / np.sqrt(np.outer(diagonal, diagonal))
        if not np.allclose(normalized, normalized.T, atol=1e-6) or np.linalg.eigvalsh(normalized).min() <= 0:
            raise WorkbenchError(f"{label} must be a symmetric, positive definite matrix")
