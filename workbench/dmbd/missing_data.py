"""Marginalisation of single missing features.

Given its role, a part's missing features m are Gaussian with precision G[m, m], where the expected
log-likelihood is −½ vᵀ G v + linear_termᵀ v. The dense products set them to 0, and `Marginalizer` corrects
that. The compiled kernel visits only the incomplete rows; on a GPU, every row is processed, with masks.
"""

import math

import numpy as np
from numba import njit

from workbench.core.backend import Array, get_namespace
from workbench.core.compilation import jit
from workbench.inference.dense import invert_positive_definite, make_identity
from workbench.inference.simd import as_writeable_contiguous


@njit(inline="always")
def _find_missing_columns(missing: np.ndarray, first_column: int, columns: np.ndarray) -> int:
    missing_count = 0
    for feature in range(len(missing)):
        if missing[feature]:
            columns[missing_count] = first_column + feature
            missing_count += 1
    return missing_count


@njit(inline="always")
def _invert_missing_block(
    G: np.ndarray, columns: np.ndarray, missing_count: int, cov: np.ndarray, log_det: np.ndarray
) -> None:
    """Compute the covariance of the missing features under each role, by Gauss-Jordan elimination."""
    for k in range(G.shape[2]):
        log_det[k] = 0.0
        for i in range(missing_count):
            for j in range(missing_count):
                cov[i, j, k] = G[columns[i], columns[j], k]
        for p in range(missing_count):
            pivot, cov[p, p, k] = cov[p, p, k], 1.0
            log_det[k] -= np.log(pivot / (2 * np.pi))
            for j in range(missing_count):
                cov[p, j, k] /= pivot
            for i in range(missing_count):
                if i != p:
                    factor, cov[i, p, k] = cov[i, p, k], 0.0
                    for j in range(missing_count):
                        cov[i, j, k] -= factor * cov[p, j, k]


@jit(error_model="numpy")
def _marginalize_rows(
    values: np.ndarray,
    missing: np.ndarray,
    rows: np.ndarray,
    G: np.ndarray,
    linear_term: np.ndarray,
    role_values: np.ndarray,
    sums: np.ndarray,
    gram: np.ndarray,
) -> float:
    """Integrate the missing features out of log-likelihoods, or add their expectations to statistics.

    With `sums` empty, `role_values` (step, part, role) holds log-likelihoods to correct. Otherwise it holds
    probabilities; `sums` (step, value, role) and `gram` (value, value, role) are corrected, and the
    missing features' entropy is returned. `rows` are (step, part), with equal patterns together.
    """
    value_count, feature_count, role_count = values.shape[2], missing.shape[2], G.shape[2]
    columns, log_det = np.empty(feature_count, np.int64), np.empty(role_count)
    cov = np.empty((feature_count, feature_count, role_count))
    gradient, imputed = np.empty((value_count, role_count)), np.empty((value_count, role_count))
    missing_count, entropy = 0, 0.0
    for row in range(len(rows)):
        step, part = rows[row, 0], rows[row, 1]
        pattern_changed = row == 0
        for f in range(feature_count):
            pattern_changed |= missing[step, part, f] != missing[rows[row - 1, 0], rows[row - 1, 1], f]
        if pattern_changed:
            missing_count = _find_missing_columns(missing[step, part], value_count - feature_count, columns)
            _invert_missing_block(G, columns, missing_count, cov, log_det)
        for i in range(missing_count):
            for k in range(role_count):
                gradient[i, k], imputed[i, k] = linear_term[step, columns[i], k], 0.0
            for v in range(value_count):
                for k in range(role_count):
                    gradient[i, k] -= G[columns[i], v, k] * values[step, part, v]
        for i in range(missing_count):
            for j in range(missing_count):
                for k in range(role_count):
                    imputed[i, k] += cov[i, j, k] * gradient[j, k]
        for k in range(role_count):
            if not len(sums):
                role_values[step, part, k] += log_det[k] / 2
                for i in range(missing_count):
                    role_values[step, part, k] += gradient[i, k] * imputed[i, k] / 2
                continue
            weight = role_values[step, part, k]
            entropy += weight * (log_det[k] + missing_count) / 2
            for i in range(missing_count):
                weighted_mean = weight * imputed[i, k]
                sums[step, columns[i], k] += weighted_mean
                for v in range(value_count):
                    gram[columns[i], v, k] += weighted_mean * values[step, part, v]
                    gram[v, columns[i], k] += weighted_mean * values[step, part, v]
                for j in range(missing_count):
                    gram[columns[i], columns[j], k] += weighted_mean * imputed[j, k] + weight * cov[i, j, k]
    return entropy


