"""The forward-backward pass of a hidden Markov model (HMM), batched over trials and independent chains.

    s[0] ~ initial,   s[t+1] ~ transition[s[t], :],   p(y[t] | s[t]) = exp(log_likelihood[t, s[t]])

The scaled pass works with probabilities, for speed, and adds `_FLOOR` to each to prevent
underflow. Zeros in the transition matrix can force a path through a state that is less likely than the floor.
The pass bounds the posterior mass due to the floor, and a sequence where it matters is redone in log space.
"""

from typing import NamedTuple

import numpy as np

from workbench.core.compilation import jit
from workbench.inference.exponential import exponentiate_clipped
from workbench.inference.hmm_lanes import run_scaled_pass_in_lanes
from workbench.inference.linalg import add_product, copy_matrix, kernel, multiply_matrices, read_row, set_zero
from workbench.inference.simd import (
    VECTOR_WIDTH,
    add,
    allocate_padded,
    axpy,
    load_masked,
    load_scalar,
    load_vector,
    multiply,
    store_vector,
    sum_vector,
    zero_vector,
)

_FLOOR = 1e-100
_LOG_FLOOR = float(np.log(_FLOOR))
_MAX_FLOOR_MASS = 1e-14
_BLOCK_STEPS = 128
_MAX_LANE_BYTES = 2**25  # of the workspace of `hmm_lanes`, beyond which it waits on memory


class HMMPosterior(NamedTuple):
    probability: np.ndarray  # (trial, time, chain, state); 0 on padding
    transition_counts: np.ndarray  # (chain or 1, state, next state)
    log_normaliser: float


@kernel
def _subtract_row_maxima(log_likelihood: np.ndarray, out: np.ndarray) -> float:
    """Subtract each row's maximum, and return the sum of the maxima."""
    max_sum = 0.0
    for row in range(len(log_likelihood)):
        row_max = log_likelihood[row, 0]
        for k in range(1, log_likelihood.shape[1]):
            row_max = max(row_max, log_likelihood[row, k])
        for k in range(log_likelihood.shape[1]):
            out[row, k] = max(log_likelihood[row, k] - row_max, _LOG_FLOOR)
        max_sum += row_max
    return max_sum


@kernel
def _run_scaled_pass(
    likelihood: np.ndarray,
    trial_lengths: np.ndarray,
    initial: np.ndarray,
    transition: np.ndarray,
    transition_transposed: np.ndarray,
    filtered: np.ndarray,
    scales: np.ndarray,
    backward: np.ndarray,
    state_buffer: np.ndarray,
    transition_counts: np.ndarray,
    log_normaliser: np.ndarray,
) -> None:
    """Overwrite `likelihood` with the posterior. `log_normaliser` is NaN where the floor affected a sequence.

    `filtered` and `scales` hold every step's forward variables, and `backward` a block of the backward ones.
    `state_buffer` holds one sequence's transition counts, and rows for the message, a posterior and ones.
    """
    trial_count, step_count, chain_count, state_count = likelihood.shape
    counts, message = state_buffer[:state_count], state_buffer[state_count : state_count + 1]
    posterior, ones = state_buffer[state_count + 1 : state_count + 2], state_buffer[state_count + 2 :]
    for trial in range(trial_count):
        last_step = trial_lengths[trial] - 1
        for chain in range(chain_count):
            sequence, matrix_index = likelihood[trial, :, chain], min(chain, len(transition) - 1)
            P, P_transposed = transition[matrix_index], transition_transposed[matrix_index]
            log_total, product, scale = 0.0, 1.0, 1.0
            read_row(message, 0, initial, 0)
            for t in range(last_step + 1):
                weight_sum = zero_vector()
                for c in range(0, state_count, VECTOR_WIDTH):
                    weight = multiply(
                        load_vector(message, 0, c), load_masked(sequence, t, c, state_count - c)
                    )
                    weight = axpy(scale, weight, multiply(_FLOOR, load_vector(ones, 0, c)))
                    store_vector(filtered, t, c, weight)
                    weight_sum = add(weight, weight_sum)
                # The message is scaled one step later, to overlap the division with this product.
                multiply_matrices(message, filtered[t:], P)
                scales[t] = scale = 1 / sum_vector(weight_sum)
                for c in range(0, state_count, VECTOR_WIDTH):
                    store_vector(filtered, t, c, multiply(scale, load_vector(filtered, t, c)))
                product *= sum_vector(weight_sum)
                if not _FLOOR < product < 1 / _FLOOR:
                    log_total, product = log_total + np.log(product), 1.0

            floor_sensitivity = 0.0
            copy_matrix(message, ones)
            set_zero(counts)
            for t in range(last_step, -1, -1):
                row, likelihood_sum, message_sum = t % _BLOCK_STEPS, zero_vector(), zero_vector()
                for c in range(0, state_count, VECTOR_WIDTH):
                    scaled_likelihood = multiply(scales[t], load_masked(sequence, t, c, state_count - c))
                    next_message, floor_term = load_vector(message, 0, c), multiply(_FLOOR, scaled_likelihood)
                    store_vector(posterior, 0, c, multiply(load_vector(filtered, t, c), next_message))
                    store_vector(backward, row, c, axpy(scaled_likelihood, next_message, floor_term))
                    likelihood_sum, message_sum = (
                        add(scaled_likelihood, likelihood_sum),
                        add(next_message, message_sum),
                    )
                floor_sensitivity += sum_vector(likelihood_sum) * sum_vector(message_sum)
                multiply_matrices(message, backward[row:], P_transposed)
                for k in range(state_count):  # a masked store is slow on AMD processors
                    sequence[t, k] = load_scalar(posterior, 0, k)
                if row == 0:
                    first, stop = max(t, 1), min(t + _BLOCK_STEPS, last_step + 1)
                    add_product(counts, 1.0, filtered[first - 1 : stop - 1].T, backward[first - t : stop - t])
            for t in range(last_step + 1, step_count):
                for k in range(state_count):
                    sequence[t, k] = 0.0

            if not floor_sensitivity * _FLOOR < _MAX_FLOOR_MASS:
                log_normaliser[trial, chain] = np.nan
            elif last_step >= 0:
                log_normaliser[trial, chain] = log_total + np.log(product)
                for j in range(state_count):
                    for k in range(state_count):
                        transition_counts[matrix_index, j, k] += counts[j, k] * P[j, k]


