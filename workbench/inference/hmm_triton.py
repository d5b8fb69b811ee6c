"""Triton kernels for the forward-backward pass in log space, in which nothing underflows.

A sequence is one (model, trial, chain), and is cut into chunks of `chunk_steps` steps. A program loops over
the steps of a block of chunks, with their transition matrices in registers. A message is the log weight of
each state at the first step of a chunk. From a trial's last step on, the transition matrix is the identity.

All arrays are contiguous. STATES is `state_count` rounded up to a power of 2; extra states have weight 0.
"""

import triton
import triton.language as tl

SIZE_NAMES = [
    "item_count",
    "start_count",
    "chunk_count",
    "chunk_steps",
    "step_count",
    "chain_count",
    "state_count",
]


def _kernel(function: triton.JITFunction) -> triton.JITFunction:
    """Compile `function` once for all sizes. By default, Triton specialises it for 1 and multiples of 16."""
    return triton.jit(function, do_not_specialize=SIZE_NAMES)


@triton.jit
def _find_finite_max(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    maximum = tl.max(values, axis)
    return tl.where(maximum == float("-inf"), 0.0, maximum)


@triton.jit
def _logsumexp(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    maximum = _find_finite_max(values, axis)
    return maximum + tl.log(tl.sum(tl.exp(values - tl.expand_dims(maximum, axis)), axis))


@triton.jit
def _index_block(
    item_count: tl.tensor, state_count: tl.tensor, BLOCK: tl.constexpr, STATES: tl.constexpr
) -> tuple:
    """Return this program's items as (item, 1), the states as (1, state), and the mask of valid pairs."""
    item = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    state = tl.arange(0, STATES)[None, :]
    return tl.minimum(item, item_count - 1), state, (item < item_count) & (state < state_count)


@triton.jit
def _index_matrices(index: tl.tensor, state: tl.tensor, mask: tl.tensor, state_count: tl.tensor) -> tuple:
    """Return the offsets of matrix `index` as (item, state, next state), and their mask."""
    row = (index * state_count + state) * state_count
    return row[:, :, None] + state[:, None, :], mask[:, :, None] & mask[:, None, :]


@triton.jit
def _load_chain(
    log_transition: tl.tensor, trial_lengths: tl.tensor, sequence: tl.tensor, state: tl.tensor,
    mask: tl.tensor, step_count: tl.tensor, chain_count: tl.tensor, state_count: tl.tensor,
) -> tuple:  # fmt: skip
    """Return the transition matrices, the log identity, the lengths, and the offsets of the first step."""
    offsets, matrix_mask = _index_matrices(sequence, state, mask, state_count)
    log_P = tl.load(log_transition + offsets, matrix_mask, float("-inf"))
    log_identity = tl.where(state[:, :, None] == state[:, None, :], 0.0, float("-inf")).to(log_P.dtype)
    trial = sequence // chain_count
    first_step = (trial * step_count * chain_count + sequence % chain_count) * state_count + state
    return log_P, log_identity, tl.load(trial_lengths + trial), first_step


@_kernel
def filter_chunks(
    log_likelihood: tl.tensor, log_transition: tl.tensor, trial_lengths: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, filtered: tl.tensor, item_count: tl.tensor, start_count: tl.tensor,
    chunk_count: tl.tensor, chunk_steps: tl.tensor, step_count: tl.tensor, chain_count: tl.tensor,
    state_count: tl.tensor, BLOCK: tl.constexpr, STATES: tl.constexpr,
) -> None:  # fmt: skip
    """Propagate `starts` (sequence, chunk, start, state) through each chunk, to `ends`.

    With one start for each chunk, `filtered` receives the log filtering distributions, up to a constant.
    """
    item, state, mask = _index_block(item_count, state_count, BLOCK, STATES)
    chunk = item // start_count
    log_P, log_identity, length, first_step = _load_chain(
        log_transition, trial_lengths, chunk // chunk_count, state, mask, step_count, chain_count, state_count
    )
    message = tl.load(starts + item * state_count + state, mask, float("-inf"))
    log_scale = tl.zeros((BLOCK, 1), message.dtype)
    stored_steps = tl.where(tl.zeros_like(length) + start_count == 1, length, 0)
    for step in range(chunk_steps):
        t = chunk % chunk_count * chunk_steps + step
        offsets = first_step + t * chain_count * state_count
        weights = message + tl.load(log_likelihood + offsets, mask & (t < length), 0.0)
        maximum = _find_finite_max(weights, 1)[:, None]
        weights -= maximum
        log_scale += maximum
        tl.store(filtered + offsets, weights, mask & (t < stored_steps))
        matrix = tl.where((t + 1 < length)[:, :, None], log_P, log_identity)
        message = _logsumexp(weights[:, :, None] + matrix, 1)
    tl.store(ends + item * state_count + state, message + log_scale, mask)


@_kernel
def scan_chunks(
    transfers: tl.tensor, log_initial: tl.tensor, forward: tl.tensor, backward: tl.tensor,
    item_count: tl.tensor, chunk_count: tl.tensor, state_count: tl.tensor,
    BLOCK: tl.constexpr, STATES: tl.constexpr,
) -> None:  # fmt: skip
    """Write the messages that enter each chunk from either side, given its matrix in `transfers`."""
    sequence, state, mask = _index_block(item_count, state_count, BLOCK, STATES)
    from_past = tl.load(log_initial + sequence * state_count + state, mask, float("-inf"))
    from_future = tl.zeros((BLOCK, STATES), from_past.dtype)
    for step in range(chunk_count):
        chunk = sequence * chunk_count + step
        tl.store(forward + chunk * state_count + state, from_past, mask)
        offsets, matrix_mask = _index_matrices(chunk, state, mask, state_count)
        from_past = _logsumexp(
            tl.load(transfers + offsets, matrix_mask, float("-inf")) + from_past[:, :, None], 1
        )

        chunk = (sequence + 1) * chunk_count - 1 - step
        tl.store(backward + chunk * state_count + state, from_future, mask)
        offsets, matrix_mask = _index_matrices(chunk, state, mask, state_count)
        matrix = tl.load(transfers + offsets, matrix_mask, float("-inf"))
        from_future = _logsumexp(matrix + from_future[:, None, :], 2)


@_kernel
def smooth_chunks(
    log_likelihood: tl.tensor, log_transition: tl.tensor, trial_lengths: tl.tensor, backward: tl.tensor,
    filtered: tl.tensor, probability: tl.tensor, transition_counts: tl.tensor, item_count: tl.tensor,
    chunk_count: tl.tensor, chunk_steps: tl.tensor, step_count: tl.tensor, chain_count: tl.tensor,
    state_count: tl.tensor, BLOCK: tl.constexpr, STATES: tl.constexpr,
) -> None:  # fmt: skip
    """Write `probability`, and `transition_counts` (sequence, chunk, state, next state)."""
    chunk, state, mask = _index_block(item_count, state_count, BLOCK, STATES)
    log_P, log_identity, length, first_step = _load_chain(
        log_transition, trial_lengths, chunk // chunk_count, state, mask, step_count, chain_count, state_count
    )
    message = tl.load(backward + chunk * state_count + state, mask, float("-inf"))
    counts = tl.zeros((BLOCK, STATES, STATES), message.dtype)
    for step in range(chunk_steps):
        t = (chunk % chunk_count + 1) * chunk_steps - 1 - step
        offsets, has_successor = first_step + t * chain_count * state_count, (t + 1 < length)[:, :, None]
        terms = tl.where(has_successor, log_P, log_identity) + message[:, None, :]
        maximum = _find_finite_max(terms, 2)
        conditional = tl.exp(terms - maximum[:, :, None])  # p(next state | state), up to `total`
        total = tl.sum(conditional, 2)
        message = maximum + tl.log(total)
        joint = message + tl.load(filtered + offsets, mask & (t < length), float("-inf"))
        posterior = tl.exp(joint - _find_finite_max(joint, 1)[:, None])
        posterior /= tl.maximum(tl.sum(posterior, 1), 1.0)[:, None]  # a sum is 0, or at least 1
        tl.store(probability + offsets, posterior, mask & (t < step_count))
        counts += tl.where(has_successor, conditional * (posterior / tl.maximum(total, 1.0))[:, :, None], 0.0)
        message += tl.load(log_likelihood + offsets, mask & (t < length), 0.0)
        message -= _find_finite_max(message, 1)[:, None]
    matrix_offsets, matrix_mask = _index_matrices(chunk, state, mask, state_count)
    tl.store(transition_counts + matrix_offsets, counts, matrix_mask)