def _find_incomplete_rows(missing: np.ndarray) -> np.ndarray:
    """Return the (step, part) pairs with a missing feature, sorted by pattern to share inverses."""
    flat = missing.reshape(-1, missing.shape[2])
    pattern_hash = flat @ np.sqrt(np.arange(flat.shape[1]) + np.pi)
    rows = np.flatnonzero(pattern_hash)
    return np.column_stack(np.divmod(rows[np.argsort(pattern_hash[rows], kind="stable")], missing.shape[1]))


class Marginalizer:
    """The posterior of the missing features, given each role.

    `values` is (model or 1, step, part, value), `missing` is (model or 1, step, part, feature), `G` is
    (model, value, value, role), and `linear_term` is (model, step, value, role).
    """

    def __init__(self, values: Array, missing: Array, G: Array, linear_term: Array) -> None:
        xp, self._features = get_namespace(values), slice(-missing.shape[-1], None)
        self._values, mask = values, xp.astype(missing[..., None, :], G.dtype)
        pair_mask, feature_rows = (
            mask[..., None] * mask[..., None, :],
            xp.moveaxis(G[:, self._features], 3, 1),
        )
        precision = feature_rows[:, None, None, :, :, self._features]  # (model, step, part, role, ·, ·)
        cov, log_det = invert_positive_definite(
            pair_mask * precision + (1 - pair_mask) * make_identity(precision)
        )
        gradient = linear_term[:, :, None, self._features].mT - xp.einsum(
            "mkfv,mspv->mspkf", feature_rows, values
        )
        self._cov, missing_count = pair_mask * cov, mask.sum(axis=-1)
        self._mean = (self._cov * gradient[..., None, :]).sum(axis=-1)
        log_volume = missing_count * math.log(2 * math.pi) - log_det
        self._log_integral = (log_volume + (gradient * self._mean).sum(axis=-1)) / 2
        self._entropy = (log_volume + missing_count) / 2

    def correct_log_likelihood(self, log_likelihood: Array) -> None:
        """Integrate the missing features out of `log_likelihood`, (model, step, part, role)."""
        log_likelihood += self._log_integral

    def correct_moments(self, probability: Array, sums: Array, gram: Array) -> Array:
        """Add the missing features' expectations to `sums` and `gram`. Return each model's entropy."""
        xp, features, weighted_mean = get_namespace(sums), self._features, probability[..., None] * self._mean
        sums[:, :, features] += weighted_mean.sum(axis=2).mT
        cross = xp.einsum("mspkf,mspv->mfvk", weighted_mean, self._values)
        gram[:, features] += cross
        gram[:, :, features] += cross.swapaxes(1, 2)
        second_moment = self._cov + self._mean[..., None] * self._mean[..., None, :]
        gram[:, features, features] += xp.einsum("mspk,mspkfg->mfgk", probability, second_moment)
        return (probability * self._entropy).sum(axis=(1, 2, 3))


class CompiledMarginalizer:
    """A `Marginalizer` for NumPy arrays."""

    def __init__(
        self, values: np.ndarray, missing: np.ndarray, G: np.ndarray, linear_term: np.ndarray
    ) -> None:
        values, missing, G = map(as_writeable_contiguous, (values, missing, G))
        patterns = [(mask, _find_incomplete_rows(mask)) for mask in missing]
        self._arguments = [
            (values[model % len(values)], *patterns[model % len(patterns)], G[model], linear_term[model])
            for model in range(len(G))
        ]

    def correct_log_likelihood(self, log_likelihood: np.ndarray) -> None:
        for arguments, model_log_likelihood in zip(self._arguments, log_likelihood, strict=True):
            _marginalize_rows(*arguments, model_log_likelihood, *np.empty((2, 0, 0, 0)))

    def correct_moments(self, probability: np.ndarray, sums: np.ndarray, gram: np.ndarray) -> np.ndarray:
        models = zip(self._arguments, probability, sums, gram, strict=True)
        return np.array([_marginalize_rows(*arguments, *outputs) for arguments, *outputs in models])
