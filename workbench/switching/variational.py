"""Structured variational inference, q(x) q(z), for the switching LDS (Ghahramani and Hinton 2000).

    x[t] ~ N(weights[z[t]] @ [1, u[t], x[t-1]], covariance[z[t]]),      y[t] from x[t] through a readout

The latents of all trials form one sequence of steps. A step without a predecessor has the prior N(0, I).
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.core.validation import validate_size
from workbench.inference.smoother import Evidence, GaussianChain, infer_states
from workbench.kalman.sequences import Sequences
from workbench.switching.batching import flatten_matrices, make_axis_indices
from workbench.switching.gaussian import GaussianLikelihood
from workbench.switching.kernels import compute_log_densities, sum_weighted_moments
from workbench.switching.likelihood import Likelihood, MarkovChain, StatePosterior
from workbench.switching.poisson import exponentiate_in_place, summarize_counts
from workbench.switching.readouts import GaussianReadout, LatentPosterior, LatentPrior, PoissonReadout
from workbench.switching.regression import LOG_2PI, GaussianEmission

ONE_STATE = MarkovChain(np.ones((1, 1)), np.ones((1, 1, 1)))
_POOLED_TOLERANCE = 1e-3  # of the first q(x); nats per value
_MIN_LOG_DET = float(np.log(np.finfo(float).eps))  # for each latent
_MATRICES_PER_STEP = 20  # of size latent × latent, at the peak of an E step


class LatentEmission(NamedTuple):
    weights: Array  # (..., state, latent, regressor)
    covariance: Array  # (..., state, latent, latent)
    loadings: Array  # (..., channel, 1 + latent)
    noise: Array  # (..., channel), or empty for counts

    @property
    def dynamics(self) -> GaussianEmission:
        return GaussianEmission(self.weights, self.covariance)

    def simulate(
        self, paths: np.ndarray, u: np.ndarray, history: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return y for state `paths` (trial, time). `history` is the previous latent, (trial, 1, latent)."""
        y = self.dynamics.simulate(paths, u, history, rng) @ self.loadings[:, 1:].T + self.loadings[:, 0]
        if len(self.noise):
            return rng.normal(y, np.sqrt(self.noise))
        return np.asarray(rng.poisson(exponentiate_in_place(y)), float)

    def pool_dynamics(self) -> "LatentEmission":
        """Return one state whose noise covers the states' disagreement, for regressors of unit variance."""
        weights = self.weights.mean(axis=1, keepdims=True)
        deviations = self.weights - weights
        covariance = (self.covariance + deviations @ deviations.mT).mean(axis=1, keepdims=True)
        return self._replace(weights=weights, covariance=covariance)


