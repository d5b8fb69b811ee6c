"""The moments of q(x), a Gaussian chain in information form: exp(shiftᵀx − ½ xᵀΛx) with block-tridiagonal Λ.

The priors keep Λ well conditioned, so it needs no square-root smoother, and the E-step needs only sums of
covariances. Many small NumPy chains go through a compiled kernel that stores no covariances.
"""

from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.dmbd.chain_lanes import is_faster_in_lanes, solve_in_lanes
from workbench.inference.dense import make_identity
from workbench.inference.tridiagonal import solve_tridiagonal


class ChainPosterior(NamedTuple):
    """Moments are 0 on padding."""

    mean: Array  # (model, trial, time, latent)
    variance: Array  # (model, trial, time, latent)
    products: Array  # (model, trial, time, pair): E x[i] x[j]
    # (model, 4, latent, latent): Σ E x[t] x[t]ᵀ over first steps, all steps and last steps; Σ E x[t+1] x[t]ᵀ
    moment_sums: Array
    log_determinant: Array  # (model,): of Λ


def solve_chains(blocks: Array, J: Array, pairs: Array, shift: Array, is_valid: Array) -> ChainPosterior:
    """Return the posterior of every trial under every model.

    `blocks` is (model, 4, latent, latent): the terms of Λ[t, t] for a first step, for a step with a
    predecessor and for one with a successor, and Λ[t + 1, t]. `J` (model, trial, time, pair) is added to the
    entries `pairs` (2, pair) of Λ[t, t], and to their transposes. `J` and `shift` (model, trial, time,
    latent) are 0 on padding. `is_valid` is (model or 1, trial, time).
    """
    model_count, trial_count, step_count, n = shift.shape
    if isinstance(shift, np.ndarray) and is_faster_in_lanes(model_count * trial_count, step_count, n):
        lengths = np.broadcast_to(is_valid.sum(axis=2), shift.shape[:2]).flatten()
        return ChainPosterior(*solve_in_lanes(blocks, J, pairs, shift, lengths))

    xp, (i, j), chain_count = get_namespace(shift), pairs, model_count * trial_count
    mask = xp.astype(xp.broadcast_to(is_valid, shift.shape[:3]), shift.dtype)
    is_first = mask * (xp.arange(step_count, device=mask.device) == 0)
    has_successor = xp.roll(mask - is_first, -1, axis=2)
    # A step of padding is an independent standard normal.
    weights = xp.stack([is_first, mask - is_first, has_successor, 1 - mask], axis=3).reshape(
        model_count, -1, 4
    )
    terms = xp.concat([blocks[:, :3], xp.broadcast_to(make_identity(blocks), blocks[:, 3:].shape)], axis=1)
    diagonal = (weights @ terms.reshape(model_count, 4, n * n)).reshape(chain_count, step_count, n, n)
    J = J.reshape(chain_count, step_count, len(i))
    diagonal[..., i, j] = diagonal[..., j, i] = diagonal[..., i, j] + J
    lower = has_successor[..., :-1, None, None] * blocks[:, None, None, 3]
    mean, cov, cross, log_determinant = (
        array.reshape(model_count, trial_count, *array.shape[1:])
        for array in solve_tridiagonal(
            diagonal,
            lower.reshape(chain_count, step_count - 1, n, n),
            shift.reshape(chain_count, step_count, n),
        )
    )
    weights = xp.stack([is_first, mask, mask - has_successor], axis=1).reshape(model_count, 3, -1)
    rows = mean.reshape(model_count, 1, -1, n)
    sums = (weights @ cov.reshape(model_count, -1, n * n)).reshape(model_count, 3, n, n)
    sums += (weights[..., None] * rows).mT @ rows
    cross_sum = (cross.sum(axis=2) + mean[:, :, 1:].mT @ mean[:, :, :-1]).sum(axis=1)
    return ChainPosterior(
        mean,
        mask[..., None] * cov.diagonal(0, -2, -1),
        mask[..., None] * cov[..., i, j] + mean[..., i] * mean[..., j],
        xp.concat([sums, cross_sum[:, None]], axis=1),
        log_determinant.sum(axis=1),
    )
