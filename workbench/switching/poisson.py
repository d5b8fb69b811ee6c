"""Poisson emissions. Each state is a generalised linear model (GLM) of the inputs, or else constant rates.

y[t] ~ Poisson(exp(weights[z[t]] @ [1, u[t]]))
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaln

from workbench.core.backend import Array, get_namespace
from workbench.inference.exponential import exponentiate_clipped
from workbench.inference.newton import RateMoments, update_poisson_weights
from workbench.inference.trials import compute_outer_rows
from workbench.kalman.sequences import Sequences
from workbench.switching.batching import (
    flatten_matrices,
    flatten_steps,
    make_axis_indices,
)
from workbench.switching.initialization import multiply_by_components
from workbench.switching.kernels import add_at
from workbench.switching.likelihood import Likelihood, MarkovChain, StatePosterior

_MAX_LOG_RATE = 30.0  # prevents overflow at a trial point of a line search
_PSEUDO_SPIKES = 0.5  # of each unit in each state, at the unit's mean rate


def exponentiate_in_place(log_rates: Array) -> Array:
    """Return the rates, which overwrite `log_rates`, without overflow."""
    if not isinstance(log_rates, np.ndarray):
        return log_rates.clamp_(max=_MAX_LOG_RATE).exp_()
    exponentiate_clipped(log_rates.reshape(-1, copy=False), _MAX_LOG_RATE)
    return log_rates


def compute_expected_rates(weights: Array, x: Array, x_cov: Array = None) -> Array:
    """Return E[exp(weights @ x)] as (model, row, unit), for `weights` (model, unit, regressor).

    `x` is (model, row, regressor), and its first regressor is 1. `x_cov` is the covariance of the others.
    """
    log_rates = x @ weights.mT
    if x_cov is not None:
        log_rates += flatten_matrices(x_cov) @ (compute_outer_rows(weights[..., 1:]).mT / 2)
    return exponentiate_in_place(log_rates)


class PoissonEmission(NamedTuple):
    weights: Array  # (..., state, unit, regressor)

    def simulate(
        self, paths: np.ndarray, u: np.ndarray, history: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return counts for state `paths` (trial, time). They do not depend on `history`."""
        log_rates = np.empty((*paths.shape, self.weights.shape[1]))
        for state, weights in enumerate(self.weights):
            log_rates[paths == state] = weights[:, 0] + u[paths == state] @ weights[:, 1:].T
        return np.asarray(rng.poisson(exponentiate_in_place(log_rates)), float)


class RatePrior(NamedTuple):
    """A gamma distribution on each unit's rate at zero regressors, and N(0, 1) on its other weights."""

    mean_counts: Array  # (model, unit)

    @property
    def pseudo_steps(self) -> Array:
        return _PSEUDO_SPIKES / self.mean_counts

    def compute_log_density(self, weights: Array) -> Array:
        """Return the log density of `weights` (model, state, unit, regressor), as (model, state)."""
        offsets = weights[..., 0]
        pseudo_rates = self.pseudo_steps[:, None] * get_namespace(weights).exp(offsets)
        return (_PSEUDO_SPIKES * offsets - pseudo_rates - (weights[..., 1:] ** 2).sum(axis=3) / 2).sum(axis=2)