@dataclass(frozen=True, eq=False)
class LatentLikelihood(Likelihood):
    """The evidence lower bound (ELBO) of a switching LDS."""

    max_sweeps: ClassVar[int] = 50

    readout: GaussianReadout | PoissonReadout
    exogenous: Array  # (model, step, regressor): [1, u[t]]
    trial: Array  # (model, step)
    time: Array  # (model, step); 0 at a step without a predecessor
    step_index: Array  # (model, trial, time): the inverse of `trial` and `time`; 0 on padding
    latent_identity: Array  # (model, latent, latent): the covariance of a step without a predecessor
    prior: Any = None

    @classmethod
    def from_sequences(cls, data: Sequences, latent_count: int, is_poisson: bool) -> Self:
        """Return the likelihood of `data`, whose padding is NaN."""
        (is_valid,), observed_step_count = cls.describe_steps(data)
        shape = (is_valid.sum(), _MATRICES_PER_STEP, latent_count, latent_count)
        validate_size(shape, "the latents' posterior", advice=f"reduce latents={latent_count}")
        y, (trial, time) = data.y[is_valid], np.nonzero(is_valid)
        value_counts = (~np.isnan(y)).sum(axis=0)[None]
        readout: GaussianReadout | PoissonReadout
        if is_poisson:
            counts, prior, sample_size, log_constant = summarize_counts(y)
            readout = PoissonReadout(counts, prior, log_constant)
        else:
            readout, sample_size = GaussianReadout.from_signal(y), value_counts.sum(axis=1, dtype=float)
        step_index = (is_valid.cumsum().reshape(is_valid.shape) - 1) * is_valid
        arrays = np.insert(data.u[is_valid], 0, 1, axis=1), trial, time, step_index, np.eye(latent_count)
        return cls(
            is_valid[None],
            observed_step_count,
            value_counts,
            sample_size,
            readout,
            *(array[None] for array in arrays),
        )

    @property
    def latent_count(self) -> int:
        return self.latent_identity.shape[1]

    def pad_steps(self, values: Array) -> Array:
        """Return `values` (model, step, ·) as (model, trial, time, ·), with step 0 on padding."""
        return values[*make_axis_indices(values, 1, 3), self.step_index]

    def build_autoregression(self, latents: LatentPosterior) -> GaussianLikelihood:
        """Return the likelihood of an autoregressive HMM that takes the latents' mean as observed."""
        y = np.where(self.is_valid[..., None], self.pad_steps(latents.mean), np.nan)
        data = Sequences(y[0], self.pad_steps(self.exogenous)[0, ..., 1:], self.is_valid[0].sum(axis=1))
        return GaussianLikelihood.from_sequences(data, 1).add_prior()

    def add_prior(self) -> Self:
        latents = self.readout.estimate_latents(self.latent_count)
        return replace(self, prior=self.build_autoregression(latents).prior)

    def count_step_values(self, state_count: int) -> int:
        n = self.latent_count
        return 2 * _MATRICES_PER_STEP * n**2 + 6 * self.value_counts.shape[1] + 4 * state_count * n

    def crop_posterior(self, posterior: StatePosterior, state_count: int) -> StatePosterior:
        padding = posterior.latents.mean.shape[1] - self.time.shape[1]
        *moments, log_determinant = posterior.latents
        mean, cov, cross = (array[:, : array.shape[1] - padding].copy() for array in moments)
        latents = LatentPosterior(mean, cov, cross, log_determinant)
        return super().crop_posterior(posterior, state_count)._replace(latents=latents)

    def _gather_weights(self, probability: Array) -> Array:
        """Return the state probabilities as (model, step, state), with 0 at steps without a predecessor."""
        index = *make_axis_indices(probability, 1, 2), self.trial, self.time
        return probability[index] * (self.time > 0)[..., None]

    def _build_rows(self, mean: Array) -> Array:
        xp = get_namespace(mean)
        return xp.concat([self.exogenous, xp.roll(mean, 1, axis=1), mean], axis=2)

    def _build_latent_prior(self, forms: Array, weights: Array) -> LatentPrior:
        """Return exp E[log p(x | z)]. `forms` are each state's quadratic forms in [1, u[t], x[t-1], x[t]]."""
        xp, n, m = get_namespace(forms), self.latent_count, self.exogenous.shape[2]
        previous, current = slice(m, m + n), slice(m + n, None)
        # The first step has no weight, so rolling it to the end gives the last step no successor.
        next_weights, is_first = xp.roll(weights, -1, axis=1), xp.astype(self.time == 0, weights.dtype)
        blocks = [forms[..., current, current], forms[..., previous, previous], self.latent_identity[:, None]]
        block_weights = xp.concat([weights, next_weights, is_first[..., None]], axis=2)
        diagonal = block_weights @ flatten_matrices(xp.concat(blocks, axis=1))
        lower = weights[:, 1:] @ flatten_matrices(forms[..., current, previous])
        weighted_exogenous = flatten_matrices(weights[..., None] * self.exogenous[:, :, None])
        shifts = weighted_exogenous @ -forms[..., :m, m:].reshape(len(forms), -1, 2 * n)
        shift = shifts[..., n:] + xp.roll(shifts[..., :n], -1, axis=1)
        diagonal, lower = (array.reshape(*array.shape[:2], n, n) for array in (diagonal, lower))
        return LatentPrior(diagonal, lower, shift, step_mask=self.exogenous[..., 0])

    def infer(self, chain: MarkovChain, emission: LatentEmission, previous: Any) -> StatePosterior:
        """Update q(x) given the previous q(z), and then q(z) given q(x)."""
        n, (whitening, log_normaliser) = self.latent_count, emission.dynamics.compute_whitening()
        forms, has_predecessor = whitening.mT @ whitening, self.time > 0
        prior = self._build_latent_prior(forms, self._gather_weights(previous.probability))
        latents, readout_terms = self.readout.smooth(
            prior, emission.loadings, emission.noise, previous.latents
        )

        # E[log p(x[t] | x[t-1], state)], where the log(2π) and the n / 2 of the entropy are included.
        rows, (mean, cov, cross, _) = self._build_rows(latents.mean), latents
        densities = compute_log_densities(
            rows, has_predecessor, whitening, log_normaliser + n * (1 + LOG_2PI) / 2
        )
        traces = flatten_matrices(cov[:, 1:]) @ flatten_matrices(forms[..., -n:, -n:] / 2).mT
        traces += flatten_matrices(cross) @ flatten_matrices(forms[..., -n:, -2 * n : -n]).mT
        traces += (
            flatten_matrices(cov[:, :-1]) @ flatten_matrices(forms[..., -2 * n : -n, -2 * n : -n] / 2).mT
        )
        densities[:, 1:] -= traces * has_predecessor[:, 1:, None]
        xp = get_namespace(mean)
        squares = xp.einsum("mti,mti->mt", mean, mean) + xp.einsum("mtii->mt", cov)
        initial_terms = ((n - squares) * prior.step_mask * ~has_predecessor).sum(axis=1) / 2
        posterior = self.smooth_states(chain, self.pad_steps(densities), readout_terms + initial_terms)
        return posterior._replace(latents=latents)

    def make_one_state_posterior(self, latents: LatentPosterior) -> StatePosterior:
        return StatePosterior(self.is_valid[..., None].astype(float), latents=latents)

    def initialize_posterior(self, chain: MarkovChain, emission: LatentEmission) -> StatePosterior:
        """Return a q(z) from the one-step predictive densities of a Kalman filter for each state.

        q(x) adapts to q(z), so sweeps seldom move a boundary far. These densities integrate x out instead.
        """
        n, has_predecessor, pooled = self.latent_count, self.time[0] > 0, emission.pool_dynamics()
        posterior = self.make_one_state_posterior(
            LatentPosterior.from_mean(np.zeros((len(has_predecessor), n)))
        )
        if isinstance(self.readout, PoissonReadout):  # its factors depend on the latents
            bound = -np.inf
            for _ in range(self.max_sweeps):
                posterior, previous_bound = self.infer(ONE_STATE, pooled, posterior), bound
                if (
                    not (bound := posterior.log_likelihood)
                    > previous_bound + _POOLED_TOLERANCE * self.sample_size
                ):
                    break
        if chain.initial.shape[1] == 1:
            return self.make_one_state_posterior(posterior.latents)
        J, h = self.readout.build_evidence(emission.loadings, emission.noise, posterior.latents)
        evidence, densities = Evidence.from_information(J, h, np.array([h.shape[1]])), []
        W, is_coupled = evidence.W[..., :n], np.roll(has_predecessor, -1)[:, None, None]
        for weights, covariance in zip(emission.weights[0], emission.covariance[0], strict=True):
            drift = np.roll(self.exogenous @ weights[:, :-n].T, -1, axis=1) * is_coupled[..., 0]
            A, Q = is_coupled * weights[:, -n:], np.where(is_coupled, covariance, np.eye(n))
            latent_chain = GaussianChain(A, Q, drift, np.zeros((1, n)), np.eye(n))
            filtered = infer_states(latent_chain, evidence, smooth=False, innovations=True)
            # With the filtered covariance V, I − W V Wᵀ is the precision of the innovation.
            log_det = np.linalg.slogdet(np.eye(n) - W @ filtered.cov[filtered.cov_index[0]] @ W.mT)[1]
            squares = np.vecdot(filtered.innovation[0], filtered.innovation[0])
            densities.append((np.maximum(log_det, _MIN_LOG_DET * n) - squares) * has_predecessor / 2)
        probability = self.smooth_states(chain, self.pad_steps(np.stack(densities, axis=1)[None])).probability
        return StatePosterior(probability, latents=posterior.latents)

    def update_dynamics(self, posterior: StatePosterior) -> GaussianEmission:
        n, weights, latents = (
            self.latent_count,
            self._gather_weights(posterior.probability),
            posterior.latents,
        )
        moments = sum_weighted_moments(self._build_rows(latents.mean), self.time > 0, weights)
        previous, cross, current = (
            (weights[:, 1:].mT @ flatten_matrices(cov)).reshape(*moments.shape[:2], n, n)
            for cov in (latents.cov[:, :-1], latents.cross, latents.cov[:, 1:])
        )
        concat = get_namespace(moments).concat
        blocks = [concat([previous, cross.mT], axis=3), concat([cross, current], axis=3)]
        moments[..., -2 * n :, -2 * n :] += concat(blocks, axis=2)
        return self.prior.solve(moments)

    def update(self, emission: LatentEmission, posterior: StatePosterior) -> LatentEmission:
        readout_parameters = self.readout.update(emission.loadings, posterior.latents)
        return LatentEmission(*self.update_dynamics(posterior), *readout_parameters)

    def compute_log_prior(self, emission: LatentEmission, state_mask: Array) -> Array:
        readout_term = self.readout.compute_log_prior(emission.loadings, emission.noise)
        return self.prior.compute_log_density(emission.dynamics, state_mask) + readout_term

    def predict(self, emission: LatentEmission, posterior: StatePosterior) -> np.ndarray:
        return self.pad_steps(self.readout.predict(emission.loadings, posterior.latents))
