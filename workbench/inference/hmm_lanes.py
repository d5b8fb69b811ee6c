"""The scaled forward-backward pass of `hmm`, with one sequence in each SIMD lane and shared transitions."""

import numpy as np

from workbench.inference.lanes import add_lane_product
from workbench.inference.linalg import internal_kernel, kernel, multiply_matrices, set_zero
from workbench.inference.simd import (
    VECTOR_WIDTH,
    add,
    allocate_padded,
    axpy,
    clip,
    divide,
    extract_element,
    load_scalar,
    load_vector,
    multiply,
    store_vector,
    subtract,
    sum_vector,
    zero_vector,
)

_TRANSPOSE_STEPS = 16  # sequences are copied to and from lanes in blocks that stay in the cache


@internal_kernel
def _smooth_lanes(
    steps: np.ndarray, initial: np.ndarray, P: np.ndarray, floor: float,
    message: np.ndarray, lane_values: np.ndarray, counts: np.ndarray,
) -> None:  # fmt: skip
    """Write the posterior to steps[2], given the likelihoods in steps[0], which are (state, time × lane).

    The rows of `lane_values` are the lengths, and the outputs: log normalisers and sensitivities to `floor`.
    `counts` receives the transition counts, divided by `P`.
    """
    state_count, lengths = len(P), load_vector(lane_values, 0, 0)
    step_count, ones = 0, add(1.0, zero_vector())
    for lane in range(VECTOR_WIDTH):
        step_count = max(step_count, int(lane_values[0, lane]))
    backward, filtered, posterior = steps[0, :state_count], steps[1, :state_count], steps[2]
    product = ones
    for k in range(state_count):
        store_vector(message, k, 0, multiply(initial[k], ones))
    for t in range(step_count):
        c, total = t * VECTOR_WIDTH, zero_vector()
        for k in range(state_count):
            weight = axpy(load_vector(message, k, 0), load_vector(backward, k, c), floor)
            store_vector(filtered, k, c, weight)
            total = add(total, weight)
        is_valid = clip(subtract(lengths, float(t)), 0.0, 1.0)
        scale = divide(is_valid, total)
        for k in range(state_count):
            store_vector(filtered, k, c, multiply(scale, load_vector(filtered, k, c)))
            store_vector(backward, k, c, multiply(scale, load_vector(backward, k, c)))
        multiply_matrices(message, P.T, filtered[:, c : c + VECTOR_WIDTH])
        product = multiply(product, axpy(is_valid, total, subtract(1.0, is_valid)))
        if t == step_count - 1 or sum_vector(add(product, divide(1.0, product))) > 1 / floor:
            for lane in range(VECTOR_WIDTH):
                lane_values[1, lane] += np.log(extract_element(product, lane))
            product = ones

    set_zero(message)
    sensitivity = zero_vector()
    for t in range(step_count - 1, -1, -1):
        c, is_last = t * VECTOR_WIDTH, clip(subtract(t + 2.0, lengths), 0.0, 1.0)
        likelihood_sum = message_sum = zero_vector()
        for k in range(state_count):
            likelihood, next_message = load_vector(backward, k, c), add(load_vector(message, k, 0), is_last)
            store_vector(backward, k, c, multiply(likelihood, add(next_message, floor)))
            store_vector(posterior, k, c, multiply(load_vector(filtered, k, c), next_message))
            likelihood_sum, message_sum = add(likelihood_sum, likelihood), add(message_sum, next_message)
        sensitivity = axpy(likelihood_sum, message_sum, sensitivity)
        multiply_matrices(message, P, backward[:, c : c + VECTOR_WIDTH])
    store_vector(lane_values, 2, 0, sensitivity)
    set_zero(counts)
    add_lane_product(counts, 1.0, filtered, backward[:, VECTOR_WIDTH : step_count * VECTOR_WIDTH], False)


@kernel
def _run_groups(
    likelihood: np.ndarray, trial_lengths: np.ndarray, initial: np.ndarray, P: np.ndarray, floor: float,
    max_floor_mass: float, workspace: tuple, transition_counts: np.ndarray, log_normaliser: np.ndarray,
) -> None:  # fmt: skip
    trial_count, step_count, chain_count, state_count = likelihood.shape
    steps, message, lane_values, counts = workspace
    inputs, posterior = steps[0], steps[2]
    for first in range(0, trial_count * chain_count, VECTOR_WIDTH):
        lane_count = min(VECTOR_WIDTH, trial_count * chain_count - first)
        set_zero(lane_values)
        for lane in range(lane_count):
            lane_values[0, lane] = trial_lengths[(first + lane) // chain_count]
        for start in range(0, step_count, _TRANSPOSE_STEPS):
            for lane in range(VECTOR_WIDTH):  # spare lanes need finite values too
                trial, chain = divmod(first + min(lane, lane_count - 1), chain_count)
                sequence = likelihood[trial, :, chain]
                for k in range(state_count):
                    for t in range(start, min(start + _TRANSPOSE_STEPS, step_count)):
                        inputs[k, np.uintp(t * VECTOR_WIDTH + lane)] = load_scalar(sequence, t, k)
        _smooth_lanes(steps, initial, P, floor, message, lane_values, counts)
        for start in range(0, step_count, _TRANSPOSE_STEPS):
            for lane in range(lane_count):
                trial, chain = divmod(first + lane, chain_count)
                sequence, length = likelihood[trial, :, chain], trial_lengths[trial]
                for k in range(state_count):
                    for t in range(start, min(start + _TRANSPOSE_STEPS, step_count)):
                        probability = load_scalar(posterior, k, t * VECTOR_WIDTH + lane)
                        sequence[np.uintp(t), np.uintp(k)] = probability if t < length else 0.0
        for lane in range(lane_count):
            is_exact = lane_values[2, lane] * floor < max_floor_mass
            trial, chain = divmod(first + lane, chain_count)
            log_normaliser[trial, chain] = lane_values[1, lane] if is_exact else np.nan
            for j in range(state_count if is_exact else 0):
                for k in range(state_count):
                    transition_counts[j, k] += load_scalar(counts, j, k * VECTOR_WIDTH + lane) * P[j, k]


def run_scaled_pass_in_lanes(
    likelihood: np.ndarray, trial_lengths: np.ndarray, initial: np.ndarray, P: np.ndarray, floor: float,
    max_floor_mass: float,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """Overwrite `likelihood` (trial, time, chain, state) with the posterior.

    Return the (1, state, next state) transition counts and the (trial, chain) log normalisers. Where `floor`
    holds over `max_floor_mass` of a sequence's posterior, its normaliser is NaN and its counts are left out.
    """
    trial_count, step_count, chain_count, state_count = likelihood.shape
    even_count = state_count + state_count % 2
    workspace = (
        # Rows of an odd number of cache lines avoid cache-set conflicts along a column.
        allocate_padded(3, even_count, (step_count | 1) * VECTOR_WIDTH),
        allocate_padded(state_count, VECTOR_WIDTH),
        allocate_padded(3, VECTOR_WIDTH),
        allocate_padded(even_count, even_count * VECTOR_WIDTH),
    )
    transition_counts, log_normaliser = np.zeros(P.shape), np.empty((trial_count, chain_count))
    _run_groups(
        likelihood,
        trial_lengths,
        initial,
        P,
        floor,
        max_floor_mass,
        workspace,
        transition_counts,
        log_normaliser,
    )
    return transition_counts[None], log_normaliser
