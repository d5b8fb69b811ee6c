"""A reference implementation of the online predictor, in dense NumPy."""

import numpy as np


def compute_reference_probabilities(raster, weights, learning_rate=0.01):
    """Return each step's probabilities, and the final weights and bias."""
    channel_count = raster.shape[1]
    weights, bias, history = weights.copy(), np.zeros(channel_count), np.zeros(weights.shape[1])
    probabilities = np.empty(raster.shape)
    for step, spikes in enumerate(raster.astype(float)):
        probabilities[step] = p = 1 / (1 + np.exp(-np.clip(weights @ history + bias, -20, 20)))
        delta = learning_rate * (spikes - p)
        weights += np.outer(delta, history)
        bias += delta
        history = np.concatenate([history[channel_count:], spikes])
    return probabilities, weights, bias
