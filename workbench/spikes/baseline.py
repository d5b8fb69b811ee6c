"""The baseline of the online predictor: the same Bernoulli GLM, fitted in batch with a ridge penalty."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit

from workbench.core.compilation import jit
from workbench.core.progress import SILENT, Progress
from workbench.core.threads import limit_blas_threads
from workbench.spikes.history import SpikeHistory, get_regressor_index
from workbench.spikes.lms import compute_sigmoid

MIN_TRAINING_STEPS = 5
_PENALTIES = (1e5, 1e4, 1e3, 100, 10, 1, 0.1, 0.01)
_BLOCK_CHANNELS = 64  # targets are independent, so fitting them in blocks bounds the optimiser's memory
_STEPS_PER_LOGARITHM = 32  # a product of this many clipped probabilities cannot underflow
_GRADIENT_TOLERANCE = 0.1  # in standard errors of a weight


@jit(error_model="numpy", fastmath={"contract"})
def _compute_loss_and_gradient(
    design: SpikeHistory, targets: np.ndarray, steps: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the log loss in nats over `steps`. `weights` is (regressor + 1, target), with the bias last."""
    target_count, loss = targets.shape[1], 0.0
    gradient, bias_gradient = np.zeros_like(weights), np.zeros(target_count)
    values, likelihoods = np.empty(target_count, weights.dtype), np.ones(target_count)
    for index, t in enumerate(steps):
        for i in range(target_count):
            values[i] = weights[-1, i]
        for spike_index in range(design.first[t], design.stop[t]):
            row = weights[get_regressor_index(design, t, spike_index)]
            for i in range(target_count):
                values[i] += row[i]
        spikes = targets[t]
        for i in range(target_count):
            values[i] = residual = compute_sigmoid(values[i]) - spikes[i]
            bias_gradient[i] += residual
            likelihoods[i] *= 1 - abs(residual)
        if index % _STEPS_PER_LOGARITHM == 0 or index == len(steps) - 1:
            for i in range(target_count):
                loss, likelihoods[i] = loss - np.log(likelihoods[i]), 1.0
        for spike_index in range(design.first[t], design.stop[t]):
            row = gradient[get_regressor_index(design, t, spike_index)]
            for i in range(target_count):
                row[i] += values[i]
    gradient[-1] = bias_gradient
    return loss, gradient


class _Objective:
    """The log loss of some target channels over the steps from `start` up to `stop`."""

    def __init__(self, design: SpikeHistory, targets: np.ndarray, start: int, stop: int) -> None:
        self._design, self._targets, self.step_count = design, targets, stop - start
        has_history = design.first[start:stop] < design.stop[start:stop]
        self._steps = start + np.flatnonzero(has_history)
        # Steps with an empty history share one prediction, so their counts are sufficient.
        self._empty_step_count = self.step_count - len(self._steps)
        self._empty_spike_counts = targets[start:stop][~has_history].sum(axis=0)
        self.mean_rate = (targets[start:stop].sum(axis=0) + 0.5) / (self.step_count + 1)
        sources = design.positions[design.stop[start] : design.stop[stop - 1]] % design.channel_count
        source_counts = np.bincount(sources, minlength=design.channel_count)
        self.regressor_means = np.tile(source_counts, design.history) / self.step_count

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss in nats and its gradient."""
        loss, gradient = _compute_loss_and_gradient(
            self._design, self._targets, self._steps, weights.astype(np.float32)
        )
        bias, softplus = weights[-1], np.logaddexp(0, weights[-1])
        loss += (self._empty_step_count * softplus - self._empty_spike_counts * bias).sum()
        gradient[-1] += self._empty_step_count * np.exp(bias - softplus) - self._empty_spike_counts
        return loss, gradient.astype(float)

    def fit(self, penalty: float, initial: np.ndarray) -> np.ndarray:
        """Minimise the loss plus ½ penalty |W|² by L-BFGS, in centred and scaled coordinates."""
        means, information = self.regressor_means, self.step_count * self.mean_rate * (1 - self.mean_rate)
        scale = np.vstack([np.outer(means * (1 - means), information) + penalty, information]) ** -0.5

        def to_weights(x: np.ndarray) -> np.ndarray:
            change = x.reshape(scale.shape) * scale
            change[-1] -= means @ change[:-1]
            return initial + change

        def evaluate_penalized(x: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self.evaluate(weights := to_weights(x))
            gradient[:-1] += penalty * weights[:-1] - np.outer(means, gradient[-1])
            return loss + penalty / 2 * np.square(weights[:-1]).sum(), (gradient * scale).ravel()

        options = {"maxcor": 5, "gtol": _GRADIENT_TOLERANCE, "ftol": 1e-5}
        solution = minimize(
            evaluate_penalized, np.zeros(scale.size), jac=True, method="L-BFGS-B", options=options
        )
        return to_weights(solution.x)


def _fit_with_validation(design: SpikeHistory, targets: np.ndarray, step_count: int) -> np.ndarray:
    """Choose the penalty on the last fifth of the first `step_count` steps, and refit on all of them."""
    split = step_count * 4 // 5
    training, validation = (_Objective(design, targets, *span) for span in ((0, split), (split, step_count)))
    weights = np.zeros((design.regressor_count + 1, targets.shape[1]))
    weights[-1] = logit(training.mean_rate)
    best_loss, best_penalty, best_weights = np.inf, _PENALTIES[0], weights
    for penalty in _PENALTIES:
        weights = training.fit(penalty, weights)
        if (loss := validation.evaluate(weights)[0]) < best_loss:
            best_loss, best_penalty, best_weights = loss, penalty, weights
        elif loss > 1.002 * best_loss:
            break
    return _Objective(design, targets, 0, step_count).fit(best_penalty, best_weights)


def compute_glm_bits(
    design: SpikeHistory, raster: np.ndarray, edges: Sequence[int], progress: Progress = SILENT
) -> np.ndarray:
    """Fit the GLM to the steps before `edges[0]`. Return its log loss in bits between `edges`."""
    losses = np.zeros(len(edges) - 1)
    with limit_blas_threads():
        for first in range(0, design.channel_count, _BLOCK_CHANNELS):
            progress("Fitting the GLM", first, design.channel_count)
            targets = np.ascontiguousarray(raster[:, first : first + _BLOCK_CHANNELS])
            weights = _fit_with_validation(design, targets, edges[0])
            losses += [_Objective(design, targets, *span).evaluate(weights)[0] for span in pairwise(edges)]
    return losses / np.log(2)
