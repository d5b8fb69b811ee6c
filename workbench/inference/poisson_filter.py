"""The causal filter of a chain with Poisson observations, after Eden et al. (2004).

The covariances are those of the pooled sites. Each step's mean maximises that step's ELBO, given the
prediction from the step before.
"""

import numpy as np

from workbench.inference.linalg import internal_kernel, kernel
from workbench.inference.poisson import MAX_LOG_RATE, Emission, ExpectedCounts, Sites, factor_sites
from workbench.inference.simd import as_writeable_contiguous
from workbench.inference.smoother import GaussianChain, Posterior
from workbench.inference.trials import Trials

_MAX_ITERATIONS = 200
_TOLERANCE = 1e-5  # nats
_MAX_LOG_RATE_INCREASE = 1.0  # in one iteration; a Newton step within it cannot lower the ELBO


@internal_kernel
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@internal_kernel
def _update_mean(
    mean: np.ndarray, log_rates: np.ndarray, drive: np.ndarray, C: np.ndarray, J: np.ndarray, cov: np.ndarray,
    state_scratch: np.ndarray, unit_scratch: np.ndarray,
) -> float:  # fmt: skip
    """Move the predicted `mean` and its `log_rates` to the filtered ones by conjugate gradients.

    `drive` is Cᵀy. Return the mean's terms of the ELBO. The predicted precision is cov⁻¹ − J, so its product
    with the direction follows from `scaled_direction`, which is cov⁻¹ direction.
    """
    (p, n), rates, change = C.shape, unit_scratch[0], unit_scratch[1]
    gradient, preconditioned, prior_gradient = state_scratch[0], state_scratch[1], state_scratch[2]
    direction, scaled_direction, prior_change = state_scratch[3], state_scratch[4], state_scratch[5]
    for i in range(n):
        prior_gradient[i] = direction[i] = scaled_direction[i] = 0.0
    energy, total_rate, previous_norm = 0.0, 0.0, np.inf
    for _ in range(_MAX_ITERATIONS):
        for i in range(n):
            gradient[i] = drive[i] - prior_gradient[i]
        total_rate = 0.0
        for unit in range(p):
            rate = np.exp(min(log_rates[unit], MAX_LOG_RATE))
            rates[unit], total_rate = rate, total_rate + rate
            for i in range(n):
                gradient[i] -= rate * C[unit, i]
        for i in range(n):
            preconditioned[i] = _dot(cov[i], gradient)
        norm = _dot(gradient, preconditioned)
        if norm < 2 * _TOLERANCE:
            break
        momentum, previous_norm = min(norm / previous_norm, 1.0), norm
        for i in range(n):
            direction[i] = preconditioned[i] + momentum * direction[i]
            scaled_direction[i] = gradient[i] + momentum * scaled_direction[i]
        for i in range(n):
            prior_change[i] = scaled_direction[i] - _dot(J[i], direction)
        slope, prior_curvature = _dot(gradient, direction), _dot(direction, prior_change)
        curvature, max_change, sign = prior_curvature, 0.0, np.sign(slope)
        for unit in range(p):
            change[unit] = _dot(C[unit], direction)
            curvature += rates[unit] * change[unit] ** 2
            if rates[unit] > 0:
                max_change = max(max_change, sign * change[unit])
        step = sign * min(abs(slope) / curvature, _MAX_LOG_RATE_INCREASE / max_change)
        energy += step * _dot(prior_gradient, direction) + step**2 * prior_curvature / 2
        for i in range(n):
            mean[i] += step * direction[i]
            prior_gradient[i] += step * prior_change[i]
        for unit in range(p):
            log_rates[unit] += step * change[unit]
    return _dot(drive, mean) - total_rate - energy


@kernel
def _filter_means(chain: tuple, emission: tuple, counts: tuple, posterior: tuple, scratch: tuple) -> None:
    (A, drift, m0), (C, D, offsets, J), (y, u, site_index, length) = chain, emission, counts
    (mean, cov, cov_index, elbo), (log_rates, drive, state_scratch, unit_scratch) = posterior, scratch
    for trial in range(len(y)):
        trial_drift = drift[min(trial, len(drift) - 1)]
        for t in range(length[trial]):
            state, entry = mean[trial, t], cov_index[trial, t]
            for i in range(len(state)):
                drive[i] = 0.0
                if t == 0:
                    state[i] = m0[min(trial, len(m0) - 1), i]
                else:
                    state[i] = trial_drift[min(t, len(trial_drift)) - 1, i]
                    state[i] += _dot(A[min(t, len(A)) - 1, i], mean[trial, t - 1])
            for unit in range(len(C)):
                log_rates[unit] = _dot(C[unit], state) + _dot(D[unit], u[trial, t]) + offsets[entry, unit]
                if y[trial, t, unit]:
                    for i in range(len(state)):
                        drive[i] += y[trial, t, unit] * C[unit, i]
            precision = J[site_index[trial, t]]
            elbo[trial] += _update_mean(
                state, log_rates, drive, C, precision, cov[entry], state_scratch, unit_scratch
            )


def filter_counts(chain: GaussianChain, emission: Emission, counts: Trials, sites: Sites) -> Posterior:
    """Return the filtered posterior. Its `log_evidence` sums the steps' ELBOs, as in `maximize_elbo`."""
    J = sites.compute_precisions(emission.C)
    posterior = factor_sites(chain, J, sites.site_index, counts, smooth=False).posterior
    offsets = ExpectedCounts(emission, posterior, counts.u, counts).offsets
    p, n = emission.C.shape
    groups = (
        (chain.A, chain.drift, chain.m0),
        (emission.C, emission.D, offsets, J),
        (counts.y, counts.u, sites.site_index, counts.length),
    )
    _filter_means(
        *(tuple(map(as_writeable_contiguous, group)) for group in groups),
        (posterior.mean, posterior.cov, posterior.cov_index, posterior.log_evidence),
        (np.empty(p), np.empty(n), np.empty((6, n)), np.empty((2, p))),
    )
    return posterior
