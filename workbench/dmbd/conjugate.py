"""Conjugate posteriors: linear regression with unknown noise, and Dirichlet rows.

    outputs = M inputs + N(0, Λ⁻¹),   M | Λ ~ matrix normal,   Λ ~ Wishart

The emissions, the dynamics (normal-gamma, if the noise is diagonal) and the initial state
(normal-inverse-Wishart, with a constant input) are such regressions. Each output uses only its allowed
inputs, so a masked coefficient has mean 0 and variance 0. Arrays may have any leading batch axes.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from workbench.core.backend import Array, get_namespace
from workbench.inference.dense import invert_cholesky, invert_positive_definite, make_identity


class RegressionPrior(NamedTuple):
    """M has mean 0. The noise has `variance`, with one more degree of freedom than its block has outputs."""

    ridge_penalty: float  # the ridge penalty on each coefficient, in samples
    variance: float


class RegressionDesign(NamedTuple):
    """The zeros of a regression. Outputs in one group have the same allowed inputs."""

    input_mask: Array  # (..., group, input, input): 1 where both inputs are allowed
    membership: Array  # (group, output): one-hot
    noise_mask: Array  # (output, output): 1 within each block of correlated noise; 0 for a padding output
    prior_dof: Array  # (output,)
    index_in_block: Array  # (output,)

    @classmethod
    def from_masks(
        cls, allowed_inputs: np.ndarray, output_group: np.ndarray, noise_block: np.ndarray
    ) -> "RegressionDesign":
        """`allowed_inputs` is (..., group, input). The others give each output's group and noise block."""
        noise_mask = noise_block[:, None] == noise_block
        arrays = (
            allowed_inputs[..., None] * allowed_inputs[..., None, :],
            np.arange(allowed_inputs.shape[-2])[:, None] == output_group,
            noise_mask,
            noise_mask.sum(axis=1) + 1,
            np.tril(noise_mask, -1).sum(axis=1),
        )
        return cls(*(array.astype(float) for array in arrays))


class RegressionPosterior(NamedTuple):
    """E log p(out | in) = normaliser − ½ |out − mean in|²_precision − ½ inᵀ uncertainty in."""

    mean: Array  # (..., output, input)
    precision: Array  # (..., output, output)
    coefficient_uncertainty: Array  # (..., input, input)
    log_normaliser: Array  # (...)
    kl_divergence: Array  # (...): from the prior

    def to_quadratic_form(self) -> Array:
        """Return G, such that E log p = normaliser − ½ sᵀ G s with s = (inputs, outputs)."""
        xp, cross_term = get_namespace(self.mean), -self.precision @ self.mean
        top = xp.concat([self.coefficient_uncertainty - self.mean.mT @ cross_term, cross_term.mT], axis=-1)
        return xp.concat([top, xp.concat([cross_term, self.precision], axis=-1)], axis=-2)


def _get_special_functions(array: Array) -> Any:
    if get_namespace(array) is np:
        return scipy.special
    import torch

    return torch.special


def _get_diagonal(matrices: Array) -> Array:
    return matrices.diagonal(0, -2, -1)


def fit_regression(
    gram: Array,
    sample_count: Array,
    design: RegressionDesign,
    prior: RegressionPrior,
    added_variance: float = 0.0,
) -> RegressionPosterior:
    """Return the posterior given `gram` = Σ s sᵀ, with `added_variance` of noise on each output."""
    xp, special = get_namespace(gram), _get_special_functions(gram)
    input_mask, membership, noise_mask, prior_dof, index_in_block = design
    q, is_output, group_size = input_mask.shape[-1], _get_diagonal(noise_mask) > 0, membership.sum(axis=-1)
    n = sample_count[..., None] * is_output
    input_gram, cross_gram, output_gram = gram[..., None, :q, :q], gram[..., q:, :q], gram[..., q:, q:]

    column_covariance, column_log_det = invert_positive_definite(
        input_gram * input_mask + prior.ridge_penalty * make_identity(input_gram)
    )
    column_covariance *= input_mask
    mean = (membership[..., None] * (cross_gram[..., None, :, :] @ column_covariance)).sum(axis=-3)
    uncertainty = (group_size[..., None, None] * column_covariance).sum(axis=-3)

    prior_scale, dof = prior_dof * prior.variance, prior_dof + n
    scale = noise_mask * (output_gram - mean @ cross_gram.mT)
    scale += (prior_scale + added_variance * n)[..., None] * make_identity(scale)
    inverse_factor, scale_log_det = invert_cholesky(scale)
    precision = dof[..., None] * (inverse_factor.mT @ inverse_factor)
    half_dof, precision_diagonal = (dof - index_in_block) / 2, _get_diagonal(precision)
    digamma = xp.where(is_output, special.digamma(half_dof), xp.log(half_dof))  # padding has known noise
    log_normaliser = (digamma - math.log(math.pi) - added_variance * precision_diagonal).sum(axis=-1)

    column_kl = column_log_det - q * math.log(prior.ridge_penalty) - _get_diagonal(input_mask).sum(axis=-1)
    coefficient_kl = (group_size * column_kl).sum(axis=-1) + prior.ridge_penalty * (
        _get_diagonal(uncertainty).sum(axis=-1) + (mean * (precision @ mean)).sum(axis=(-2, -1))
    )
    noise_kl = (
        prior_scale * precision_diagonal
        - prior_dof * xp.log(prior_scale * _get_diagonal(inverse_factor) ** 2)
        + (n * digamma - dof)
        + 2 * (special.gammaln((prior_dof - index_in_block) / 2) - special.gammaln(half_dof))
    )
    kl_divergence = (coefficient_kl + noise_kl.sum(axis=-1)) / 2
    return RegressionPosterior(
        mean, precision, uncertainty, (log_normaliser - scale_log_det) / 2, kl_divergence
    )


class DirichletPosterior(NamedTuple):
    mean: Array  # (..., category)
    expected_log: Array  # E log p, and −∞ where forbidden
    kl_divergence: Array  # (...)


def fit_dirichlet(counts: Array, prior: Array) -> DirichletPosterior:
    """Return the posterior of each row. Entries whose `prior` is 0 are forbidden."""
    xp, special, allowed = get_namespace(counts), _get_special_functions(counts), prior > 0
    counts, safe_prior = counts * allowed, prior + ~allowed
    concentration, total = counts + safe_prior, (counts + prior).sum(axis=-1)
    expected_log = special.digamma(concentration) - special.digamma(total)[..., None]
    entry_kl = special.gammaln(safe_prior) - special.gammaln(concentration) + counts * expected_log
    kl_divergence = special.gammaln(total) - special.gammaln(prior.sum(axis=-1)) + entry_kl.sum(axis=-1)
    return DirichletPosterior(
        (counts + prior) / total[..., None], xp.where(allowed, expected_log, -math.inf), kl_divergence
    )
