"""The Gaussian variational posterior of a linear-Gaussian chain with Poisson observations.

    y[t] ~ Poisson(exp(C x[t] + D u[t] + d))

The posterior's precision is the prior's plus a site Cᵀ diag(rates) C at each step (Khan and Lin 2017). For
given sites the evidence lower bound (ELBO) is concave in the mean. Conjugate gradients maximise it, with the
smoother as the preconditioner. The optimal sites hold each step's expected counts. Pooled sites hold each
unit's mean count instead, so that trials share one covariance recursion and a step costs O(unit × state).

Counts are `Trials` whose y is 0 where missing and on padding. Arrays with a unit axis have the dtype of y,
usually float32, and all others are float64.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.core.threads import limit_blas_threads, map_in_threads
from workbench.inference.chain_factor import ChainFactor, PriorEnergy, factor_chain
from workbench.inference.dense import make_identity
from workbench.inference.newton import search_step_sizes
from workbench.inference.smoother import GaussianChain, Posterior
from workbench.inference.trials import (
    Trials,
    compute_outer_rows,
    dot_trials,
    label_entries,
    merge_axes,
    multiply_rows,
    take_entries,
)

MAX_LOG_RATE = 30.0  # prevents overflow at a trial point of the line search
ROUNDING_TOLERANCE = 1e-6  # of a sum of expected counts in float32, relative
_BLOCK_VALUES, _BATCH_STEPS = 2**17, 4096
_SITE_JITTER = 1e-10  # relative; it makes a rank-deficient site positive definite
_SITE_STEP_SIZE = 0.7
_MAX_LOG_RATE_CHANGE = 1000.0  # at the line search's first point, so that its last changes them by under 1
_ITERATIONS_PER_READ = 5  # between a device's reads of whether every trial has converged


class Emission(NamedTuple):
    """The parameters of the log rate."""

    C: Array  # (..., unit, state)
    D: Array  # (..., unit, input)
    d: Array  # (..., unit)


class Sites(NamedTuple):
    """The site precision at a step is Cᵀ diag(rates[site_index[trial, t]]) C.

    Steps with different observation patterns must have different sites.
    """

    rates: Array  # (..., site, unit); 0 where missing
    site_index: Array  # (..., trial, time)

    @classmethod
    def from_mean_counts(cls, counts: Trials, mean_counts: Array) -> "Sites":
        """Return pooled sites, one for each observation pattern."""
        return cls(counts.patterns * mean_counts[..., None, :], counts.pattern_index)

    def compute_precisions(self, C: Array) -> Array:
        """Return each site's precision, (..., site, state, state)."""
        n = C.shape[-1]
        J = (self.rates @ compute_outer_rows(C)).reshape(*self.rates.shape[:-1], n, n)
        jitter = _SITE_JITTER * (1 + get_namespace(J).linalg.diagonal(J).sum(-1))
        J += jitter[..., None, None] * make_identity(J)
        return J


