"""Checks of the HMM's Triton kernels. Each runs as `python -m tests.inference.triton_checks NAME`.

Triton chooses between its interpreter and its compiler when it is imported, so each needs its own process.
"""

import sys

import numpy as np

from workbench.core.backend import to_numpy
from workbench.inference.batched_hmm import (
    can_run_kernels,
    choose_launch_options,
    smooth_hidden_states,
    smooth_in_kernels,
)

# The state count, trial lengths, number of transition matrices, and steps in a chunk.
CASES = [(1, [1], 1, 1), (3, [7, 0, 1, 4], 2, 7), (4, [7, 0, 3], 1, 3), (9, [3], 2, 3)]


def make_problem(state_count, lengths, matrix_count):
    """Return two models with forbidden transitions. The second lacks the last state, if there are several.

    The last chain's likelihoods are so unequal that the forbidden transitions force paths that underflow.
    """
    rng, states = np.random.default_rng(0), np.arange(state_count)
    is_valid = (np.arange(max(lengths)) < np.array(lengths)[:, None])[None]
    log_likelihood = [[1], [1000]] * rng.normal(size=(2, *is_valid.shape[1:], 2, state_count))
    log_initial = rng.normal(size=(2, state_count))
    log_transition = rng.normal(size=(2, matrix_count, state_count, state_count))
    log_transition[..., abs(states - states[:, None]) > 1] = -np.inf
    if state_count > 1:
        log_initial[1, -1] = log_transition[1, :, -1] = log_transition[1, :, :, -1] = -np.inf
    return log_likelihood * is_valid[..., None, None], is_valid, log_initial, log_transition


def compare_with_host(device="cpu", cases=CASES):
    import torch

    assert can_run_kernels(torch.device(device), torch.float64, 2)
    for *sizes, chunk_steps in cases:
        problem = make_problem(*sizes)
        actual = smooth_in_kernels(*(torch.asarray(x, device=device) for x in problem), chunk_steps)
        for field, expected in zip(actual, smooth_hidden_states(*problem), strict=True):
            np.testing.assert_allclose(to_numpy(field), expected, rtol=1e-9, atol=1e-8)


def compile_for_h100(state_counts=(3,), pointer_type="*fp64"):
    import triton
    from triton.backends.compiler import GPUTarget

    from workbench.inference import hmm_triton

    for kernel in (hmm_triton.filter_chunks, hmm_triton.scan_chunks, hmm_triton.smooth_chunks):
        for constants in map(choose_launch_options, state_counts):
            options = {"num_warps": constants.pop("num_warps")}
            signature = {
                name: "i32"
                if name in hmm_triton.SIZE_NAMES
                else "*i64"
                if name == "trial_lengths"
                else pointer_type
                for name in kernel.arg_names
            } | dict.fromkeys(constants, "constexpr")
            source = triton.compiler.ASTSource(kernel, signature, constants)
            assembly = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm
            assert assembly["cubin"]
            assert pointer_type != "*fp64" or "cvt.rn.f32.f64" not in assembly["ptx"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
