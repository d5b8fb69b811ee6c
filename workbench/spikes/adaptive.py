"""An online Bernoulli GLM whose step size adapts to the data."""

import numpy as np

from workbench.core.compilation import jit
from workbench.core.validation import validate_size
from workbench.spikes.history import SpikeHistory, get_regressor_index
from workbench.spikes.lms import compute_sigmoid

STEP_SIZES = (0.8, 0.16, 0.02, 0.002)
_BIAS_STEP_SIZE = 0.1
_MIN_POSTERIOR = 1e-6  # lets a learner that predicted badly at first recover


@jit(forceinline=True, error_model="numpy")
def _compute_mean_log_odds(spike_count: float, step_count: int) -> float:
    """Return the log odds of the Krichevsky-Trofimov estimate of the spike probability."""
    return np.log((spike_count + 0.5) / (step_count - spike_count + 0.5))


@jit(error_model="numpy")
def _predict_and_update(
    design: SpikeHistory,
    raster: np.ndarray,
    start: int,
    weights: np.ndarray,
    squared_gradients: np.ndarray,
    posterior: np.ndarray,
    spike_counts: np.ndarray,
    p: np.ndarray,
) -> None:
    """Predict the steps from `start` into `p`, and learn from each after predicting it.

    `weights` and `squared_gradients` are (regressor + 1, learner × channel), with the bias in the last row.
    """
    channel_count, width = raster.shape[1], weights.shape[1]
    step_sizes = np.repeat(np.array(STEP_SIZES, np.float32), channel_count)
    bias_step_sizes = np.full(width, _BIAS_STEP_SIZE, np.float32)
    logits, residuals = np.empty(width, np.float32), np.empty(width, np.float32)
    offset, total = np.empty(channel_count), np.empty(channel_count)
    for t in range(start, start + len(p)):
        for i in range(width):
            logits[i] = weights[-1, i]
        for spike_index in range(design.first[t], design.stop[t]):
            row = weights[get_regressor_index(design, t, spike_index)]
            for i in range(width):
                logits[i] += row[i]
        mixture, spikes = p[t - start], raster[t]
        for i in range(channel_count):
            mixture[i] = offset[i] = _compute_mean_log_odds(spike_counts[i], t)
            spike_counts[i] += spikes[i]
            total[i] = 0
        for k in range(len(posterior)):
            learner_logits, learner_residuals = logits[k * channel_count :], residuals[k * channel_count :]
            for i in range(channel_count):
                mixture[i] += posterior[k, i] * learner_logits[i]
                residual = spikes[i] - compute_sigmoid(offset[i] + learner_logits[i])
                learner_residuals[i] = residual
                posterior[k, i] = max(posterior[k, i], _MIN_POSTERIOR) * (1 - abs(residual))
                total[i] += posterior[k, i]
        for k in range(len(posterior)):
            for i in range(channel_count):
                posterior[k, i] /= total[i]
        for i in range(channel_count):
            mixture[i] = compute_sigmoid(mixture[i])
        for spike_index in range(design.first[t], design.stop[t] + 1):
            is_bias = spike_index == design.stop[t]
            index = len(weights) - 1 if is_bias else get_regressor_index(design, t, spike_index)
            row, squares = weights[index], squared_gradients[index]
            scale = bias_step_sizes if is_bias else step_sizes
            for i in range(width):
                squares[i] += residuals[i] * residuals[i]
                row[i] += scale[i] * residuals[i] / np.sqrt(squares[i])


class AdaptivePredictor:
    """One AdaGrad learner for each of `STEP_SIZES`, averaged for each channel by its likelihood so far.

    Logits are offset by the log odds of the channel's running mean rate. The average is taken over logits,
    so it is itself a GLM, with `weights_by_lag` and `bias`.
    """

    def __init__(self, design: SpikeHistory, raster: np.ndarray) -> None:
        self._design, self._raster, self._step_count = design, raster, 0
        shape = design.regressor_count + 1, len(STEP_SIZES) * design.channel_count
        advice = "lower history=, keep fewer channels, or give a fixed learning_rate="
        validate_size(shape, f"with history={design.history}, the array of weights", advice=advice)
        self._weights, self._squared_gradients = np.zeros(shape, np.float32), np.ones(shape, np.float32)
        self._posterior = np.full((len(STEP_SIZES), design.channel_count), 1 / len(STEP_SIZES))
        self._spike_counts = np.zeros(design.channel_count)

    def advance(self, step_count: int) -> np.ndarray:
        """Return the probabilities of the next `step_count` steps, each from earlier steps only."""
        p = np.empty((step_count, self._design.channel_count))
        state = self._weights, self._squared_gradients, self._posterior, self._spike_counts
        _predict_and_update(self._design, self._raster, self._step_count, *state, p)
        self._step_count += step_count
        return p

    def _average_learners(self, rows: np.ndarray) -> np.ndarray:
        return np.einsum("jki,ki->ji", rows.reshape(len(rows), *self._posterior.shape), self._posterior)

    @property
    def weights_by_lag(self) -> np.ndarray:
        """W in log odds, of shape (lag, source, target), starting at lag 1."""
        channel_count = self._design.channel_count
        return self._average_learners(self._weights[:-1]).reshape(-1, channel_count, channel_count)[::-1]

    @property
    def bias(self) -> np.ndarray:
        """The bias in log odds, of shape (channel,)."""
        offset = [_compute_mean_log_odds(count, self._step_count) for count in self._spike_counts]
        return self._average_learners(self._weights[-1:])[0] + offset
