"""A batch's values, predictions and errors, with the free energy F and its gradient.

    ε_l = x_l − (W_l f(x_above) + b_l),    F = ½ Σ_l (ε_lᵀ Π_l ε_l − log|Π_l|)

Only what has changed is recomputed. An error that is known to be zero is None, and is skipped.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from workbench.core.backend import Array, Backend
from workbench.predictive.layers import ACTIVATIONS, Layer
from workbench.predictive.messages import Precision, PredictionError


def _apply_weights(weights: Array, rows: Array) -> Array:
    """Return rows @ weightsᵀ with the samples contiguous, a layout that BLAS parallelises better."""
    return (weights @ rows.T).T


class Batch(NamedTuple):
    """The arguments of `NetworkState` for one training step."""

    top: Array
    bottom: Array
    previous: Sequence[Array] | None = None
    has_missing: tuple[bool, bool] | None = None


class NetworkState:
    """The state of a batch, initialised by a forward pass that sets unclamped values to their predictions.

    `top` and `bottom` are (sample, unit), with NaN where free, or None. `previous` holds each layer's
    value at the previous time step. `has_missing` says whether `top` and `bottom` hold NaN, which avoids
    reading them from a GPU. `prior` replaces the top layer's mean and precision.
    """

    def __init__(
        self, backend: Backend, layers: Sequence[Layer], top: Array, bottom: Array,
        previous: Sequence[Array] | None = None, has_missing: tuple[bool, bool] | None = None,
        prior: tuple[Array, Array] | None = None,
    ) -> None:  # fmt: skip
        self.backend, self.layers, self.bottom_level = backend, layers, len(layers) - 1
        self.xp = xp = backend.xp
        self.sample_count = next(
            (array.shape[0] for array in (top, bottom, *(previous or ())) if array is not None), 1
        )
        self.previous_activities = [
            None if previous is None else layer.compute_activity(xp, previous[level])
            for level, layer in enumerate(layers)
        ]
        self._offsets = [
            layer.compute_offset(array) for layer, array in zip(layers, self.previous_activities, strict=True)
        ]
        self.precisions = [Precision(xp, layer.precision[None]) for layer in layers]
        if prior is not None:
            self._offsets[0], self.precisions[0] = prior[0], Precision(xp, prior[1])

        self._bottom = bottom
        self.top_missing, self.bottom_missing = map(
            self._find_missing, (top, bottom), has_missing or (None, None)
        )
        if self.bottom_missing is not None:
            self.precisions[-1] = self.precisions[-1].marginalize(self.bottom_missing)
        # The bottom layer is never updated by descent: its unclamped units equal their predictions.
        self.free_levels = range(int(top is not None and self.top_missing is None), self.bottom_level)

        self.values: list[Array] = [None] * len(layers)
        self.predictions, self.activities, self.errors = (list(self.values) for _ in range(3))
        self.predictions[0] = xp.broadcast_to(self._offsets[0], (self.sample_count, layers[0].size))
        if self.top_missing is not None:
            top = xp.where(self.top_missing, self.predictions[0], top)
        for level in range(self.bottom_level):
            self.values[level] = top if level == 0 and top is not None else self.predictions[level]
            self._update_prediction_below(level)
        self._frozen_values: list[Array] | None = None
        self._misfit: Array = None
        for level in range(len(layers)):
            self._update_error(level)

    def _find_missing(self, clamp: Array, has_missing: bool | None) -> Array:
        if clamp is None or has_missing is False:
            return None
        is_missing = self.xp.isnan(clamp)
        return is_missing if has_missing or bool(self.xp.any(is_missing)) else None

    def _update_prediction_below(self, level: int) -> None:
        below = self.layers[level + 1]
        self.activities[level] = self.layers[level].compute_activity(self.xp, self.values[level])
        prediction = _apply_weights(below.weights, self.activities[level])
        if self._offsets[level + 1].ndim == 1:  # adding whole arrays is faster than broadcasting
            self._offsets[level + 1] = self.xp.zeros_like(prediction) + self._offsets[level + 1]
        prediction += self._offsets[level + 1]
        if below.softmax:
            self._logits = prediction - self.xp.max(prediction, axis=1, keepdims=True)
            prediction = self.xp.exp(self._logits)
            self._partition = self.xp.sum(prediction, axis=1, keepdims=True)
            prediction /= self._partition
        self.predictions[level + 1] = prediction

    def _update_error(self, level: int) -> None:
        prediction = self.predictions[level]
        if level == self.bottom_level:
            observed = prediction if self._bottom is None else self._bottom
            self.values[-1] = (
                observed
                if self.bottom_missing is None
                else self.xp.where(self.bottom_missing, prediction, observed)
            )
        self.errors[level] = None if self.values[level] is prediction else self.values[level] - prediction

    def freeze_predictions(self) -> None:
        self._frozen_values = list(self.values)

    def update_values(self, values: Mapping[int, Array]) -> None:
        """Set the values of some free layers, and recompute the dependent predictions and errors."""
        self._misfit = None
        for level, value in values.items():
            self.values[level] = value
            if self._frozen_values is None:
                self._update_prediction_below(level)
        for level in {*values, *(level + 1 for level in values)}:
            self._update_error(level)

    def compute_derivative(self, level: int) -> Array:
        value = (self._frozen_values or self.values)[level]
        return ACTIVATIONS[self.layers[level].activation].derivative(self.xp, value, self.activities[level])

    def compute_weighted_errors(self) -> list[Array]:
        return [
            None if error is None else precision.weight_errors(error)
            for precision, error in zip(self.precisions, self.errors, strict=True)
        ]

    def compute_descent_directions(self, messages: Sequence[Array]) -> dict[int, Array]:
        """Return −∂F/∂x = f′(x) ⊙ Wᵀ Π ε_below − Π ε for each free layer where it may be nonzero."""
        directions = {}
        for level in self.free_levels:
            own_message, below = messages[level], messages[level + 1]
            if below is not None:
                directions[level] = _apply_weights(self.layers[level + 1].weights.T, below)
                if self.layers[level].activation != "linear":
                    directions[level] *= self.compute_derivative(level)
                if own_message is not None:
                    directions[level] -= own_message
            elif own_message is not None:
                directions[level] = -own_message
        if self.top_missing is not None and 0 in directions:
            directions[0] = directions[0] * self.top_missing
        return directions

    def compute_misfit(self) -> Array:
        """Return ½ εᵀ Π ε, or the cross-entropy, as (sample, layer): the terms of F that depend on x."""
        if self._misfit is not None:
            return self._misfit
        xp, terms = self.xp, []
        for level, (error, precision) in enumerate(zip(self.errors, self.precisions, strict=True)):
            if error is None:
                terms.append(xp.zeros_like(self.values[level][:, 0]))
            elif self.layers[level].softmax:
                terms.append(
                    xp.vecdot(
                        precision.weight_errors(self.values[level]), xp.log(self._partition) - self._logits
                    )
                )
            else:
                terms.append((error * precision.weight_errors(error)).sum(1) / 2)
        self._misfit = xp.stack(terms, axis=1)
        return self._misfit

    def compute_energy(self) -> Array:
        """Return the free energy F of each sample."""
        gaussian_precisions = self.precisions[
            : -1 if self._bottom is None or self.layers[-1].softmax else None
        ]
        return (
            self.xp.sum(self.compute_misfit(), axis=1)
            - sum(precision.compute_log_determinant() for precision in gaussian_precisions) / 2
        )

    def get_prediction_error(self, level: int) -> PredictionError:
        xp, precision = self.xp, self.precisions[level]
        prediction, value = self.predictions[level], self.values[level]
        weighted = precision.weight_errors(value - prediction)
        if level == self.bottom_level and precision.is_full and self.bottom_missing is not None:
            # Correlated noise in the inputs that are observed is informative about the missing ones.
            value = xp.where(
                self.bottom_missing, value + weighted @ xp.linalg.inv(self.layers[-1].precision), value
            )
        diagonal = xp.broadcast_to(precision.diagonal, value.shape)
        return PredictionError(prediction, value, diagonal, value - prediction, weighted)
