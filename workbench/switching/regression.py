"""A linear-Gaussian regression for each state: the parameters, their prior, and simulation.

y[t] ~ N(weights[z[t]] @ [1, u[t], y[t-1], ..., y[t-lags]], covariance[z[t]])
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.core.backend import Array, get_namespace
from workbench.core.compilation import jit
from workbench.inference.dense import invert_cholesky, solve_linear
from workbench.switching.kernels import floor_eigenvalues

LOG_2PI = float(np.log(2 * np.pi))


class GaussianEmission(NamedTuple):
    """The parameters. They have a leading model axis during a fit, and none in simulations and spectra."""

    weights: Array  # (..., state, channel, regressor)
    covariance: Array  # (..., state, channel, channel)

    def compute_whitening(self) -> tuple[Array, Array]:
        """Return the maps from [regressors, y] to whitened residuals, and the densities' log normalisers."""
        inverse, log_determinant = invert_cholesky(self.covariance)
        whitening = get_namespace(inverse).concat([-inverse @ self.weights, inverse], axis=-1)
        return whitening, -(log_determinant + inverse.shape[-1] * LOG_2PI) / 2

    def simulate(
        self, paths: np.ndarray, u: np.ndarray, history: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return y for state `paths` (trial, time). `history` is (trial, lag, channel), latest first."""
        y = rng.standard_normal((*paths.shape, self.weights.shape[1]))
        first_lag = 1 + u.shape[2]
        for state, root in enumerate(np.linalg.cholesky(self.covariance)):
            steps, weights = paths == state, self.weights[state]
            y[steps] = y[steps] @ root.T + weights[:, 0] + u[steps] @ weights[:, 1:first_lag].T
        _add_autoregression(y, paths, self.weights[..., first_lag:].copy(), np.array(history, order="C"))
        return y

    def compute_spectral_factors(self, frequencies: np.ndarray, lags: int) -> Iterator[np.ndarray]:
        """Yield F (state, channel, channel) at each frequency in cycles per step. The spectrum is F Fᴴ."""
        state_count, size, regressor_count = self.weights.shape
        A = self.weights[..., regressor_count - lags * size :].reshape(state_count, size, lags, size)
        root = np.linalg.cholesky(self.covariance)
        for phases in np.exp(-2j * np.pi * np.outer(frequencies, np.arange(1, lags + 1))):
            yield np.linalg.solve(np.eye(size) - np.einsum("kilj,l->kij", A, phases), root)


@jit(fastmath={"contract", "reassoc"})
def _add_autoregression(y: np.ndarray, paths: np.ndarray, A: np.ndarray, history: np.ndarray) -> None:
    size = y.shape[2]
    for trial in range(len(y)):
        for t in range(y.shape[1]):
            for lag in range(history.shape[1]):
                past = y[trial, t - 1 - lag] if lag < t else history[trial, lag - t]
                for i in range(size):
                    for j in range(size):
                        y[trial, t, i] += A[paths[trial, t], i, lag * size + j] * past[j]


class RegressionPrior(NamedTuple):
    """Pseudo-observations that shrink each state towards the pooled data, and a lower bound on covariances.

    The bound is the same in every state, so linearly dependent channels favour none of them.
    """

    moments: Array  # (model, width, width): of [regressors, y]
    step_count: Array  # (model,)
    min_sd: Array  # (model, channel)

    def solve(self, moments: Array) -> GaussianEmission:
        """Return the posterior mode, given each state's `moments`, whose first regressor is 1."""
        size = self.min_sd.shape[1]
        counts = moments[..., :1, :1] + self.step_count[:, None, None, None]
        moments = moments + self.moments[:, None]
        weights = solve_linear(moments[..., :-size, :-size], moments[..., :-size, -size:]).mT
        scale = self.min_sd[:, None, :, None] * self.min_sd[:, None, None]
        scatter = moments[..., -size:, -size:] - weights @ moments[..., :-size, -size:]
        return GaussianEmission(weights, floor_eigenvalues(scatter / counts / scale) * scale)

    def compute_log_density(self, emission: GaussianEmission, state_mask: Array) -> Array:
        whitening, log_normaliser = emission.compute_whitening()
        squares = (whitening @ self.moments[:, None] * whitening).sum(axis=(2, 3))
        return (state_mask * (self.step_count[:, None] * log_normaliser - squares / 2)).sum(axis=1)
