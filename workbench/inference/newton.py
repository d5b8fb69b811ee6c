"""Backtracked Newton steps for batches of concave problems, on NumPy arrays or torch tensors."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.inference.dense import make_identity, solve_linear

Value = TypeVar("Value")

_STEP_FACTORS = (0.5, 0.25, 0.25, 0.25, 0.125, 0.0)


def search_step_sizes(
    evaluate: Callable[[Array], tuple[Array, Value]], min_objective: Array
) -> tuple[Array, Value]:
    """Shrink each problem's step size from 1 until its objective reaches `min_objective`, or else to 0.

    `evaluate(step_sizes)` returns the objectives and any by-product. The final step sizes and by-product are
    returned. A device tries every size, since stopping early would need a host round trip.
    """
    xp = get_namespace(min_objective)
    step_sizes = xp.ones_like(min_objective)
    objective, value = evaluate(step_sizes)
    for factor in _STEP_FACTORS:
        is_accepted = objective >= min_objective
        if xp is np and is_accepted.all():
            break
        step_sizes = xp.where(is_accepted, step_sizes, factor * step_sizes)
        objective, value = evaluate(step_sizes)
    return step_sizes, value


class RateMoments(NamedTuple):
    """Each unit's expected counts without its offset, as a weighting of the regressors."""

    log_total: Array  # (..., unit): the log of their sum
    mean: Array  # (..., unit, regressor): the gradient of `log_total` with respect to the weights
    cov: Array  # (..., unit, regressor, regressor): its Hessian, or a positive semidefinite approximation


def update_poisson_weights(
    weights: Array, spike_totals: Array, spike_moments: Array, precisions: Array | float, rates: RateMoments,
    compute_log_totals: Callable[[Array], Array], tolerance: float = 1e-10,
) -> tuple[Array, Array]:  # fmt: skip
    """Return the weights and the offsets of a Poisson regression after one Newton step for each unit.

    The offset is profiled out, which leaves this objective of a unit's `weights` (..., unit, regressor)::

        spike_moments · weights − ½ Σ precisions weights² − spike_totals × compute_log_totals(weights)

    `spike_totals` (..., unit) must be positive, and `rates` is at the current weights. A step may lose
    `tolerance` nats per spike, which must exceed the rounding error of `compute_log_totals`.
    """
    xp = get_namespace(weights)
    gradient = spike_moments - spike_totals[..., None] * rates.mean - precisions * weights
    prior_hessian = (precisions * xp.ones_like(weights))[..., None] * make_identity(rates.cov)
    step = solve_linear(spike_totals[..., None, None] * rates.cov + prior_hessian, gradient[..., None])[
        ..., 0
    ]

    def compute_objective(candidate: Array, log_totals: Array) -> Array:
        linear_terms = xp.sum((spike_moments - precisions * candidate / 2) * candidate, axis=-1)
        return linear_terms - spike_totals * log_totals

    def evaluate(step_sizes: Array) -> tuple[Array, tuple[Array, Array]]:
        candidate = weights + step_sizes[..., None] * step
        log_totals = compute_log_totals(candidate)
        return compute_objective(candidate, log_totals), (candidate, xp.log(spike_totals) - log_totals)

    return search_step_sizes(
        evaluate, compute_objective(weights, rates.log_total) - tolerance * spike_totals
    )[1]
