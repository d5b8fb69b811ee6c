"""The smoother of a batch of linear-Gaussian chains, given evidence exp(hᵀx − ½ xᵀJx) at each step.

NumPy arrays go through the compiled sequential smoother, and torch tensors through cyclic reduction, which
needs a positive definite and well-conditioned Q and P0. Every array may have leading model axes, which
broadcast.
"""

from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.inference.cyclic_reduction import TridiagonalFactor
from workbench.inference.dense import invert_positive_definite, make_identity
from workbench.inference.smoother import Evidence, GaussianChain, gather_covariances, infer_states

_AXIS_COUNTS = 3, 3, 3, 2, 2, 4, 3, 2  # of A, Q, drift, m0, P0, J, h and is_valid, without model axes


class ChainMoments(NamedTuple):
    """The smoothed moments, which are 0 on padding. Trials that share covariances have a trial axis of 1."""

    mean: Array  # (..., trial, time, state)
    cov: Array  # (..., trial or 1, time, state, state)
    cross: Array  # (..., trial or 1, time - 1, state, state): Cov(x[t + 1], x[t])
    log_evidence: Array  # (..., trial): log ∫ p(x) Π exp(hᵀx − ½ xᵀJx) dx


def smooth_chains(chain: GaussianChain, J: Array, h: Array, is_valid: Array) -> ChainMoments:
    """Return the smoothed moments of every trial under every model.

    `J` is (..., trial or 1, time, state, state), `h` is (..., trial, time, state), and `is_valid` is
    (..., trial or 1, time), false on the padding after a trial's end. h must lie in the range of J. On a
    device, trials share one factorisation if the trial axes of both `J` and `is_valid` have length 1.
    """
    if isinstance(h, np.ndarray):
        return _smooth_sequentially(chain, J, h, is_valid)
    return _smooth_in_parallel(chain, J, h, is_valid)


def _smooth_sequentially(chain: GaussianChain, J: Array, h: Array, is_valid: Array) -> ChainMoments:
    inputs = list(zip((*chain, J, h, is_valid), _AXIS_COUNTS, strict=True))
    model_shape = np.broadcast_shapes(*(array.shape[:-count] for array, count in inputs))
    arrays = [np.broadcast_to(array, model_shape + array.shape[-count:]) for array, count in inputs]
    models = []
    for index in np.ndindex(model_shape):
        *parameters, model_J, model_h, model_is_valid = (array[index] for array in arrays)
        mask = np.broadcast_to(model_is_valid, model_h.shape[:2])
        model_J = np.broadcast_to(model_J, (*mask.shape, *J.shape[-2:]))
        evidence = Evidence.from_information(model_J, model_h, mask.sum(axis=1))
        posterior = infer_states(GaussianChain(*parameters), evidence, smooth=True, cross=True)
        cov, cross = (gather_covariances(t, posterior.cov_index) for t in (posterior.cov, posterior.cross))
        log_evidence = posterior.log_evidence + np.vecdot(np.vecdot(evidence.z, evidence.z), mask) / 2
        models.append((posterior.mean, cov, cross[:, 1:], log_evidence))
    stacks = (parts[0][None] if len(parts) == 1 else np.stack(parts) for parts in zip(*models, strict=True))
    return ChainMoments(*(stack.reshape(model_shape + stack.shape[1:]) for stack in stacks))


def _pad_time(steps: Array, *, at_start: bool, axis: int) -> Array:
    """Return `steps` with one more step of zeros on the negative `axis`."""
    xp, shape = get_namespace(steps), list(steps.shape)
    shape[axis] = 1
    zeros = xp.zeros(tuple(shape), dtype=steps.dtype, device=steps.device)
    return xp.concat([zeros, steps] if at_start else [steps, zeros], axis=axis)


