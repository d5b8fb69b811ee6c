"""How a switching LDS observes its continuous latents: through Gaussian noise, or as Poisson counts.

A readout holds the signal of all trials as one sequence, (model, step, channel). Its `loadings` are (model,
channel, 1 + latent), with the offset first.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy  # which imports a submodule when it is first used

from workbench.core.backend import Array, get_namespace
from workbench.inference.array_trees import map_arrays
from workbench.inference.dense import make_identity, solve_linear
from workbench.inference.newton import search_step_sizes
from workbench.inference.trials import compute_outer_rows
from workbench.inference.tridiagonal import solve_tridiagonal
from workbench.switching.batching import flatten_matrices
from workbench.switching.poisson import (
    RatePrior,
    SpikeCounts,
    compute_expected_rates,
    exponentiate_in_place,
)
from workbench.switching.regression import LOG_2PI

_RIDGE_PENALTY = 1e-3
_MIN_NOISE, _MIN_INITIAL_NOISE = 1e-3, 0.1  # relative to a channel's step-to-step variance
_MAX_LOG_RATE_INCREASE = 8.0  # in one update of q(x)
_INITIAL_VARIANCE = 1e-6
_ROUNDING_TOLERANCE = 1e-12  # of a sum of rates, relative to it
_INITIAL_NEWTON_STEPS = 5
_COMPONENT_LAGS = 1, 2, 3
_SMOOTHING_STEPS = 0.7, 10.0  # the range of the SD of the kernel that smooths counts for the first latents


class LatentPosterior(NamedTuple):
    """The posterior over the continuous latents at every step."""

    mean: Array  # (model, step, latent)
    cov: Array  # (model, step, latent, latent)
    cross: Array  # (model, step - 1, latent, latent): Cov(x[t+1], x[t])
    log_determinant: Array  # (model,): of the precision, or an upper bound on that

    @classmethod
    def from_mean(cls, mean: np.ndarray) -> Self:
        """Return a posterior that is concentrated at `mean` (step, latent)."""
        cov = np.tile(_INITIAL_VARIANCE * np.eye(mean.shape[1]), (1, len(mean), 1, 1))
        return cls(mean[None], cov, 0 * cov[:, 1:], np.array([-mean.size * np.log(_INITIAL_VARIANCE)]))

    @property
    def regressors(self) -> Array:
        xp = get_namespace(self.mean)
        return xp.concat([xp.ones_like(self.mean[..., :1]), self.mean], axis=2)


def _multiply_vectors(matrices: Array, vectors: Array) -> Array:
    return get_namespace(vectors).einsum("mtij,mtj->mti", matrices, vectors)


def _dot_models(a: Array, b: Array) -> Array:
    """Return the inner product of each model's values."""
    return (a.reshape(len(a), 1, -1) @ b.reshape(len(b), -1, 1))[:, 0, 0]


class LatentPrior(NamedTuple):
    """exp E[log p(x | z)], as exp(shiftᵀx − ½ xᵀΛx) with a block-tridiagonal Λ."""

    diagonal: Array  # (model, step, latent, latent)
    lower: Array  # (model, step - 1, latent, latent): block (t + 1, t)
    shift: Array  # (model, step, latent)
    step_mask: Array  # (model, step): 0 on the padding of a batch

    def compute_gradient(self, x: Array) -> Array:
        gradient = self.shift - _multiply_vectors(self.diagonal, x)
        gradient[:, 1:] -= _multiply_vectors(self.lower, x[:, :-1])
        gradient[:, :-1] -= _multiply_vectors(self.lower.mT, x[:, 1:])
        return gradient


def _compute_dynamic_components(values: np.ndarray, count: int) -> LatentPosterior:
    """Return the projections of the centred `values` that covary most with the past, whitened.

    Unlike principal components, they ignore white noise.
    """
    lagged = np.hstack([values[lag:].T @ values[:-lag] for lag in _COMPONENT_LAGS])
    components = values @ np.linalg.eigh(lagged @ lagged.T)[1][:, -count:]
    variances, vectors = np.linalg.eigh(components.T @ components / len(values))
    mean = components @ (vectors / np.sqrt(np.maximum(variances, 1e-6 * variances[-1] + 1e-12)))[:, ::-1]
    return LatentPosterior.from_mean(mean)


