"""The forward-backward pass of a batch of hidden Markov models.

On the CPU, it is the compiled scaled pass. On a GPU, it is two launches of the kernels in `hmm_triton`, or
four for a few long sequences, which are cut into chunks. Triton needs Linux and a C compiler, so its first
result is checked against the CPU's, and the pass runs on the host if it fails.
"""

import math
import warnings
from functools import cache
from typing import Any

import numpy as np

from workbench.core.backend import Array, is_gpu_memory_error, to_numpy
from workbench.inference.dense import make_identity
from workbench.inference.hmm import HMMPosterior, forward_backward

_MAX_KERNEL_STATES = 64  # beyond which a transition matrix does not fit in registers
_MIN_BLOCK_ENTRIES, _ENTRIES_PER_WARP = 128, 256
_MIN_STEPS_TO_CUT = 512
# A chunk's transfer matrix costs states³ at each step, which is free only while most of a GPU is idle.
_MAX_TRANSFER_OPERATIONS = 2**17


def count_device_values(step_count: int, state_count: int) -> float:
    """Return the floats that the pass allocates on a GPU for each step of a sequence."""
    return 2 * state_count + 2 * state_count**2 / step_count


def smooth_hidden_states(
    log_likelihood: Array, is_valid: Array, log_initial: Array, log_transition: Array
) -> HMMPosterior:
    """Return `hmm.forward_backward` of every model, with a leading model axis on each field.

    `log_likelihood` is (model, trial, time, chain, state), `is_valid` is (model or 1, trial, time), false on
    the padding after a trial's end, `log_initial` is (model, state), and `log_transition` is (model, chain
    or 1, state, next state). A log weight of -inf excludes a state, which pads models to one state count;
    its probability is then negligible, but may not be 0.
    """
    arrays = log_likelihood, is_valid, log_initial, log_transition
    if isinstance(log_likelihood, np.ndarray):
        return _smooth_on_host(*arrays)
    model_count, trial_count, step_count, chain_count, state_count = log_likelihood.shape
    device, dtype = log_likelihood.device, log_likelihood.dtype
    if device.type == "meta" or (device.type == "cuda" and can_run_kernels(device, dtype, state_count)):
        is_narrow = model_count * trial_count * chain_count * state_count**3 <= _MAX_TRANSFER_OPERATIONS
        should_cut = is_narrow and step_count >= _MIN_STEPS_TO_CUT
        return smooth_in_kernels(*arrays, math.isqrt(step_count // 2) if should_cut else step_count)
    posterior = _smooth_on_host(*(to_numpy(array.double()) for array in arrays))
    return HMMPosterior._make(log_likelihood.new_tensor(field) for field in posterior)


def _smooth_on_host(
    log_likelihood: np.ndarray, is_valid: np.ndarray, log_initial: np.ndarray, log_transition: np.ndarray
) -> HMMPosterior:
    trial_lengths = np.empty(log_likelihood.shape[:2], int)
    trial_lengths[:] = is_valid.sum(axis=2)
    models = map(forward_backward, log_likelihood, trial_lengths, log_initial, log_transition)
    fields = zip(*models, strict=True)
    return HMMPosterior._make(
        np.asarray(parts[0])[None] if len(parts) == 1 else np.stack(parts) for parts in fields
    )


def choose_launch_options(state_count: int) -> dict[str, int]:
    """Return the block sizes of `hmm_triton`. Up to 16 states need only one warp."""
    padded_count = max(2, 1 << (state_count - 1).bit_length())
    return {
        "BLOCK": max(1, _MIN_BLOCK_ENTRIES // padded_count**2),
        "STATES": padded_count,
        "num_warps": max(1, padded_count**2 // _ENTRIES_PER_WARP),
    }


def _launch_kernel(name: str, arrays: list[Array], item_count: int, *sizes: int) -> None:
    """Run a kernel of `hmm_triton` on `item_count` items. The last of `sizes` is the number of states."""
    if arrays[0].is_meta:
        return
    import torch

    from workbench.inference import hmm_triton

    options = choose_launch_options(sizes[-1])
    with torch.cuda.device_of(arrays[0]):
        grid = (math.ceil(item_count / options["BLOCK"]),)
        getattr(hmm_triton, name)[grid](*arrays, item_count, *sizes, **options)


def smooth_in_kernels(
    log_likelihood: Array, is_valid: Array, log_initial: Array, log_transition: Array, chunk_steps: int
) -> HMMPosterior:
    """Return `smooth_hidden_states` of tensors, with chunks of `chunk_steps` steps in parallel."""
    model_count, trial_count, step_count, chain_count, n = log_likelihood.shape
    shape, chunk_count = (model_count, trial_count, chain_count), math.ceil(step_count / chunk_steps)
    item_count, sizes = math.prod(shape) * chunk_count, (chunk_count, chunk_steps, step_count, chain_count, n)
    lengths = is_valid.expand(model_count, -1, -1).sum(2)
    matrices = log_transition[:, None].expand(*shape, n, n)
    inputs = [array.contiguous() for array in (log_likelihood, matrices, lengths)]
    initial, allocate = log_initial[:, None, None].expand(*shape, n).contiguous(), log_likelihood.new_empty
    filtered, probability = allocate(log_likelihood.shape), allocate(log_likelihood.shape)
    ends, counts = allocate(*shape, chunk_count, n), allocate(*shape, chunk_count, n, n)

    forward, backward = initial, ends.new_zeros(ends.shape)
    if chunk_count > 1:
        transfers, forward = allocate(counts.shape), allocate(ends.shape)
        starts = make_identity(counts).log().expand(counts.shape).contiguous()
        _launch_kernel("filter_chunks", [*inputs, starts, transfers, filtered], item_count * n, n, *sizes)
        _launch_kernel(
            "scan_chunks", [transfers, initial, forward, backward], math.prod(shape), chunk_count, n
        )
    _launch_kernel("filter_chunks", [*inputs, forward, ends, filtered], item_count, 1, *sizes)
    _launch_kernel("smooth_chunks", [*inputs, backward, filtered, probability, counts], item_count, *sizes)

    counts = counts.sum((1, 3))
    log_normaliser = ends[:, :, :, -1].logsumexp(3).where(lengths[..., None] > 0, 0).sum((1, 2))
    return HMMPosterior(
        probability, counts.sum(1, keepdim=True) if log_transition.shape[1] == 1 else counts, log_normaliser
    )


@cache
def can_run_kernels(device: Any, dtype: Any, state_count: int) -> bool:
    """Return whether the kernels compile on `device` and match the CPU on a small problem; warn if not."""
    if state_count > _MAX_KERNEL_STATES:
        return False
    import torch

    rng, is_valid = np.random.default_rng(0), np.arange(5) < np.array([[[5], [2]]])
    log_likelihood = rng.normal(size=(1, 2, 5, 3, state_count)) * is_valid[..., None, None]
    log_weights = rng.normal(size=(1, state_count)), rng.normal(size=(1, 1, state_count, state_count))
    expected = _smooth_on_host(log_likelihood, is_valid, *log_weights)
    values, initial, transition = (
        torch.asarray(array, dtype=dtype, device=device) for array in (log_likelihood, *log_weights)
    )
    try:
        actual = smooth_in_kernels(values, torch.asarray(is_valid, device=device), initial, transition, 3)
        for pair in zip(actual, expected, strict=True):
            field, expected_field = map(to_numpy, pair)
            np.testing.assert_allclose(field, expected_field, atol=1e4 * torch.finfo(dtype).eps)
    except Exception as error:  # Triton raises many classes, for a missing compiler, header or library
        if is_gpu_memory_error(error):
            raise
        message = f"the HMM's Triton kernels failed on {device}, so that pass runs on the CPU: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
