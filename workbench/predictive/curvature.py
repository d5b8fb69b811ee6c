"""The Hessian of F: the posterior covariance of the free values, and a linear network's fixed point."""

from itertools import accumulate

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.core.errors import Diverged, WorkbenchError
from workbench.predictive.messages import Precision, invert_matrices, invert_submatrices
from workbench.predictive.state import NetworkState

MAX_FREE_UNITS = 4096


def validate_free_unit_count(unit_count: int) -> None:
    if unit_count > MAX_FREE_UNITS:
        raise WorkbenchError(
            f"the network has {unit_count} free units, but posterior variances allow {MAX_FREE_UNITS}; "
            "use smaller hidden layers"
        )


def invert_hessian(hessian: Array, is_clamped: Array = None) -> Array:
    """Return the posterior covariance, which is 0 for the units in the (sample, unit) mask `is_clamped`."""
    try:
        if is_clamped is None:
            return invert_matrices(hessian)
        return invert_submatrices(get_namespace(hessian), hessian, is_clamped)
    except np.linalg.LinAlgError:
        raise Diverged("the Hessian is singular: the weights are too large for the precisions") from None


def compute_total_precision(state: NetworkState, level: int) -> Array:
    """Return the Hessian's diagonal: a unit's precision plus the contribution of the layer below."""
    weights = state.layers[level + 1].weights
    precision_from_below = state.precisions[level + 1].diagonal @ (weights * weights)
    return state.precisions[level].diagonal + state.compute_derivative(level) ** 2 * precision_from_below


class Curvature:
    """H = Σ_l J_lᵀ Π_l J_l, where J_l = ∂ε_l/∂(the free values, concatenated), and `covariance` = H⁻¹.

    Exact for a linear network; for any other, Laplace's approximation at the batch's mean slopes.
    """

    def __init__(self, state: NetworkState) -> None:
        self._state, xp, eye = state, state.xp, state.backend.eye
        boundaries = [0, *accumulate(state.layers[level].size for level in state.free_levels)]
        self._slices = {level: slice(*boundaries[i : i + 2]) for i, level in enumerate(state.free_levels)}
        validate_free_unit_count(unit_count := boundaries[-1])
        self._jacobians, hessian = {}, 0
        for level in range(state.free_levels.start, state.bottom_level + 1):
            layer, precision = state.layers[level], state.precisions[level]
            jacobian = state.backend.zeros(layer.size, unit_count)
            if level in self._slices:
                jacobian[:, self._slices[level]] = eye(layer.size)
            if level - 1 in self._slices:
                jacobian[:, self._slices[level - 1]] = -layer.weights * xp.mean(
                    state.compute_derivative(level - 1), axis=0
                )
            self._jacobians[level] = jacobian
            if layer.softmax:
                probabilities = state.predictions[level]
                softmax_hessian = (
                    probabilities[:, :, None]
                    * (eye(layer.size) - probabilities[:, None, :])
                    * precision.values[..., None]
                )
                precision = Precision(xp, xp.mean(softmax_hessian, axis=0, keepdims=True))
            if level < state.bottom_level or state.errors[level] is not None:
                hessian = hessian + jacobian.T @ precision.multiply(jacobian)
        is_clamped = None
        if state.top_missing is not None:
            is_clamped = state.backend.zeros(state.sample_count, unit_count) > 0
            is_clamped[:, self._slices[0]] = ~state.top_missing
        self.covariance = invert_hessian(hessian, is_clamped)

    def compute_newton_step(self, directions: dict[int, Array]) -> dict[int, Array]:
        xp, values = self._state.xp, self._state.values
        parts = [directions[k] if k in directions else xp.zeros_like(values[k]) for k in self._slices]
        direction = xp.concat(parts, axis=1)
        is_shared = self.covariance.shape[0] == 1
        step = direction @ self.covariance[0] if is_shared else (direction[:, None] @ self.covariance)[:, 0]
        return {level: step[:, unit_slice] for level, unit_slice in self._slices.items()}

    def compute_error_variance(self, level: int) -> Array:
        """Return the posterior variance of each error in a layer."""
        if (jacobian := self._jacobians.get(level)) is None:
            return 0.0
        return self._state.xp.sum((jacobian @ self.covariance) * jacobian, axis=-1)

    def compute_weighted_error_covariance(self, level: int) -> Array:
        """Return the batch's mean posterior covariance of a layer's Π ε with the activity above it."""
        state = self._state
        covariance = self._jacobians[level] @ self.covariance[..., self._slices[level - 1]]
        weighted = state.xp.mean(state.precisions[level].multiply(covariance), axis=0)
        return weighted * state.xp.mean(state.compute_derivative(level - 1), axis=0)