class SpikeCounts(NamedTuple):
    y: Array  # (model, ..., unit); 0 where missing
    is_observed: Array  # (model, ..., unit)

    def compute_rates(self, weights: Array, x: Array, x_cov: Array = None) -> Array:
        """Return `compute_expected_rates`, with 0 at missing values."""
        rates = compute_expected_rates(weights, x, x_cov)
        rates *= self.is_observed
        return rates

    def run_newton_step(
        self, prior: RatePrior, weights: Array, x: Array, row_weights: Array, x_cov: Array = None
    ) -> Array:
        """Return the `weights` after one Newton step. `row_weights` is (model, row, 1)."""
        xp, offsets, slopes = get_namespace(x), weights[..., :1], weights[..., 1:]
        weighted_x, pseudo_rates = row_weights * x, prior.pseudo_steps * xp.exp(offsets[..., 0])
        spike_moments, rates = self.y.mT @ weighted_x, self.compute_rates(weights, x, x_cov)

        def sum_rates(rates: Array) -> Array:
            return (row_weights.mT @ rates)[:, 0] + pseudo_rates

        def compute_log_totals(slopes: Array) -> Array:
            candidate_rates = self.compute_rates(xp.concat([offsets, slopes], axis=2), x, x_cov)
            log_totals = xp.log(sum_rates(candidate_rates))
            # Clipped rates understate the total, so the line search must reject them.
            return xp.where(log_totals < _MAX_LOG_RATE - 1, log_totals, np.inf) - offsets[..., 0]

        totals, shape = sum_rates(rates)[..., None], (*slopes.shape, slopes.shape[2])
        mean = rates.mT @ weighted_x[..., 1:] / totals
        products = flatten_matrices(weighted_x[..., 1:, None] * x[..., None, 1:])
        cov = (rates.mT @ products / totals - compute_outer_rows(mean)).reshape(shape)
        if x_cov is not None:
            mean_cov = (rates.mT @ (row_weights * flatten_matrices(x_cov)) / totals).reshape(shape)
            mean, cov = mean + (mean_cov @ slopes[..., None])[..., 0], cov + mean_cov
        slopes, new_offsets = update_poisson_weights(
            slopes, spike_moments[..., 0] + _PSEUDO_SPIKES, spike_moments[..., 1:], 1.0,
            RateMoments((xp.log(totals) - offsets)[..., 0], mean, cov), compute_log_totals,
        )  # fmt: skip
        return xp.concat([new_offsets[..., None], slopes], axis=2)


def summarize_counts(y: np.ndarray) -> tuple[SpikeCounts, RatePrior, np.ndarray, np.ndarray]:
    """Return one dataset's counts, their prior, their sample size and −Σ log y!, each with a model axis."""
    is_observed = ~np.isnan(y)
    y = np.where(is_observed, y, 0)
    spike_totals, step_counts = (a.reshape(-1, y.shape[-1]).sum(axis=0) for a in (y, is_observed))
    prior = RatePrior(((spike_totals + _PSEUDO_SPIKES) / (step_counts + 1))[None])
    # The likelihood of sparse counts scales with the number of spikes, and not of bins.
    sample_size = np.clip([spike_totals.sum()], 1, max(step_counts.sum(), 1))
    return (
        SpikeCounts(y[None], is_observed[None]),
        prior,
        sample_size,
        -gammaln(y[y > 1] + 1).sum(keepdims=True),
    )


