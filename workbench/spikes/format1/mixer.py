"""Online logistic regression, which gives the probability of each binary decision in the stream."""

from typing import Any

import numpy as np

from workbench.inference.integer_simd import compute_weighted_sum, update_weights
from workbench.spikes.format1.arithmetic import PROBABILITY_SCALE, code_bit, jit_inline, logistic

MAX_FEATURES = 16
WEIGHT_BITS = 24

# `total_information` is the Fisher information, the sum of p (1 - p) over the bits coded so far.
WEIGHTS_DTYPE = np.dtype([("values", np.int64, MAX_FEATURES), ("total_information", np.int64)])
BIAS_DTYPE = np.dtype([("total_information", np.int64), ("value", np.int64)])

# (gain in 256ths, prior, limit): the learning rate is gain / (prior + min(total_information, limit)).
_SHARED_WEIGHT_SCHEDULE, _CHANNEL_WEIGHT_SCHEDULE = (280, 30, 128), (900, 150, 1000)
_SHARED_BIAS_SCHEDULE, _CHANNEL_BIAS_SCHEDULE = (512, 5, 1500), (256, 10, 600)


@jit_inline
def _compute_step(parameter: Any, error: int, information: int, schedule: tuple[int, int, int]) -> int:
    """Return `error` times the learning rate, and add `information` to the parameter's total."""
    gain, prior, limit = schedule
    # A 32-bit division that does not depend on the current bit, so the processor can start it early.
    learning_rate: Any = np.int64(
        np.uint32(gain << 22) // np.uint32(prior * 64 + (parameter.total_information >> 10))
    )
    parameter.total_information = min(parameter.total_information + information, limit * PROBABILITY_SCALE)
    return error * learning_rate >> 16


@jit_inline
def code_decision(
    coder: Any, stream: np.ndarray, bit: bool, logit: int, features: Any, parameters: Any
) -> bool:
    """Encode or decode one bit, update `parameters` with it, and return it.

    The model adds two weighted sums of `features` and two biases to the prior `logit`. Of each pair in
    `parameters`, the first is shared by all channels and the second belongs to the current channel.
    """
    shared_weights, channel_weights, shared_bias, channel_bias = parameters
    bias = (shared_bias.value + channel_bias.value) << 8
    weighted_sum = compute_weighted_sum(shared_weights, channel_weights, features) + bias
    probability = logistic(logit + (weighted_sum >> WEIGHT_BITS))
    bit = code_bit(coder, stream, probability, bit)

    error = bit * PROBABILITY_SCALE - probability
    information = probability * (PROBABILITY_SCALE - probability) >> 16
    step = _compute_step(shared_weights, error, information, _SHARED_WEIGHT_SCHEDULE)
    update_weights(shared_weights, step, features)
    step = _compute_step(channel_weights, error, information, _CHANNEL_WEIGHT_SCHEDULE)
    update_weights(channel_weights, step, features)
    shared_bias.value += _compute_step(shared_bias, error, information, _SHARED_BIAS_SCHEDULE)
    channel_bias.value += _compute_step(channel_bias, error, information, _CHANNEL_BIAS_SCHEDULE)
    return bit
