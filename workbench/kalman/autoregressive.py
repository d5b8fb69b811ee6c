"""Tuned AR and VAR baselines, and the structure with shared latents and autoregressive noise per channel."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from workbench.evaluation.autoregression import (
    Autoregression,
    LagMoments,
    compute_channel_means,
    compute_window_moments,
    iterate_windows,
)
from workbench.kalman.memory import map_within_memory
from workbench.kalman.model import StateSpace
from workbench.kalman.sequences import Sequences
from workbench.kalman.validation import CrossValidation, search_path

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
PENALTIES = (1e-12, 1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
MAX_VAR_REGRESSORS = 1024
RELATIVE_NOISE = 1e-6  # R as a fraction of the innovation variance, where the states carry the innovations


class AutoregressionOptions(NamedTuple):
    """The channels' first `latent_count` principal components follow a VAR, and each channel's rest an AR.

    No latents is a plain AR, and one latent per channel is a plain VAR.
    """

    order: int
    penalty: float
    latent_count: int = 0
    pooling: float = 0.0

    def fit(self, y: np.ndarray) -> Autoregression:
        if self.latent_count in (0, y.shape[2]):
            moments = LagMoments.from_signal(y, self.order, per_channel=not self.latent_count)
            return moments.solve(self.penalty, self.pooling)
        mean, p = compute_channel_means(y), y.shape[2]
        axes = eigh(compute_window_moments(y, mean, 1), subset_by_index=(p - self.latent_count, p - 1))[1]
        latents = np.nan_to_num(y - mean) @ axes
        latents[np.isnan(y).all(axis=2)] = np.nan
        shared, private = self.fit(latents), self._replace(latent_count=0).fit(y - latents @ axes.T)
        complement = np.eye(p) - axes @ axes.T
        return Autoregression(
            mean, axes @ shared.coefficients @ axes.T + complement * private.coefficients[:, None]
        )


def tune_autoregression(
    validation: CrossValidation,
    *,
    per_channel: bool,
    orders: list[int] | None = None,
    max_order: int = ORDERS[-1],
    pooling: float = 0.0,
) -> AutoregressionOptions:
    """Return the order and ridge penalty of the AR or VAR with the least cross-validated error."""
    if not per_channel:
        max_order = min(max_order, MAX_VAR_REGRESSORS // validation.channel_count)

    @lru_cache(maxsize=1)
    def compute_moments(order: int) -> list[LagMoments]:
        signals = [fold.training.y for fold in validation.folds]
        compute = partial(LagMoments.from_signal, order=order, per_channel=per_channel)
        return map_within_memory(compute, signals, signals[0].size)

    def compute_error(order: int, penalty: float) -> float:
        errors, key = validation.autoregression_errors, (per_channel, order, penalty, pooling)
        if key not in errors:
            errors[key] = validation.compute_error(m.solve(penalty, pooling) for m in compute_moments(order))
        return errors[key]

    def tune_penalty(order: int) -> float:
        return search_path(PENALTIES, partial(compute_error, order))

    orders = orders or [
        order for order in ORDERS if order <= max(1, min(max_order, validation.block_length // 3))
    ]
    order = search_path(orders, lambda order: compute_error(order, tune_penalty(order)))
    return AutoregressionOptions(
        order, tune_penalty(order), 0 if per_channel else validation.channel_count, pooling
    )


def _estimate_innovation_covariance(autoregression: Autoregression, data: Sequences) -> np.ndarray:
    """Return the covariance of the one-step errors, with correlations shrunk where steps are few."""
    p = data.y.shape[2]
    scatter, counts = np.zeros((p, p)), np.zeros(p)
    for windows in iterate_windows(data.y, data.mask.is_valid, autoregression.order + 1):
        windows = windows - autoregression.mean
        is_complete = ~np.isnan(windows).any(axis=1)
        windows = np.nan_to_num(windows)
        errors = is_complete * (windows[:, -1] - autoregression.predict_next(windows[:, :-1]))
        scatter += errors.T @ errors
        counts += is_complete.sum(axis=0)
    covariance = scatter / np.sqrt(np.outer(*[np.maximum(counts, 1)] * 2))
    # A channel with no error estimate, because it is constant or missing, keeps its unit variance.
    variances = np.where(covariance.diagonal() > 0, np.maximum(covariance.diagonal(), 1e-12), 1)
    shrinkage = p / (p + counts.mean())
    return (1 - shrinkage) * (covariance - np.diag(covariance.diagonal())) + np.diag(variances)


def fit_autoregressive_model(data: Sequences, options: AutoregressionOptions) -> StateSpace:
    """Return the companion form, whose states are the channels' latest values. Inputs have no effect."""
    autoregression, p = options.fit(data.y), data.y.shape[2]
    n, innovation_cov = p * options.order, _estimate_innovation_covariance(autoregression, data)
    A, Q = np.eye(n, k=-p), np.zeros((n, n))
    coefficients = autoregression.coefficients[::-1]
    A[:p] = np.hstack([np.diag(c) if c.ndim == 1 else c.T for c in coefficients])
    Q[:p, :p] = innovation_cov
    newest_first = np.arange(n).reshape(-1, p)[::-1].ravel()
    P0 = compute_window_moments(data.y, autoregression.mean, options.order)[
        np.ix_(newest_first, newest_first)
    ]
    P0 += np.diag(np.tile(innovation_cov.diagonal(), options.order)) * n / (n + data.count_transitions())
    B, D = (np.zeros((size, data.u.shape[2])) if data.u.shape[2] else None for size in (n, p))
    return StateSpace(
        A=A, B=B, b=np.zeros(n), Q=Q, P0=P0,
        C=np.eye(p, n), D=D, d=autoregression.mean, R=RELATIVE_NOISE * innovation_cov.diagonal(),
    )  # fmt: skip