def _sum_outer_products(precisions: Array, C: Array) -> Array:
    """Return Cᵀ diag(precisions) C at each step."""
    return (precisions @ compute_outer_rows(C)).reshape(*precisions.shape[:2], C.shape[2], C.shape[2])


class GaussianReadout(NamedTuple):
    """y[t] ~ N(loadings @ [1, x[t]], diag(noise))"""

    y: Array  # 0 where missing
    is_observed: Array  # as floats
    value_counts: Array  # (model, channel)
    sums: Array  # (model, channel)
    squares: Array  # (model, channel)
    step_variance: Array  # (model, channel)

    @classmethod
    def from_signal(cls, y: np.ndarray) -> Self:
        is_observed, y = 1.0 - np.isnan(y[None]), np.nan_to_num(y[None])
        step_variance = np.maximum(np.sum(np.diff(y, axis=1) ** 2, axis=1) / y.shape[1], 1e-6)
        value_counts, sums, squares = (x.sum(axis=1) for x in (is_observed, y, y**2))
        return cls(y, is_observed, value_counts, sums, squares, step_variance)

    def estimate_latents(self, count: int) -> LatentPosterior:
        return _compute_dynamic_components(self.y[0], count)

    def initialize(self, latents: LatentPosterior) -> tuple[Array, Array]:
        loadings, noise = self.update(None, latents)
        # The components absorb noise, and EM is slow to raise a variance that starts near 0.
        return loadings, np.maximum(noise, _MIN_INITIAL_NOISE * self.step_variance)

    def build_evidence(self, loadings: Array, noise: Array, latents: LatentPosterior) -> tuple[Array, Array]:
        """Return J and h of the observations' factors exp(hᵀx − ½ xᵀJx), which do not depend on `latents`."""
        C, weighted = loadings[..., 1:], loadings[..., 1:] / noise[..., None]
        h = self.y @ weighted - self.is_observed @ (loadings[..., :1] * weighted)
        return _sum_outer_products(self.is_observed, C / noise[..., None] ** 0.5), h

    def smooth(
        self, prior: LatentPrior, loadings: Array, noise: Array, previous: LatentPosterior
    ) -> tuple[LatentPosterior, Array]:
        """Return q(x), and E[log p(y | x)] − ½ log det(precision) under it."""
        J, h = self.build_evidence(loadings, noise, previous)
        mean, cov, cross, log_determinant = solve_tridiagonal(
            prior.diagonal + J, prior.lower, prior.shift + h
        )
        d, log_noise = loadings[..., 0], get_namespace(noise).log(noise)
        squares = self.squares - 2 * d * self.sums + d**2 * self.value_counts
        constant = (squares / noise + self.value_counts * (LOG_2PI + log_noise)).sum(axis=1)
        quadratic = _dot_models(_multiply_vectors(J, mean) - 2 * h, mean) + _dot_models(J, cov)
        return LatentPosterior(mean, cov, cross, log_determinant), -(
            constant + quadratic + log_determinant
        ) / 2

    def update(self, loadings: Array, latents: LatentPosterior) -> tuple[Array, Array]:
        xp, x = get_namespace(self.y), latents.regressors
        cross_moments, shape = self.y.mT @ x, (*self.sums.shape, x.shape[2], x.shape[2])
        moments = (self.is_observed.mT @ compute_outer_rows(x)).reshape(shape)
        moments[..., 1:, 1:] += (self.is_observed.mT @ flatten_matrices(latents.cov)).reshape(
            moments[..., 1:, 1:].shape
        )
        loadings = solve_linear(moments + _RIDGE_PENALTY * make_identity(x), cross_moments[..., None])[..., 0]
        noise = (self.squares - (loadings * cross_moments).sum(axis=2)) / self.value_counts.clip(min=1)
        return loadings, xp.maximum(noise, _MIN_NOISE * self.step_variance)

    def compute_log_prior(self, loadings: Array, noise: Array) -> Array:
        return -_RIDGE_PENALTY * ((loadings**2).sum(axis=2) / noise).sum(axis=1) / 2

    def predict(self, loadings: Array, latents: LatentPosterior) -> Array:
        return latents.regressors @ loadings.mT


