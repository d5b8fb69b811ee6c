"""Learning: the local updates, backpropagation's for comparison, and the optimisers that apply either.

ΔW ∝ Π ε f(x_above)ᵀ,    Δb ∝ Π ε,    Δlog π ∝ 1 − π ⟨ε² + posterior variance of ε⟩
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.core.backend import Array, Backend, get_namespace, to_numpy
from workbench.predictive.inference import Relaxation
from workbench.predictive.layers import Updates
from workbench.predictive.state import NetworkState

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_MAX_LEARNED_PRECISION = 1e8  # the precision of a unit with zero error would overflow


def compute_hebbian_update(messages: Array, activities: Array, ndim: int = 2) -> Array:
    """Return the sum over samples of Π ε f(x)ᵀ, or for `ndim=1` its diagonal."""
    return messages.T @ activities if ndim == 2 else (messages * activities).sum(0)


def compute_hebbian_updates(messages: Sequence[Array], activities: Sequence[Array]) -> Updates:
    """Return the updates of the biases and weights, given each layer's (sample, unit) Π ε and f(x)."""
    updates = {}
    for level, message in enumerate(messages):
        error = message / len(message)
        updates[level, "bias"] = error.sum(0)
        if level:
            updates[level, "weights"] = compute_hebbian_update(error, activities[level - 1])
    return updates


def compute_local_updates(state: NetworkState, messages: Sequence[Array]) -> Updates:
    """Return −∂F/∂parameter: the batch mean of each weighted error times its presynaptic activity."""
    pairs = zip(messages, state.values, strict=True)
    messages = [state.xp.zeros_like(value) if message is None else message for message, value in pairs]
    updates = compute_hebbian_updates(messages, state.activities)
    for level, (layer, message) in enumerate(zip(state.layers, messages, strict=True)):
        if layer.recurrent is not None and (previous := state.previous_activities[level]) is not None:
            error = message / state.sample_count
            updates[level, "recurrent"] = compute_hebbian_update(error, previous, layer.recurrent.ndim)
    return updates


def compute_backprop_updates(state: NetworkState) -> Updates:
    """Return the negative gradient of the bottom layer's loss. `state` must be at its forward pass."""
    messages = state.compute_weighted_errors()
    for level in range(state.bottom_level - 1, 0, -1):
        if messages[level + 1] is not None:
            messages[level] = (
                messages[level + 1] @ state.layers[level + 1].weights
            ) * state.compute_derivative(level)
    return compute_local_updates(state, messages)


def average_over_posterior(relaxation: Relaxation, updates: Updates) -> None:
    """Replace Π ε f(x)ᵀ by its posterior mean, so that weights and precisions cannot grow together."""
    state = relaxation.state
    for level in (above + 1 for above in state.free_levels):
        if not state.layers[level].softmax:
            updates[level, "weights"] += relaxation.curvature.compute_weighted_error_covariance(level)


def compute_precision_updates(relaxation: Relaxation) -> dict[int, Array]:
    """Return Δlog π. Without the posterior variance, a free layer's error would vanish and π diverge."""
    state, updates = relaxation.state, {}
    for level, (layer, precision) in enumerate(zip(state.layers, state.precisions, strict=True)):
        error = state.errors[level]
        if error is not None and not (layer.softmax or precision.is_full):
            variance = relaxation.curvature.compute_error_variance(level) if state.free_levels else 0.0
            is_observed = state.xp.sign(precision.diagonal)
            updates[level] = state.xp.mean(is_observed - precision.diagonal * (error**2 + variance), axis=0)
    return updates


def apply_precision_update(xp: Any, precision: Array, change: Array) -> Array:
    """Return π exp(`change`), with `change` clipped to ±1 to limit the effect of an outlier."""
    return (precision * xp.exp(change.clip(-1.0, 1.0))).clip(0.0, _MAX_LEARNED_PRECISION)


def compute_angle(update: Array, reference: Array) -> float:
    """Return the angle between two updates in degrees, or 90 if either is zero."""
    xp = get_namespace(update)
    a, b = (xp.astype(array, xp.float64).reshape(-1) for array in (update, reference))
    norm_product = math.sqrt(a @ a) * math.sqrt(b @ b)
    return math.degrees(math.acos(np.clip(float(a @ b) / norm_product, -1, 1))) if norm_product else 90.0


class Adam:
    """Adam (Kingma and Ba 2015) for NumPy and torch arrays. It is elementwise, so learning stays local."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.step_count = backend, 0
        self._moments: dict[str, Array] = {}  # the moments, without their factors 1 − β

    def get_moments(self, key: tuple[int, str], template: Array) -> list[Array]:
        """Return the mean and the square of the updates of one layer's parameter."""
        names = [f"{moment}_{key[1]}_{key[0]}" for moment in ("mean", "square")]
        if names[0] not in self._moments:
            self._moments |= {name: self._backend.xp.zeros_like(template) for name in names}
        return [self._moments[name] for name in names]

    def compute_step(self, update: Array, mean: Array, square: Array, rate: float) -> Array:
        """Update the moments in place, and overwrite `update` with the change at step `step_count`."""
        mean_correction, square_correction = ((1 - beta) / (1 - beta**self.step_count) for beta in _BETAS)
        mean *= _BETAS[0]
        mean += update
        update *= update
        square *= _BETAS[1]
        square += update
        denominator = self._backend.xp.sqrt(square)
        denominator += _EPSILON / math.sqrt(square_correction)
        update[...] = mean
        update /= denominator
        update *= rate * mean_correction / math.sqrt(square_correction)
        return update

    def reset(self) -> None:
        self.step_count, self._moments = 0, {}

    def get_state(self) -> dict[str, Any]:
        return {"adam_count": self.step_count} | {
            f"adam_{key}": to_numpy(moment).copy() for key, moment in self._moments.items()
        }

    def load_state(self, arrays: Mapping[str, Any]) -> None:
        state = {key.removeprefix("adam_"): arrays[key] for key in arrays if key.startswith("adam_")}
        self.step_count = int(state.pop("count"))
        self._moments = {key: self._backend.array(value) for key, value in state.items()}


def compute_rms(errors: np.ndarray) -> float:
    """Return the root mean square of the errors that are not NaN."""
    return float(np.sqrt(np.nanmean(errors**2)))