class ExpectedCounts:
    """exp(C m + D u + d + ½ diag(C V Cᵀ)) as a function of the mean m, for the covariances V of a posterior.

    With `counts`, it has their dtype, and is 0 at their missing values. Otherwise it is float32.
    """

    def __init__(
        self, emission: Emission, posterior: Posterior, u: Array, counts: Trials | None = None
    ) -> None:
        xp = get_namespace(u)
        self._xp, self._dtype = xp, xp.float32 if counts is None else counts.y.dtype
        self._index, self._u = merge_axes(posterior.cov_index, -2), self._flatten_steps(u)
        self._C, self._D = (xp.astype(matrix.mT, self._dtype) for matrix in emission[:2])
        variance = merge_axes(posterior.cov, -2) @ compute_outer_rows(emission.C).mT
        self.offsets = xp.astype(emission.d[..., None, :] + variance / 2, self._dtype)
        if counts is not None:  # steps that share a covariance also share an observation pattern
            entry_patterns = label_entries(posterior.cov_index, counts.pattern_index, variance.shape[-2])
            self.offsets = xp.where(take_entries(counts.patterns, entry_patterns), self.offsets, -np.inf)

    def _flatten_steps(self, values: Array) -> Array:
        return self._xp.astype(merge_axes(values, -3), self._dtype, copy=False)

    def iterate_blocks(self, mean: Array) -> Iterator[tuple[slice, Array]]:
        """Yield slices of the flattened steps, each with its expected counts (..., step, unit).

        On the CPU a block fits in the cache, and on a device it holds every step.
        """
        mean, step_count = self._flatten_steps(mean), self._index.shape[-1]
        block_length = max(_BLOCK_VALUES // self._C.shape[-1], 1) if self._xp is np else step_count
        for start in range(0, step_count, block_length):
            rows = slice(start, start + block_length)
            log_rates = mean[..., rows, :] @ self._C
            log_rates += take_entries(self.offsets, self._index[..., rows])
            if self._D.shape[-2]:
                log_rates += self._u[..., rows, :] @ self._D
            if self._xp is not np or log_rates.max() > MAX_LOG_RATE:
                log_rates = log_rates.clip(None, MAX_LOG_RATE)
            yield rows, self._xp.exp(log_rates, out=log_rates)

    def _map_blocks(self, mean: Array, column_count: int, function: Callable[[slice, Array], Array]) -> Array:
        """Return `function` of each block, as (..., trial, time, column)."""
        values = self._xp.empty((*self._index.shape, column_count), dtype=self._dtype, device=mean.device)
        for rows, rates in self.iterate_blocks(mean):
            values[..., rows, :] = function(rows, rates)
        return values.reshape(*mean.shape[:-1], column_count)

    def compute_all(self, mean: Array) -> Array:
        """Return the expected counts as (..., trial, time, unit)."""
        return self._map_blocks(mean, self._C.shape[-1], lambda _, rates: rates)

    def compute_totals_and_gradient(self, mean: Array) -> tuple[Array, Array]:
        """Return each trial's total expected count, and its gradient (..., trial, time, state)."""
        xp = self._xp
        weights = xp.concat([self._C.mT, xp.ones_like(self._C.mT[..., :1])], axis=-1)
        sums = self._map_blocks(mean, weights.shape[-1], lambda _, rates: rates @ weights)
        return sums[..., -1].sum(-1, dtype=xp.float64), sums[..., :-1]

    def compute_curvature(self, mean: Array, direction: Array) -> Array:
        """Return the second derivative of each trial's total expected count along `direction`."""
        direction = self._flatten_steps(direction)

        def compute_block(rows: slice, rates: Array) -> Array:
            change = direction[..., rows, :] @ self._C
            rates *= change
            return self._xp.linalg.vecdot(rates, change)[..., None]

        return self._map_blocks(mean, 1, compute_block)[..., 0].sum(-1, dtype=self._xp.float64)


def factor_sites(
    chain: GaussianChain, J: Array, site_index: Array, counts: Trials, **options: bool
) -> ChainFactor:
    """Return `factor_chain`, with the covariances' term of each trial's ELBO as its `log_evidence`."""
    posterior, solve = factor_chain(chain, J, site_index, counts, **options)
    entry_sites = label_entries(posterior.cov_index, site_index, posterior.cov.shape[-3])
    traces = take_entries(dot_trials(take_entries(J, entry_sites), posterior.cov), posterior.cov_index)
    return ChainFactor(posterior._replace(log_evidence=posterior.log_evidence + traces.sum(-1) / 2), solve)


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    return numerator / get_namespace(numerator).where(denominator > 0, denominator, np.inf)


def _evaluate_step(
    expected: ExpectedCounts, mean: Array, direction: Array, slope: Array, half_curvature: Array,
    max_step: Array, fraction: Array,
) -> tuple[Array, tuple[Array, ...]]:  # fmt: skip
    """Return the ELBO along `direction`, less its quadratic terms at `mean`, and the step's by-products."""
    step = max_step * fraction
    candidate = mean + step[..., None, None] * direction
    totals, totals_gradient = expected.compute_totals_and_gradient(candidate)
    quadratic_gain = step * slope - step**2 * half_curvature
    return quadratic_gain - totals, (step, candidate, totals, totals_gradient, quadratic_gain)


def maximize_elbo(
    chain: GaussianChain, emission: Emission, counts: Trials, sites: Sites, mean: Array | None = None,
    *, iterations: int = 100, tolerance: float = 1e-4, cross: bool = False,
) -> Posterior:  # fmt: skip
    """Return the posterior with the precision of `sites`, and the best mean that is reached from `mean` or 0.

    Its `log_evidence` is each trial's ELBO, without the term Σ y (D u + d) − log y!. A trial stops when an
    iteration gains less than about `tolerance` nats per step. Q and P0 must be positive definite.
    """
    xp, J = get_namespace(counts.y), sites.compute_precisions(emission.C)
    posterior, solve = factor_sites(chain, J, sites.site_index, counts, cross=cross)
    mean, prior = posterior.mean if mean is None else mean, PriorEnergy(chain, counts.find_valid_steps())
    expected = ExpectedCounts(emission, posterior, counts.u, counts)
    drive = xp.astype(multiply_rows(counts.y, xp.astype(emission.C, counts.y.dtype)), xp.float64)
    energy, energy_gradient = prior.evaluate(mean)
    # The ELBO's terms that are quadratic in the mean, and their gradient.
    quadratic, quadratic_gradient = dot_trials(drive, mean) - energy, drive - energy_gradient
    totals, totals_gradient = expected.compute_totals_and_gradient(mean)
    max_loadings = xp.max(abs(emission.C), axis=-2)[..., None]
    is_active, min_norm = counts.length > 0, 2 * tolerance * xp.astype(counts.length, xp.float64)
    direction = previous_gradient = xp.zeros_like(mean)
    previous_norm = xp.zeros_like(totals)
    for iteration in range(1, iterations + 1):
        gradient = quadratic_gradient - totals_gradient
        preconditioned = solve(gradient)
        norm = dot_trials(gradient, preconditioned)
        momentum = _divide_or_zero(norm - dot_trials(previous_gradient, preconditioned), previous_norm)
        direction = preconditioned + momentum.clip(0, None)[..., None, None] * direction  # Polak-Ribière
        previous_gradient, previous_norm = gradient, norm

        half_curvature, curvature_gradient = prior.evaluate(direction, centred=True)
        curvature = 2 * half_curvature + expected.compute_curvature(mean, direction)
        step = _divide_or_zero(dot_trials(gradient, direction), curvature) * is_active
        max_change = abs(step) * xp.max(multiply_rows(abs(direction), max_loadings), axis=(-2, -1))
        step = step / (max_change / _MAX_LOG_RATE_CHANGE).clip(1, None)
        line = mean, direction, dot_trials(quadratic_gradient, direction), half_curvature, step
        _, (step, mean, totals, totals_gradient, quadratic_gain) = search_step_sizes(
            partial(_evaluate_step, expected, *line), -(1 + ROUNDING_TOLERANCE) * totals
        )
        quadratic = quadratic + quadratic_gain
        quadratic_gradient -= step[..., None, None] * curvature_gradient
        is_active &= norm > min_norm
        if (xp is np or iteration % _ITERATIONS_PER_READ == 0) and not is_active.any():
            break
    return posterior._replace(mean=mean, log_evidence=quadratic - totals + posterior.log_evidence)


def update_sites(emission: Emission, counts: Trials, sites: Sites, posterior: Posterior) -> Sites:
    """Return a site for each step, moved from `sites` towards the expected counts under `posterior`."""
    rates = ExpectedCounts(emission, posterior, counts.u, counts).compute_all(posterior.mean)
    rates = _SITE_STEP_SIZE * rates + (1 - _SITE_STEP_SIZE) * sites.rates[sites.site_index]
    return Sites(merge_axes(rates, -3), np.arange(sites.site_index.size).reshape(sites.site_index.shape))


def infer_in_batches(
    infer: Callable[[Trials, tuple[np.ndarray, slice]], Posterior], counts: Trials, state_count: int
) -> Posterior:
    """Return the joined posteriors of `infer(batch, index)`, where `index` selects the batch's steps.

    A batch has trials of similar lengths, and is small enough to stay in the CPU cache.
    """
    order, indices = np.argsort(-counts.length, kind="stable")[: np.count_nonzero(counts.length)], []
    while len(order):
        step_count = int(counts.length[order[0]])
        trials, order = np.split(order, [max(_BATCH_STEPS // step_count, 1)])
        indices.append((trials, slice(step_count)))
    with limit_blas_threads():
        parts = map_in_threads(lambda index: infer(counts.select(index[0], index[1].stop), index), indices)
    mean, cov_index = np.zeros((*counts.y.shape[:2], state_count)), np.zeros(counts.y.shape[:2], int)
    log_evidence, entry_count = np.zeros(len(mean)), 1
    for index, part in zip(indices, parts, strict=True):
        mean[index], log_evidence[index[0]] = part.mean, part.log_evidence
        cov_index[index] = np.where(part.cov_index, part.cov_index + entry_count - 1, 0)
        entry_count += len(part.cov) - 1
    cov, cross = (
        np.concatenate([np.zeros((1, state_count, state_count)), *(getattr(p, name)[1:] for p in parts)])
        for name in ("cov", "cross")
    )
    return Posterior(mean, cov, cross, cov_index, np.empty(0), log_evidence)
