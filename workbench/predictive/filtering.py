"""The recursion of a temporal network over a standardised (trial, time, channel) signal."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, to_numpy
from workbench.core.errors import Diverged, WorkbenchError
from workbench.predictive.hierarchy import Hierarchy
from workbench.predictive.inference import Relaxation
from workbench.predictive.linear_system import LinearSystem, Observation
from workbench.predictive.rules import Rules
from workbench.predictive.sensory_filter import find_long_gaps
from workbench.predictive.state import NetworkState

SEGMENT_STEPS, WARM_UP_STEPS = 4000, 1000

Prior = tuple[Array, Array] | None  # the top layer's mean and precision
# The prediction, the values of all layers concatenated, and the surprise by layer. Each is (trial, ·).
Step = tuple[Array, Array, Array]


class FilterResult(NamedTuple):
    """The output of `TemporalNetwork.filter`, in the network's standardised units.

    Parameters
    ----------
    prediction : numpy.ndarray, shape (trial, time, channel)
        The one-step prediction of the signal.
    values : list of numpy.ndarray, shape (trial, time, unit)
        Each layer's values after inference, from the top. The last is the signal with missing data imputed.
    surprise : numpy.ndarray, shape (trial, time, layer)
        The ½ εᵀ Π ε that remains after inference, in nats.
    """

    prediction: np.ndarray
    values: list[np.ndarray]
    surprise: np.ndarray


def _iterate_retention_masks(network: Hierarchy, y: np.ndarray) -> Iterator[Array]:
    """Yield for each step None, or the (trial, unit) mask of the previous values that it may use.

    Nothing corrects the recursion during a gap, so it restarts from 0 in a long one, and stays bounded.
    """
    is_reset = find_long_gaps(y)
    for step, has_reset in enumerate(np.any(is_reset, axis=(0, 2)).tolist()):
        if has_reset:
            hidden = is_reset[:, step].all(axis=1, keepdims=True).repeat(sum(network.sizes[:-1]), axis=1)
            yield network.backend.array(~np.hstack([hidden, is_reset[:, step]]))
        else:
            yield None


def _iterate_linear_steps(network: Hierarchy, y: np.ndarray) -> Iterator[Step]:
    backend, system = network.backend, LinearSystem(network.backend, network.layers)
    complete_gain, values = system.compute_gain(), backend.zeros(len(y), system.unit_count)
    layer_weights = backend.array(np.eye(len(network.sizes)).repeat(network.sizes, axis=0) / 2)
    for step, mask in enumerate(_iterate_retention_masks(network, y)):
        observation = Observation.from_values(backend, y[:, step])
        patterns = observation.missing_patterns
        offsets = system.compute_offsets(values if mask is None else mask * values)
        prediction = system.compute_prediction(offsets)
        gain = complete_gain if patterns is None else system.compute_gain(patterns)
        values, errors, messages = system.solve(offsets, observation, gain)
        yield prediction, values, (errors * messages) @ layer_weights


def _iterate_steps(
    network: Hierarchy, y: np.ndarray, rules: Rules, propagate: bool, prior: Prior
) -> Iterator[Step]:
    backend, xp, top, previous = network.backend, network.backend.xp, network.layers[0], None
    if propagate:
        if len(network.sizes) != 2 or top.activation != "linear" or xp.any(network.layers[1].recurrent != 0):
            raise WorkbenchError(
                "propagate=True needs one linear hidden layer, and no recurrent weights in the last layer"
            )
        precision, A = (
            x if x.ndim == 2 else backend.eye(top.size) * x for x in (top.precision, top.recurrent)
        )
        Q = xp.linalg.inv(precision)
    signal = backend.array(y)
    for step, mask in enumerate(_iterate_retention_masks(network, y)):
        if mask is not None and previous is not None:
            previous = [x * keep for x, keep in zip(previous, _split_layers(network, mask), strict=True)]
        state = NetworkState(backend, network.layers, None, signal[:, step], previous, prior=prior)
        prediction, relaxation = state.predictions[-1], Relaxation(state, rules).validate()
        previous, prior = state.values, None
        yield prediction, xp.concat(previous, axis=1), state.compute_misfit()
        if propagate:
            predicted_covariance = A @ relaxation.curvature.covariance @ A.T + Q
            prior = top.compute_offset(previous[0]), xp.linalg.inv(predicted_covariance)


def _split_layers(network: Hierarchy, values: Array) -> list[Array]:
    stops = np.cumsum(network.sizes).tolist()
    return [values[..., stop - size : stop] for stop, size in zip(stops, network.sizes, strict=True)]


def filter_signal(
    network: Hierarchy, y: np.ndarray, rules: Rules, propagate: bool = False, prior: Prior = None
) -> FilterResult:
    """Predict each step of `y`, and then infer the hidden layers from it."""
    if rules.exact and not propagate and prior is None:
        steps = _iterate_linear_steps(network, y)
    else:
        steps = _iterate_steps(network, y, rules, propagate, prior)
    widths = y.shape[2], sum(network.sizes), len(network.sizes)
    outputs = [network.backend.zeros(*y.shape[:2], width) for width in widths]
    with np.errstate(over="ignore", invalid="ignore"):
        for index, step in enumerate(steps):
            outputs[0][:, index], outputs[1][:, index], outputs[2][:, index] = step
    prediction, values, surprise = map(to_numpy, outputs)
    if not np.isfinite(surprise).all():
        raise Diverged("the errors overflowed; they are too large, so scale the data or the weights down")
    return FilterResult(prediction, _split_layers(network, values), surprise)


def filter_in_segments(network: Hierarchy, y: np.ndarray) -> FilterResult:
    """Return `filter_signal` under the network's own rules. Long trials run as a batch of segments."""
    trial_count, step_count, _ = y.shape
    if step_count <= SEGMENT_STEPS + WARM_UP_STEPS:
        return filter_signal(network, y, network.rules)
    starts, steps = np.arange(0, step_count - WARM_UP_STEPS, SEGMENT_STEPS), np.arange(step_count)
    segments = y[:, np.minimum(starts[:, None] + np.arange(SEGMENT_STEPS + WARM_UP_STEPS), step_count - 1)]
    prediction, values, surprise = filter_signal(
        network, segments.reshape(-1, *segments.shape[2:]), network.rules
    )
    segment_index = np.maximum(steps - WARM_UP_STEPS, 0) // SEGMENT_STEPS
    index = np.arange(trial_count)[:, None] * len(starts) + segment_index, steps - starts[segment_index]
    return FilterResult(prediction[index], [layer_values[index] for layer_values in values], surprise[index])