def _multiply_vectors(matrices: Array, vectors: Array) -> Array:
    """Return matrices @ vectors. Unlike matmul, einsum does not copy a broadcast matrix."""
    return get_namespace(vectors).einsum("...ij,...j->...i", matrices, vectors)


class ChainPrecision(NamedTuple):
    """A chain's density as exp(shiftᵀx − ½ xᵀΛx + log_scale), where Λ is block tridiagonal.

    A step of padding is an independent standard normal. `log_scale` omits the factors of 2π.
    """

    diagonal: Array  # (..., trial or 1, time, state, state)
    lower: Array  # (..., trial or 1, time - 1, state, state): block (t + 1, t)
    shift: Array  # (..., trial or 1, time, state)
    log_scale: Array  # (..., trial or 1)

    @classmethod
    def from_chain(cls, chain: GaussianChain, is_valid: Array) -> "ChainPrecision":
        xp, transitions = get_namespace(is_valid), slice(is_valid.shape[-1] - 1)
        mask = xp.astype(is_valid, chain.A.dtype)
        is_first = mask * (xp.arange(mask.shape[-1], device=mask.device) == 0)
        has_successor = mask[..., 1:]
        A, Q = chain.A[..., None, transitions, :, :], chain.Q[..., None, transitions, :, :]
        drift, m0 = chain.drift[..., transitions, :], chain.m0[..., None, :]
        noise_precision, noise_log_determinant = invert_positive_definite(Q)
        initial_precision, initial_log_determinant = invert_positive_definite(chain.P0[..., None, None, :, :])

        weight = has_successor[..., None, None]
        diagonal = (
            is_first[..., None, None] * initial_precision
            + (1 - mask)[..., None, None] * make_identity(A)
            + _pad_time(weight * noise_precision, at_start=True, axis=-3)
            + _pad_time(weight * (A.mT @ noise_precision @ A), at_start=False, axis=-3)
        )
        drift_shift = has_successor[..., None] * _multiply_vectors(noise_precision, drift)
        initial_shift = _multiply_vectors(initial_precision, m0)
        shift = (
            is_first[..., None] * initial_shift
            + _pad_time(drift_shift, at_start=True, axis=-2)
            - _pad_time(_multiply_vectors(A.mT, drift_shift), at_start=False, axis=-2)
        )
        transition_terms = xp.sum(drift * drift_shift, axis=-1) + has_successor * noise_log_determinant
        initial_terms = mask[..., :1] * (xp.sum(m0 * initial_shift, axis=-1) + initial_log_determinant)
        log_scale = -(xp.sum(transition_terms, axis=-1) + initial_terms[..., 0]) / 2
        return cls(diagonal, -weight * (noise_precision @ A), shift, log_scale)


def solve_trials(factor: TridiagonalFactor, shift: Array) -> Array:
    """Return precision⁻¹ × `shift` (..., trial, time, state), for a factor with a trial axis."""
    if factor.log_determinant.shape[-1] > 1:
        return factor.solve(shift[..., None])[..., 0]
    # Trials that share the factor are the columns of one right-hand side.
    xp = get_namespace(shift)
    return xp.moveaxis(factor.solve(xp.moveaxis(shift, -3, -1)[..., None, :, :, :])[..., 0, :, :, :], -1, -3)


def _smooth_in_parallel(chain: GaussianChain, J: Array, h: Array, is_valid: Array) -> ChainMoments:
    xp, prior, block_mask = (
        get_namespace(h),
        ChainPrecision.from_chain(chain, is_valid),
        is_valid[..., None, None],
    )
    factor = TridiagonalFactor(prior.diagonal + block_mask * J, prior.lower)
    shift = prior.shift + is_valid[..., None] * h
    mean, (cov, cross) = solve_trials(factor, shift), factor.compute_covariances()
    log_evidence = prior.log_scale + (xp.sum(shift * mean, axis=(-2, -1)) - factor.log_determinant) / 2
    return ChainMoments(mean, block_mask * cov, cross, log_evidence)
