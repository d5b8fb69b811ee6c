"""The forward pass and plain descent of a training step, compiled for float32 networks.

Samples are independent, so each block of 16 runs all of its steps at once, one sample in each SIMD lane.
A block is (field, unit, lane), with the layers concatenated from the top.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from workbench.core.compilation import jit
from workbench.core.threads import map_in_threads, split_work
from workbench.predictive.lanes import (
    LANE_COUNT,
    allocate_lanes,
    broadcast,
    exp,
    jit_callee,
    log,
    offset_pointer,
    select_less,
    to_lanes_pointer,
)
from workbench.predictive.layers import Layer
from workbench.predictive.products import Pointer, build_matrices, multiply_with_reuse

_ACTIVATION_CODES = ("linear", "tanh", "relu")
_LINEAR, _TANH, _RELU = range(3)
_FIELD_COUNT, _SUM_COUNT = 5, 4
_ACTIVITY, _MESSAGE, _VALUE, _PREDICTION, _FEEDBACK = range(_FIELD_COUNT)
# Sums over a layer's units. The scales are the squared norms of f(x) and Π x after the forward pass.
_INITIAL_MISFIT, _MISFIT, _ACTIVITY_SCALE, _MESSAGE_SCALE = range(_SUM_COUNT)
_LAYER = np.dtype([(name, np.intp) for name in ("start", "size", "activation", "is_softmax")])


@jit_callee
def _activate(x: Any, code: int) -> Any:
    if code != _TANH:
        return select_less(x, 0, 0, x) if code == _RELU else x
    # tanh x = 2t/(1 + t²), where t = odd/even is the [7/6] Padé approximant of tanh(x/2).
    x = select_less(10, x, 10, select_less(x, -10, -10, x)) * 0.5
    square = x * x
    odd = x * (((square + 378) * square + 17325) * square + 135135)
    even = ((28 * square + 3150) * square + 62370) * square + 135135
    return (odd + odd) * even / (odd * odd + even * even)


@jit_callee
def _compute_slope(activity: Any, code: int) -> Any:
    if code == _TANH:
        return 1 - activity * activity
    return select_less(0, activity, 1, 0) if code == _RELU else broadcast(1)


@jit_callee
def _apply_softmax(logits: Pointer, labels: Pointer, size: int) -> Any:
    """Replace `logits` by probabilities, and return the cross-entropy."""
    largest, total, label_logit = logits[0], broadcast(0), broadcast(0)
    for i in range(size):
        largest = select_less(largest, logits[i], logits[i], largest)
    for i in range(size):
        label_logit += labels[i] * (logits[i] - largest)
        logits[i] = exp(logits[i] - largest)
        total += logits[i]
    for i in range(size):
        logits[i] /= total
    return log(total) - label_logit


@jit(error_model="numpy", _nrt=False)
def _descend_block(
    layers: np.ndarray, matrices: np.ndarray, bias: np.ndarray, precision: np.ndarray, step_count: int,
    rate: float, block: np.ndarray, sums: np.ndarray,
) -> None:  # fmt: skip
    """Run inference on `block`, in which the clamped values and the top layer's prediction are set.

    `matrices[level]` predicts layer `level` + 1. `sums` is (layer, _SUM_COUNT, lane).
    """
    bottom = len(layers) - 1
    fields, all_sums = to_lanes_pointer(block.ctypes.data), to_lanes_pointer(sums.ctypes.data)
    activity = offset_pointer(fields, _ACTIVITY * len(bias))
    message = offset_pointer(fields, _MESSAGE * len(bias))
    x = offset_pointer(fields, _VALUE * len(bias))
    prediction = offset_pointer(fields, _PREDICTION * len(bias))
    feedback = offset_pointer(fields, _FEEDBACK * len(bias))
    for level in range(bottom):
        matrices[level, 0].count = matrices[level, 1].count = 0
    for step in range(step_count + 1):
        # Step 0 is the forward pass. Then errors travel up by one layer a step.
        first_level = (bottom - step if step < bottom else 1) if step else 0
        for level in range(first_level, bottom + 1):
            layer, layer_sums = layers[level], offset_pointer(all_sums, level * _SUM_COUNT)
            # Unsigned indices need no check for wraparound.
            start, stop, code = np.uintp(layer.start), np.uintp(layer.start + layer.size), layer.activation
            if level > first_level:
                above = offset_pointer(activity, layers[level - 1].start)
                scale = layer_sums[_ACTIVITY_SCALE - _SUM_COUNT]
                multiply_with_reuse(
                    offset_pointer(prediction, layer.start), matrices[level - 1, 0], above, scale
                )
                for i in range(start, stop):
                    prediction[i] += bias[i]
            if 0 < level < bottom and step:
                below = offset_pointer(message, layers[level + 1].start)
                scale = layer_sums[_MESSAGE_SCALE + _SUM_COUNT]
                multiply_with_reuse(offset_pointer(feedback, layer.start), matrices[level, 1], below, scale)
                for i in range(start, stop):
                    x[i] += rate * (_compute_slope(activity[i], code) * feedback[i] - message[i])
            elif 0 < level < bottom:
                for i in range(start, stop):
                    x[i] = prediction[i]
            if layer.is_softmax:
                logits, labels = offset_pointer(prediction, layer.start), offset_pointer(x, layer.start)
                layer_sums[_MISFIT] = precision[start] * _apply_softmax(logits, labels, layer.size)
            for i in range(start, stop):
                message[i], activity[i] = precision[i] * (x[i] - prediction[i]), _activate(x[i], code)
            if not layer.is_softmax and (step == 0 or step == step_count):
                layer_sums[_MISFIT] = broadcast(0)
                for i in range(start, stop):
                    layer_sums[_MISFIT] += 0.5 * message[i] * (x[i] - prediction[i])
            if step == 0:
                layer_sums[_INITIAL_MISFIT] = layer_sums[_MISFIT]
                layer_sums[_ACTIVITY_SCALE] = layer_sums[_MESSAGE_SCALE] = broadcast(0)
                for i in range(start, stop):
                    layer_sums[_ACTIVITY_SCALE] += activity[i] * activity[i]
                    layer_sums[_MESSAGE_SCALE] += precision[i] * x[i] * precision[i] * x[i]


class Descent(NamedTuple):
    """Each layer's (sample, unit) arrays after inference, and the batch's mean F before and after it."""

    activities: list[np.ndarray]
    messages: list[np.ndarray]
    initial_energy: float
    energy: float


def run_descent(
    layers: Sequence[Layer], top: np.ndarray, bottom: np.ndarray, step_count: int, rate: float
) -> Descent:
    """Run inference with the complete (sample, unit) `top` and `bottom` clamped."""
    sample_count, boundaries = len(top), [0, *accumulate(layer.size for layer in layers)]
    block_count, units = -(-sample_count // LANE_COUNT), [slice(*pair) for pair in pairwise(boundaries)]
    records = [
        (start, layer.size, _ACTIVATION_CODES.index(layer.activation), layer.softmax)
        for start, layer in zip(boundaries, layers, strict=False)
    ]
    weights = [np.ascontiguousarray(layer.weights) for layer in layers[1:]]
    bias, precision = (np.concatenate([getattr(x, name) for x in layers]) for name in ("bias", "precision"))
    outputs = np.empty((2, boundaries[-1], block_count, LANE_COUNT), np.float32)
    sums = allocate_lanes(block_count, len(layers), _SUM_COUNT)
    # The last block is padded with its last sample.
    samples = np.minimum(np.arange(block_count * LANE_COUNT), sample_count - 1).reshape(-1, LANE_COUNT)

    def descend_blocks(indices: slice) -> None:
        block, (matrices, _buffers) = allocate_lanes(_FIELD_COUNT, boundaries[-1]), build_matrices(weights)
        arguments = np.array(records, _LAYER), matrices, bias, precision, step_count, np.float32(rate)
        block[_PREDICTION, units[0]] = bias[units[0], None]
        for index in range(block_count)[indices]:
            block[_VALUE, units[0]], block[_VALUE, units[-1]] = (
                top[samples[index]].T,
                bottom[samples[index]].T,
            )
            _descend_block(*arguments, block, sums[index])
            outputs[:, :, index] = block[:2]

    map_in_threads(
        descend_blocks, split_work(block_count, step_count * block_count * 4 * sum(map(np.size, weights)))
    )
    activities, messages = (
        [array[layer_units].T for layer_units in units]
        for array in outputs.reshape(2, boundaries[-1], -1)[..., :sample_count]
    )
    misfits = np.concatenate(sums.sum(axis=1), axis=1)[[_INITIAL_MISFIT, _MISFIT], :sample_count].mean(axis=1)
    log_determinant = np.log(precision[: boundaries[-1 - layers[-1].softmax]]).sum()
    return Descent(activities, messages, *(misfits - log_determinant / 2).tolist())