@dataclass(frozen=True, eq=False)
class PoissonLikelihood(Likelihood):
    counts: SpikeCounts  # (model, trial, time, unit)
    x: Array  # (model, trial, time, regressor): [1, u[t]]
    is_used: Array  # (model, trial, time): whether any unit is observed
    prior: RatePrior
    log_constant: Array  # (model,)
    # Most rows have every unit or none, so only the others need a mask.
    incomplete_trial: Array  # (model, row)
    incomplete_time: Array  # (model, row)
    incomplete_mask: Array  # (model, row, unit): 1 where missing

    @classmethod
    def from_sequences(cls, data: Sequences) -> Self:
        """Return the likelihood of the counts in `data`, whose padding is NaN."""
        counts, prior, sample_size, log_constant = summarize_counts(data.y)
        is_used = counts.is_observed.any(axis=3)
        _, trial, time = np.nonzero(is_used & ~counts.is_observed.all(axis=3))
        return cls(
            *cls.describe_steps(data),
            value_counts=counts.is_observed.sum(axis=(1, 2)),
            sample_size=sample_size,
            counts=counts,
            x=np.insert(data.u, 0, 1, axis=2)[None],
            is_used=is_used,
            prior=prior,
            log_constant=log_constant,
            incomplete_trial=trial[None],
            incomplete_time=time[None],
            incomplete_mask=1.0 - counts.is_observed[:, trial, time],
        )

    @property
    def _incomplete_index(self) -> tuple[Array, ...]:
        return *make_axis_indices(self.x, 1, 2), self.incomplete_trial, self.incomplete_time

    @property
    def steps_per_event(self) -> float:
        return max(1, self.is_used.sum() / self.sample_size[0])

    def _flatten_trials(self) -> tuple[SpikeCounts, Array]:
        return SpikeCounts(*map(flatten_steps, self.counts)), flatten_steps(self.x)

    def count_step_values(self, state_count: int) -> int:
        return 6 * self.counts.y.shape[3] + self.x.shape[3] ** 2

    def infer(
        self, chain: MarkovChain, emission: PoissonEmission, previous: StatePosterior | None = None
    ) -> StatePosterior:
        xp, (counts, x) = get_namespace(self.x), self._flatten_trials()
        if x.shape[2] == 1:
            log_rates = emission.weights[..., 0].mT
            rates, densities = xp.exp(log_rates), counts.y @ log_rates
            densities -= rates.sum(axis=1)[:, None]
            densities *= flatten_steps(self.is_used)[..., None]
            if self.incomplete_mask.shape[1]:
                densities = densities.reshape(*self.is_valid.shape, -1)
                add_at(densities, self._incomplete_index, self.incomplete_mask @ rates)
        else:
            # One state at a time, since the rates of all states would be several times the size of the data.
            states = (
                xp.einsum("mti,mti->mt", counts.y @ weights, x) - counts.compute_rates(weights, x).sum(axis=2)
                for weights in xp.unstack(emission.weights, axis=1)
            )
            densities = xp.stack(list(states), axis=2)
        return self.smooth_states(chain, densities, self.log_constant)

    def update(self, emission: PoissonEmission | None, posterior: StatePosterior) -> PoissonEmission:
        """Return the emission after the M step. Without `emission`, the inputs get no weight."""
        xp, (counts, x) = get_namespace(self.x), self._flatten_trials()
        probability = flatten_steps(posterior.probability)
        if emission is not None and x.shape[2] > 1:
            states = (
                counts.run_newton_step(self.prior, weights, x, probability[..., state : state + 1])
                for state, weights in enumerate(xp.unstack(emission.weights, axis=1))
            )
            return PoissonEmission(xp.stack(list(states), axis=1))
        exposure = probability.mT @ xp.astype(flatten_steps(self.is_used)[..., None], x.dtype)
        if self.incomplete_mask.shape[1]:
            missing_steps = posterior.probability[self._incomplete_index].mT @ self.incomplete_mask
            exposure = (exposure - missing_steps).clip(min=0)
        exposure = exposure + self.prior.pseudo_steps[:, None]
        offsets = xp.log((probability.mT @ counts.y + _PSEUDO_SPIKES) / exposure)[..., None]
        return PoissonEmission(offsets * (xp.arange(x.shape[2], device=x.device) == 0))

    def compute_log_prior(self, emission: PoissonEmission, state_mask: Array) -> Array:
        return (state_mask * self.prior.compute_log_density(emission.weights)).sum(axis=1)

    def predict(self, emission: PoissonEmission, posterior: StatePosterior) -> np.ndarray:
        probability, x = flatten_steps(posterior.probability), flatten_steps(self.x)
        states = enumerate(emission.weights.swapaxes(0, 1))
        terms = (probability[..., [state]] * compute_expected_rates(weights, x) for state, weights in states)
        return np.reshape(sum(terms), self.counts.y.shape)

    def compute_features(self, index: np.ndarray) -> np.ndarray:
        """Return the square roots of the counts in rows `index`, and their products with the inputs."""
        (y, is_observed), x = self._flatten_trials()
        roots = np.sqrt(np.where(is_observed[0, index], y[0, index], self.prior.mean_counts))
        inputs = x[0, index, 1:]
        return np.hstack([roots, *multiply_by_components(roots - roots.mean(axis=0), inputs)])
