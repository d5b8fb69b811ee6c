"""A multilayer perceptron from the state posterior to each unit's expected count."""

from typing import NamedTuple, Self

import numpy as np
import xarray as xr

from workbench.core.backend import Array
from workbench.inference.smoother import Posterior

_AXES = {
    "input_weights": ("readout_feature", "hidden_unit"),
    "hidden_weights": ("hidden_layer", "hidden_unit", "hidden_unit_column"),
    "hidden_biases": ("readout_layer", "hidden_unit"),
    "output_weights": ("hidden_unit", "channel"),
    "output_biases": ("channel",),
}
_BLOCK_ROWS = 2048


def build_features(posterior: Posterior, u: np.ndarray) -> np.ndarray:
    """Return the posterior mean, the mean posterior variance and the inputs, as (trial, time, feature)."""
    variance = np.einsum("kii->k", posterior.cov)[posterior.cov_index] / posterior.mean.shape[2]
    return np.concatenate([posterior.mean, variance[..., None], u], axis=2, dtype=np.float32)


def scale_features(features: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return `features` clipped to `bounds` (2, feature), and scaled by them to [−4, 4]."""
    low, high = bounds
    return (np.clip(features, low, high) - (low + high) / 2) * (8 / np.where(high > low, high - low, 1))


class Network(NamedTuple):
    """The float32 weights of ReLU layers and of a linear output, which is the log rate."""

    input_weights: Array
    hidden_weights: Array
    hidden_biases: Array
    output_weights: Array
    output_biases: Array

    def compute_activations(self, x: Array) -> list[Array]:
        """Return the scaled features `x` (row, feature), each hidden layer's output, and the log rates."""
        activations = [x]
        for layer, weights in enumerate([self.input_weights, *self.hidden_weights]):
            x = x @ weights
            x += self.hidden_biases[layer]
            activations.append(x := x.clip(0, None))
        return [*activations, x @ self.output_weights + self.output_biases]

    def compute_gradients(self, activations: list[Array], errors: Array) -> list[Array]:
        """Return a loss's gradients in the order of the fields, given its gradient by the log rates.

        `activations` are those of `compute_activations`, without the log rates.
        """
        output_gradients = [activations[-1].T @ errors, errors.sum(0)]
        weight_gradients: list[Array] = []
        bias_gradients: list[Array] = []
        for layer, weights in reversed(list(enumerate([*self.hidden_weights, self.output_weights]))):
            errors = errors @ weights.T
            errors *= activations[layer + 1] > 0
            weight_gradients.insert(0, activations[layer].T @ errors)
            bias_gradients.insert(0, errors.sum(0))
        return weight_gradients + bias_gradients + output_gradients


class Readout(NamedTuple):
    """A trained network, and the steps to which it applies."""

    network: Network
    bounds: np.ndarray  # (2, feature): the features' range in training
    covers_gaps: bool  # whether it also predicts the steps at which no unit is observed

    def predict(self, features: np.ndarray, max_counts: np.ndarray) -> np.ndarray:
        """Return the expected counts (..., unit), which are at most `max_counts`."""
        rows = scale_features(features.reshape(-1, features.shape[-1]), self.bounds)
        rates = np.empty((len(rows), len(max_counts)), np.float32)
        for start in range(0, len(rows), _BLOCK_ROWS):
            log_rates = self.network.compute_activations(rows[start : start + _BLOCK_ROWS])[-1]
            rates[start : start + _BLOCK_ROWS] = np.exp(np.minimum(log_rates, np.log(max_counts, dtype="f4")))
        return rates.reshape(*features.shape[:-1], -1)

    def to_dataset(self) -> xr.Dataset:
        weights = {f"readout_{name}": (axes, getattr(self.network, name)) for name, axes in _AXES.items()}
        return xr.Dataset(weights).assign(
            readout_bounds=(("bound", "readout_feature"), self.bounds), readout_covers_gaps=self.covers_gaps
        )

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self | None:
        """Return the readout in `dataset`, or None if it has none."""
        if "readout_bounds" not in dataset:
            return None
        network = Network(*(dataset[f"readout_{name}"].values for name in _AXES))
        return cls(network, dataset["readout_bounds"].values, bool(dataset.get("readout_covers_gaps", True)))