class PoissonReadout(NamedTuple):
    """y[t] ~ Poisson(exp(loadings @ [1, x[t]])). Its `noise` is empty."""

    counts: SpikeCounts
    prior: RatePrior
    log_constant: Array  # (model,)

    def estimate_latents(self, count: int) -> LatentPosterior:
        (y, is_observed), mean_counts = self.counts, self.prior.mean_counts
        sd = np.clip(0.5 / mean_counts.mean(), *_SMOOTHING_STEPS)
        roots = np.sqrt(scipy.ndimage.gaussian_filter1d(np.where(is_observed, y, mean_counts)[0], sd, axis=0))
        return _compute_dynamic_components(roots - roots.mean(axis=0), count)

    def initialize(self, latents: LatentPosterior) -> tuple[Array, Array]:
        loadings = np.log(self.prior.mean_counts)[..., None] * np.eye(1, 1 + latents.mean.shape[2])
        for _ in range(_INITIAL_NEWTON_STEPS):
            loadings, noise = self.update(loadings, latents)
        return loadings, noise

    def build_evidence(self, loadings: Array, noise: Array, latents: LatentPosterior) -> tuple[Array, Array]:
        """Return J and h of factors exp(hᵀx − ½ xᵀJx) that approximate the likelihood around `latents`."""
        C, rates = loadings[..., 1:], self.counts.compute_rates(loadings, latents.regressors, latents.cov)
        J = _sum_outer_products(rates, C)
        return J, _multiply_vectors(J, latents.mean) + (self.counts.y - rates) @ C

    def smooth(
        self, prior: LatentPrior, loadings: Array, noise: Array, previous: LatentPosterior
    ) -> tuple[LatentPosterior, Array]:
        """Return q(x) after one backtracked natural-gradient step, and the same terms of the ELBO.

        The step leads to the Gaussian whose sites match the expected counts (Khan and Lin 2017). The ELBO is
        concave in the mean and the covariance, so a partial step interpolates both. It interpolates the
        entropy too, which gives a lower bound on it, and so the ELBO never falls.
        """
        xp, C, x = get_namespace(loadings), loadings[..., 1:], previous.regressors
        rates, drive = self.counts.compute_rates(loadings, x, previous.cov), self.counts.y @ loadings
        J = _sum_outer_products(rates, C)
        # The gradient of the ELBO's terms that are quadratic in the mean, and that of the whole ELBO.
        quadratic_gradient = prior.compute_gradient(previous.mean) + drive[..., 1:]
        gradient = quadratic_gradient - rates @ C
        step, *target = solve_tridiagonal(prior.diagonal + J, prior.lower, gradient)
        change = LatentPosterior(step, *(new - old for new, old in zip(target, previous[1:], strict=True)))
        change.cov[:] *= prior.step_mask[..., None, None]
        log_rate_change = step @ C.mT
        log_rate_change += flatten_matrices(change.cov) @ (compute_outer_rows(C).mT / 2)
        slope = _dot_models(quadratic_gradient, step) - _dot_models(prior.lower, change.cross)
        slope -= (_dot_models(prior.diagonal, change.cov) + change.log_determinant) / 2
        curvature = _dot_models(gradient - _multiply_vectors(J, step), step)
        max_sizes = 1 / (xp.max(log_rate_change, axis=(1, 2)) / _MAX_LOG_RATE_INCREASE).clip(min=1)

        def evaluate(fractions: Array) -> tuple[Array, tuple[Array, Array]]:
            sizes = fractions * max_sizes
            total = _dot_models(rates, exponentiate_in_place(sizes[:, None, None] * log_rate_change))
            return sizes * slope - sizes**2 * curvature / 2 - total, (sizes, total)

        sizes, total = search_step_sizes(evaluate, -(1 + _ROUNDING_TOLERANCE) * xp.sum(rates, axis=(1, 2)))[1]
        latents = map_arrays(
            lambda old, d: old + sizes.reshape(-1, *[1] * (d.ndim - 1)) * d, previous, change
        )
        linear_terms = self.log_constant + _dot_models(drive, latents.regressors)
        return latents, linear_terms - total - latents.log_determinant / 2

    def update(self, loadings: Array, latents: LatentPosterior) -> tuple[Array, Array]:
        x = latents.regressors
        return self.counts.run_newton_step(self.prior, loadings, x, x[..., :1], latents.cov), loadings[
            :, :0, 0
        ]

    def compute_log_prior(self, loadings: Array, noise: Array) -> Array:
        return self.prior.compute_log_density(loadings[:, None])[:, 0]

    def predict(self, loadings: Array, latents: LatentPosterior) -> Array:
        return compute_expected_rates(loadings, latents.regressors, latents.cov)
