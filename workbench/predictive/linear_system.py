"""A linear temporal network in block form, whose inference is one matrix product.

With z the hidden values of all layers, the errors of all layers are ε = J z − r. Here J = I − W, and r holds
each unit's recurrent input and bias, minus the observation. F is least at z = Gᵀ r, with G = Π J (Jᵀ Π J)⁻¹.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, Backend, to_numpy
from workbench.predictive.curvature import invert_hessian, validate_free_unit_count
from workbench.predictive.layers import Layer, Updates, validate_linear
from workbench.predictive.learning import compute_hebbian_update
from workbench.predictive.messages import Precision

_STABLE_RADIUS = 0.95
_RADIUS_BOUND_POWER = 128


class Observation(NamedTuple):
    """A batch of one time step. Samples that lack the same channels share a gain."""

    values: Array  # (sample, channel), with 0 where missing
    missing_patterns: Array = None  # (pattern, channel), or None if nothing is missing
    pattern_index: Array = None  # (sample,)

    @classmethod
    def from_values(cls, backend: Backend, values: np.ndarray) -> "Observation":
        if not (is_missing := np.isnan(values)).any():
            return cls(backend.array(values))
        indices: dict[bytes, int] = {}
        index = np.array([indices.setdefault(row.tobytes(), len(indices)) for row in is_missing])
        patterns = np.empty((len(indices), values.shape[1]), bool)
        patterns[index] = is_missing
        return cls(backend.array(np.where(is_missing, 0, values)), *map(backend.to_device, (patterns, index)))


class Gain(NamedTuple):
    jacobian: Array  # J, (unit, hidden unit)
    matrix: Array  # G, (pattern, unit, hidden unit)
    precision: Precision  # by pattern, with missing channels integrated out


class FixedPoint(NamedTuple):
    """Each field is (sample, unit), with the units of all layers concatenated from the top."""

    values: Array  # a missing observation is replaced by its prediction
    errors: Array
    messages: Array  # Π ε


class LinearSystem:
    """A copy of the parameters of `layers`, as one vector of `parameters` and a `precision`."""

    def __init__(self, backend: Backend, layers: Sequence[Layer]) -> None:
        self.backend, self.xp, self._layers = backend, backend.xp, layers
        boundaries = [0, *accumulate(layer.size for layer in layers)]
        self.slices = [slice(*pair) for pair in pairwise(boundaries)]
        self.hidden_count, self.unit_count = hidden_count, unit_count = boundaries[-2:]
        validate_free_unit_count(hidden_count)
        validate_linear(layers, range(len(layers) - 1))
        # W, the hidden and the sensory recurrent weights, and the bias.
        self._shapes = [
            (unit_count, hidden_count),
            (hidden_count,) * 2,
            layers[-1].recurrent.shape,
            (unit_count,),
        ]
        self._boundaries = [0, *accumulate(int(np.prod(shape)) for shape in self._shapes)]
        self.keys = list(self._get_views(backend.zeros(self._boundaries[-1])))
        self.parameters = self.pack(
            {(level, name): getattr(layers[level], name) for level, name in self.keys}
        )
        self._blocks = self._split_blocks(self.parameters)
        self._mask = self.pack(dict.fromkeys(self.keys, 1.0))
        self._updates = self.xp.zeros_like(self.parameters)
        self._update_blocks = self._split_blocks(self._updates)
        self._identity = backend.array(np.eye(unit_count, hidden_count))
        is_diagonal = [layer.precision.ndim == 1 for layer in layers]
        self._is_learned = backend.array(np.repeat(is_diagonal, np.diff(boundaries)))
        self.precision = backend.zeros(*(unit_count,) * (1 if all(is_diagonal) else 2))
        for layer, units in zip(layers, self.slices, strict=True):
            _get_block(self.precision, units, layer.precision.ndim)[...] = layer.precision

    def _split_blocks(self, vector: Array) -> list[Array]:
        spans = zip(pairwise(self._boundaries), self._shapes, strict=True)
        return [vector[start:stop].reshape(shape) for (start, stop), shape in spans]

    def _get_views(self, vector: Array) -> Updates:
        weights, hidden_recurrent, sensory_recurrent, bias = self._split_blocks(vector)
        views = {(len(self.slices) - 1, "recurrent"): sensory_recurrent}
        for level, (layer, units) in enumerate(zip(self._layers, self.slices, strict=True)):
            views[level, "bias"] = bias[units]
            if level:
                views[level, "weights"] = weights[units, self.slices[level - 1]]
            if units.stop <= self.hidden_count:
                views[level, "recurrent"] = _get_block(hidden_recurrent, units, layer.recurrent.ndim)
        return views

    def pack(self, arrays: Mapping[tuple[int, str], Array]) -> Array:
        """Return one array for each of `keys` as a vector with the layout of `parameters`."""
        vector = self.backend.zeros(self._boundaries[-1])
        for key, view in self._get_views(vector).items():
            view[...] = arrays[key]
        return vector

    def unpack(self, vector: Array) -> Updates:
        return {key: view + 0 for key, view in self._get_views(vector).items()}

    def write_layers(self) -> None:
        """Copy the parameters and precisions back to the layers."""
        for (level, name), value in self.unpack(self.parameters).items():
            setattr(self._layers[level], name, value)
        for layer, units in zip(self._layers, self.slices, strict=True):
            layer.precision = _get_block(self.precision, units, layer.precision.ndim) + 0

    def compute_gain(self, missing_patterns: Array = None) -> Gain:
        jacobian, precision = self._identity - self._blocks[0], Precision(self.xp, self.precision[None])
        if missing_patterns is not None:
            padding = self.backend.zeros(len(missing_patterns), self.hidden_count) > 0
            precision = precision.marginalize(self.xp.concat([padding, missing_patterns], axis=1))
        weighted = precision.multiply(jacobian)
        return Gain(jacobian, weighted @ invert_hessian(jacobian.T @ weighted), precision)

    def compute_offsets(self, previous: Array) -> Array:
        """Return each unit's recurrent input and bias, given the (sample, unit) values a step earlier."""
        _, hidden_recurrent, sensory_recurrent, bias = self._blocks
        hidden, sensory = previous[:, : self.hidden_count], previous[:, self.hidden_count :]
        sensory = (
            sensory * sensory_recurrent if sensory_recurrent.ndim == 1 else sensory @ sensory_recurrent.T
        )
        return self.xp.concat([hidden @ hidden_recurrent.T, sensory], axis=1) + bias

    def compute_prediction(self, offsets: Array) -> Array:
        """Return the sensory layer's value after a forward pass."""
        values = offsets[:, self.slices[0]]
        for above, units in pairwise(self.slices):
            values = values @ self._blocks[0][units, above].T + offsets[:, units]
        return values

    def solve(self, offsets: Array, observation: Observation, gain: Gain) -> FixedPoint:
        """Return the minimum of F. `offsets` is overwritten."""
        xp, (observed, patterns, index) = self.xp, observation
        offsets[:, self.hidden_count :] -= observed
        hidden = offsets @ gain.matrix[0] if index is None else (offsets[:, None] @ gain.matrix[index])[:, 0]
        errors, precision = hidden @ gain.jacobian.T - offsets, gain.precision
        if index is not None:
            observed = observed - errors[:, self.hidden_count :] * patterns[index]
            precision = Precision(xp, precision.values[index])
        return FixedPoint(xp.concat([hidden, observed], axis=1), errors, precision.weight_errors(errors))

    def compute_updates(
        self, previous: Array, observation: Observation, averaged: bool
    ) -> tuple[Array, Array, Array, Array]:
        """Return the inferred values, −∂F/∂`parameters`, Δlog π and F, as in the module `learning`.

        All but the first are means over the batch. The second is overwritten by the next call.
        """
        xp, split, index = self.xp, self.hidden_count, observation.pattern_index
        gain = self.compute_gain(observation.missing_patterns)
        values, errors, messages = self.solve(self.compute_offsets(previous), observation, gain)
        messages = messages / len(messages)

        def average_samples(by_pattern: Array) -> Array:
            return by_pattern[0] if index is None else xp.mean(by_pattern[index], axis=0)

        weights, hidden_recurrent, sensory_recurrent, bias = self._update_blocks
        mean_gain = average_samples(gain.matrix)  # the posterior covariance of Π ε with z
        weights[...] = compute_hebbian_update(messages, values[:, :split])
        if averaged:
            weights += mean_gain
        for block, units in (hidden_recurrent, slice(split)), (sensory_recurrent, slice(split, None)):
            block[...] = compute_hebbian_update(messages[:, units], previous[:, units], block.ndim)
        bias[...] = messages.sum(0)
        self._updates *= self._mask
        misfit, is_observed = (messages * errors).sum(0), average_samples(xp.sign(gain.precision.diagonal))
        precision_updates = (is_observed - misfit - xp.vecdot(mean_gain, gain.jacobian)) * self._is_learned
        energy = (misfit.sum() - average_samples(gain.precision.compute_log_determinant())) / 2
        return values, self._updates, precision_updates, energy

    def get_precision_diagonal(self) -> Array:
        """Return π as a writeable view."""
        return _get_block(self.precision, slice(0, self.unit_count), 1)

    def stabilize_filter(self, averaged: bool) -> None:
        """Scale the hidden recurrent weights down if the filter's spectral radius is too large.

        A local update treats the previous values as data, so nothing else keeps that recursion stable.
        """
        recurrent, limit = self._blocks[1], _STABLE_RADIUS if averaged else 1.0
        transition = to_numpy(recurrent.T @ self.compute_gain().matrix[0, : self.hidden_count])
        # A norm of a power bounds the radius, and costs a tenth as much as the eigenvalues.
        if np.abs(np.linalg.matrix_power(transition / limit, _RADIUS_BOUND_POWER)).sum() < 1:
            return
        if np.isfinite(transition).all() and (radius := np.abs(np.linalg.eigvals(transition)).max()) > limit:
            recurrent *= float(_STABLE_RADIUS / radius)


def _get_block(array: Array, units: slice, ndim: int) -> Array:
    """Return a writeable view of the diagonal block `units` of `array`, or for `ndim=1` of its diagonal."""
    if ndim == 2:
        return array[units, units]
    return (array if array.ndim == 1 else array.reshape(-1)[:: len(array) + 1])[units]
