"""Subspace identification by canonical correlation between the past and the future (Larimore 1990).

The predictor x is the combination of past steps that best predicts future steps. In innovation form,

    x[t+1] = F x[t] + K e[t] + B u[t],   y[t] = H x[t] + e[t] + D u[t]

The model's state is (x, e), so R stays diagonal although the innovations e are correlated.
"""

import numpy as np
from scipy.linalg import block_diag

from workbench.evaluation.autoregression import compute_channel_means, compute_window_moments
from workbench.kalman.autoregressive import RELATIVE_NOISE
from workbench.kalman.model import StateSpace
from workbench.kalman.sequences import Sequences

_RIDGE = 1e-11  # it only keeps collinear channels solvable
_PREDICTOR_NOISE = 1e-3  # of their residual covariance; with none, the filter's covariances never converge


def _regress(moments: np.ndarray, targets: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Return the least-squares coefficients. `targets` and `regressors` are linear maps of a window."""
    cross = moments @ regressors.T
    return np.linalg.solve(regressors @ cross + _RIDGE * np.eye(len(regressors)), (targets @ cross).T).T


def _whiten(moments: np.ndarray, variables: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(variables @ moments @ variables.T)
    return (vectors / np.sqrt(np.maximum(values, 0) + _RIDGE)).T


class CanonicalAnalysis:
    """The canonical variates of `lag_count` past steps of z-scored data, from which any size is built."""

    def __init__(self, data: Sequences, lag_count: int) -> None:
        p, m = data.y.shape[2], data.u.shape[2]
        signal = np.concatenate([data.y, data.u], axis=2) if m else data.y
        if m:
            signal[np.isnan(data.y).all(axis=2)] = np.nan
        self._mean = compute_channel_means(signal)
        self._moments = moments = compute_window_moments(signal, self._mean, 2 * lag_count)
        # Each variable is a linear map of the flattened window.
        steps = np.eye(len(moments)).reshape(2 * lag_count, p + m, -1)
        self._y, self._u = steps[lag_count, :p], steps[lag_count, p:]
        past, next_past, future, future_u = (
            block.reshape(-1, len(moments))
            for block in (
                steps[:lag_count],
                steps[1 : lag_count + 1],
                steps[lag_count:, :p],
                steps[lag_count:, p:],
            )
        )
        past_residual, future_residual = (
            v - _regress(moments, v, future_u) @ future_u for v in (past, future)
        )
        past_whitener, future_whitener = _whiten(moments, past_residual), _whiten(moments, future_residual)
        correlation = future_whitener @ future_residual @ moments @ past_residual.T @ past_whitener.T
        weights = np.linalg.svd(correlation, full_matrices=False)[2] @ past_whitener
        # A sign convention, so that the states do not flip between machines.
        weights *= np.where(weights @ np.cos(np.arange(len(past))) < 0, -1, 1)[:, None]
        self._x, self._next_x = weights @ past, weights @ next_past

    def build_model(self, predictor_count: int) -> StateSpace:
        """Return the model with `predictor_count` predictors, and one innovation state for each channel."""
        n, p, moments = predictor_count, len(self._y), self._moments
        x, u = self._x[:n], self._u
        emission = _regress(moments, self._y, np.vstack([x, u]))
        innovation = self._y - emission @ np.vstack([x, u])
        dynamics = _regress(moments, self._next_x[:n], np.vstack([x, innovation, u]))
        residual = self._next_x[:n] - dynamics @ np.vstack([x, innovation, u])

        def compute_covariance(variables: np.ndarray) -> np.ndarray:
            values, vectors = np.linalg.eigh(variables @ moments @ variables.T)
            return (vectors * np.maximum(values, _RIDGE)) @ vectors.T

        innovation_cov = compute_covariance(innovation)
        transition = np.vstack([dynamics, np.zeros((p, dynamics.shape[1]))])
        B, D, input_mean = transition[:, n + p :], emission[:, n:], self._mean[p:]
        return StateSpace(
            A=transition[:, : n + p], B=B if len(u) else None, b=-B @ input_mean,
            Q=block_diag(_PREDICTOR_NOISE * compute_covariance(residual), innovation_cov),
            P0=block_diag(compute_covariance(x), innovation_cov),
            C=np.hstack([emission[:, :n], np.eye(p)]), D=D if len(u) else None,
            d=self._mean[:p] - D @ input_mean, R=RELATIVE_NOISE * innovation_cov.diagonal(),
        )  # fmt: skip