def _smooth_each_sequence(
    likelihood: np.ndarray, trial_lengths: np.ndarray, initial: np.ndarray, P: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Overwrite `likelihood` with the posterior, and return the transition counts and the log normalisers."""
    trial_count, step_count, chain_count, state_count = likelihood.shape
    transition, transition_transposed = allocate_padded(2, *P.shape)
    transition[..., :state_count] = P
    transition_transposed[..., :state_count] = transition[..., :state_count].mT
    transition_counts, log_normaliser = np.zeros(P.shape), np.zeros((trial_count, chain_count))
    state_buffer = allocate_padded(state_count + 3, state_count)
    state_buffer[-1, :state_count] = 1
    _run_scaled_pass(
        likelihood,
        trial_lengths,
        initial[None],
        transition,
        transition_transposed,
        allocate_padded(step_count, state_count),
        np.empty(step_count),
        allocate_padded(_BLOCK_STEPS, state_count),
        state_buffer,
        transition_counts,
        log_normaliser,
    )
    return transition_counts, log_normaliser


@jit()
def _run_log_space_pass(
    log_likelihood: np.ndarray,
    log_initial: np.ndarray,
    log_P: np.ndarray,
    out: np.ndarray,
    transition_counts: np.ndarray,
) -> float:
    """Smooth one sequence exactly. Return its log normaliser, excluding each step's maximum."""
    step_count, state_count = log_likelihood.shape
    filtered, predicted = np.empty((step_count, state_count)), np.empty((step_count, state_count))
    log_total = 0.0
    for t in range(step_count):
        row_max = joint_max = -np.inf
        for k in range(state_count):
            predicted[t, k] = log_initial[k]
            if t:
                term_max, total = -1e300, 0.0  # finite, because state k may be unreachable
                for j in range(state_count):
                    term_max = max(term_max, filtered[t - 1, j] + log_P[j, k])
                for j in range(state_count):
                    total += np.exp(filtered[t - 1, j] + log_P[j, k] - term_max)
                predicted[t, k] = term_max + np.log(total)
            filtered[t, k] = predicted[t, k] + log_likelihood[t, k]
            row_max, joint_max = max(row_max, log_likelihood[t, k]), max(joint_max, filtered[t, k])
        total = 0.0
        for k in range(state_count):
            total += np.exp(filtered[t, k] - joint_max)
        for k in range(state_count):
            filtered[t, k] -= joint_max + np.log(total)
        log_total += joint_max + np.log(total) - row_max
    for t in range(step_count - 1, -1, -1):
        for j in range(state_count):
            out[t, j] = np.exp(filtered[t, j]) if t == step_count - 1 else 0.0
            for k in range(state_count if t < step_count - 1 else 0):
                if out[t + 1, k] == 0:
                    continue
                pair_probability = out[t + 1, k] * np.exp(filtered[t, j] + log_P[j, k] - predicted[t + 1, k])
                out[t, j] += pair_probability
                transition_counts[j, k] += pair_probability
    return log_total


def forward_backward(
    log_likelihood: np.ndarray, trial_lengths: np.ndarray, log_initial: np.ndarray, log_transition: np.ndarray
) -> HMMPosterior:
    """Return the posterior over the hidden states of every chain in every trial.

    Parameters
    ----------
    log_likelihood : numpy.ndarray
        Shape (trial, time, chain, state), float64 and finite. It is 0 for missing data and on padding.
    trial_lengths : numpy.ndarray
        Shape (trial,). The number of steps in each trial.
    log_initial : numpy.ndarray
        Shape (state,). Log weights of the initial state, which need not be normalised and may be -inf.
    log_transition : numpy.ndarray
        Shape (chain or 1, state, next state). Log weights, which need not be normalised; -inf forbids a
        transition. A leading axis of length 1 is shared by all chains.

    Returns
    -------
    HMMPosterior
        State probabilities, expected transition counts, and the log normaliser summed over sequences.
    """
    trial_count, step_count, chain_count, state_count = log_likelihood.shape
    likelihood = np.empty(log_likelihood.shape)
    max_sum = _subtract_row_maxima(
        log_likelihood.reshape(-1, state_count), likelihood.reshape(-1, state_count)
    )
    exponentiate_clipped(likelihood.reshape(-1), 0.0)
    initial, transition = np.exp(log_initial), np.exp(log_transition)
    lane_bytes = 3 * 8 * VECTOR_WIDTH * step_count * state_count
    if (
        len(transition) == 1
        and trial_count * chain_count >= VECTOR_WIDTH / 2
        and lane_bytes < _MAX_LANE_BYTES
    ):
        transition_counts, log_normaliser = run_scaled_pass_in_lanes(
            likelihood, trial_lengths, initial, transition[0], _FLOOR, _MAX_FLOOR_MASS
        )
    else:
        transition_counts, log_normaliser = _smooth_each_sequence(
            likelihood, trial_lengths, initial, transition
        )
    for trial, chain in np.argwhere(np.isnan(log_normaliser)):
        sequence = (trial, slice(trial_lengths[trial]), chain)
        matrix_index = min(chain, len(transition_counts) - 1)
        exact_probability = np.empty((trial_lengths[trial], state_count))
        log_normaliser[trial, chain] = _run_log_space_pass(
            log_likelihood[sequence].copy(),
            log_initial,
            log_transition[matrix_index].copy(),
            exact_probability,
            transition_counts[matrix_index],
        )
        likelihood[sequence] = exact_probability
    return HMMPosterior(likelihood, transition_counts, max_sum + log_normaliser.sum())


@jit()
def find_viterbi_paths(
    log_likelihood: np.ndarray, trial_lengths: np.ndarray, log_initial: np.ndarray, log_transition: np.ndarray
) -> np.ndarray:
    """Return the most probable state sequence of each trial, as (trial, time) with -1 on padding.

    `log_likelihood` is (trial, time, state), and `log_transition` is (state, next state).
    """
    trial_count, step_count, state_count = log_likelihood.shape
    paths = np.full((trial_count, step_count), -1, np.int32)
    predecessor, best = np.zeros((step_count, state_count), np.int32), np.empty((2, state_count))
    for trial in range(trial_count):
        for t in range(trial_lengths[trial]):
            for k in range(state_count):
                score = log_initial[k] if t == 0 else -np.inf
                for j in range(state_count if t else 0):
                    candidate = best[1 - t % 2, j] + log_transition[j, k]
                    if candidate > score:
                        score, predecessor[t, k] = candidate, j
                best[t % 2, k] = score + log_likelihood[trial, t, k]
        state = best[(trial_lengths[trial] - 1) % 2].argmax()
        for t in range(trial_lengths[trial] - 1, -1, -1):
            paths[trial, t], state = state, predecessor[t, state]
    return paths


@jit()
def sample_paths(initial: np.ndarray, transition: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Return state sequences of a Markov chain, from (trial, time) draws that are `uniform` on [0, 1)."""
    paths = np.empty(uniform.shape, np.int32)
    for trial in range(len(paths)):
        for t in range(uniform.shape[1]):
            probability = transition[paths[trial, t - 1]] if t else initial
            state, cumulative = 0, probability[0]
            while cumulative <= uniform[trial, t] and state < len(initial) - 1:
                state += 1
                cumulative += probability[state]
            paths[trial, t] = state
    return paths
