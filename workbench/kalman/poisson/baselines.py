"""Baselines of the population scores: Poisson regressions on smoothed spikes and on Gaussian latents."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import scipy  # which imports a submodule when it is first used

from workbench.core.backend import Backend, to_numpy
from workbench.inference.poisson import MAX_LOG_RATE
from workbench.kalman.batches import CPU, Task, map_tasks
from workbench.kalman.fitting import smooth_batch
from workbench.kalman.memory import map_within_memory
from workbench.kalman.poisson.counts import PSEUDO_COUNT
from workbench.kalman.poisson.holdout import Holdout, compute_loglik_gains
from workbench.kalman.poisson.selection import split_for_validation
from workbench.kalman.scaling import Scaler
from workbench.kalman.sequences import Sequences
from workbench.kalman.shared_latents import Identifier
from workbench.kalman.validation import search_path

Encoder = Callable[[Sequences, Holdout], np.ndarray]  # returns features (segment, time, feature)

_KERNEL_SDS = (1, 2, 4, 8, 16, 32)  # steps
_PENALTIES = 1e5, 1e4, 1e3, 1e2, 1e1, 1e0
_BLOCK_VALUES = 2**16
_MAX_REGRESSION_ITERATIONS, _MAX_GAUSSIAN_ITERATIONS = 30, 25


class PoissonRegression:
    """A ridge Poisson GLM of each column of `y` on z-scored `x`, for any penalty. NaN in `y` is skipped."""

    def __init__(self, x: np.ndarray, y: np.ndarray, backend: Backend = CPU) -> None:
        self._mean, self._sd, self._backend = x.mean(axis=0), x.std(axis=0), backend
        self._sd[self._sd < 1e-6] = np.inf
        design, is_observed = self._build_design(x), ~np.isnan(y)
        self._variances, self._axes = np.linalg.eigh((design.T @ design)[:-1, :-1].astype(float) / len(x))
        self._moments = (design.T @ np.fmax(y, 0)).astype(float)
        self._totals = self._moments[-1] + PSEUDO_COUNT
        self._null_offsets = np.log(self._totals / np.maximum(is_observed.sum(axis=0), 1))
        # On the CPU, a block's rates stay in the cache.
        block_count = min(len(y), 1 + y.size // _BLOCK_VALUES) if backend.library == "numpy" else 1
        self._blocks = [
            (backend.to_device(rows), None if mask.all() else backend.to_device(mask))
            for rows, mask in zip(
                *(np.array_split(a, block_count) for a in (design, is_observed)), strict=True
            )
        ]

    def _build_design(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([(x - self._mean) / self._sd, np.ones((len(x), 1))], axis=1, dtype=np.float32)

    def _sum_rate_moments(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the total expected count, and its gradient."""
        xp, device_weights = self._backend.xp, self._backend.to_device(weights.astype(np.float32))
        total, gradient = 0.0, np.zeros(weights.shape)
        for rows, is_observed in self._blocks:
            rates = (rows @ device_weights).clip(None, MAX_LOG_RATE)
            xp.exp(rates, out=rates)
            if is_observed is not None:
                rates *= is_observed
            total += float(rates.sum())
            gradient += to_numpy(rows.T @ rates)
        return total, gradient

    def predict(self, x: np.ndarray, penalty: float) -> np.ndarray:
        """Return the expected counts at `x` of the fit with `penalty`."""
        from scipy.optimize import minimize  # a slow import that Gaussian fits do not need

        # L-BFGS works in coordinates in which the Hessian of the null model is the identity.
        scale = np.vstack([np.outer(self._variances, self._totals) + penalty, self._totals]) ** -0.5

        def unpack(parameters: np.ndarray) -> np.ndarray:
            scaled = parameters.reshape(scale.shape) * scale
            return np.vstack([self._axes @ scaled[:-1], self._null_offsets + scaled[-1]])

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            total, gradient = self._sum_rate_moments(weights := unpack(parameters))
            gradient -= self._moments
            gradient[:-1] = self._axes.T @ (gradient[:-1] + penalty * weights[:-1])
            loss = total - np.vdot(self._moments, weights) + penalty * (weights[:-1] ** 2).sum() / 2
            return loss, (gradient * scale).ravel()

        options = {"maxiter": _MAX_REGRESSION_ITERATIONS, "ftol": 1e-5}
        solution = minimize(compute_loss, np.zeros(scale.size), jac=True, method="L-BFGS-B", options=options)
        weights, xp = unpack(solution.x).astype(np.float32), self._backend.xp
        # An exponential extrapolates badly, so predictions stay within the range of the fitted log rates.
        fitted = (rows @ self._backend.to_device(weights) for rows, _ in self._blocks)
        lows, highs = zip(
            *((to_numpy(xp.min(f, axis=0)), to_numpy(xp.max(f, axis=0))) for f in fitted), strict=True
        )
        return np.exp(np.clip(self._build_design(x) @ weights, np.min(lows, axis=0), np.max(highs, axis=0)))


def smooth_spikes(data: Sequences, holdout: Holdout, kernel_sd: float, mean_counts: np.ndarray) -> np.ndarray:
    """Return the roots of the visible units' smoothed counts. Withheld last steps repeat the one before."""
    units, is_visible = ~holdout.units, data.mask.is_valid
    if holdout.horizon:
        units, is_visible = holdout.units, is_visible & ~holdout.find_steps(data)
    y = data.y[..., units]
    y = np.where(np.isnan(y), mean_counts[units], y) * is_visible[..., None]
    kernel = scipy.ndimage.gaussian_filter1d(np.eye(y.shape[1], dtype=np.float32), kernel_sd, mode="constant")
    smoothed = np.sqrt(kernel @ y / np.maximum(is_visible @ kernel, 1e-6)[..., None])
    step = np.minimum(np.arange(y.shape[1]), np.maximum(is_visible.sum(axis=1) - 1, 0)[:, None])
    return smoothed[np.arange(len(y))[:, None], step]


def _build_design(encoder: Encoder, data: Sequences, holdout: Holdout) -> np.ndarray:
    """Return the features and inputs of the withheld steps and, for forward prediction, their horizon."""
    is_withheld = holdout.find_steps(data)
    columns = [encoder(data, holdout)[is_withheld], data.u[is_withheld]]
    if holdout.horizon:
        columns.append(is_withheld.cumsum(axis=1)[is_withheld, None])
    return np.concatenate(columns, axis=1, dtype=np.float32)


def _prepare_regression(
    encoder: Encoder, training: Sequences, test: Sequences, holdout: Holdout, backend: Backend
) -> Callable[[float], np.ndarray]:
    """Return the function from a penalty to the rates of the withheld values of `test`."""
    parts = holdout.list_truncations(training)
    x = np.concatenate([_build_design(encoder, part, holdout) for part in parts])
    y = np.concatenate([holdout.select(part.y, part) for part in parts])
    return partial(PoissonRegression(x, y, backend).predict, _build_design(encoder, test, holdout))


def _predict_tuned(
    encoders: Sequence[Encoder],
    training: Sequences,
    test: Sequences,
    holdouts: Sequence[Holdout],
    backend: Backend,
) -> list[np.ndarray]:
    """Return the rates of each holdout of `test`. The first of each kind tunes the encoder and penalty."""
    tuning, validation = split_for_validation(training)

    def tune(holdout: Holdout) -> tuple[Encoder, float]:
        counts = holdout.select(validation.y, validation)
        prepare = cache(lambda encoder: _prepare_regression(encoder, tuning, validation, holdout, backend))

        @cache
        def compute_loss(encoder: Encoder, penalty: float) -> float:
            return -compute_loglik_gains(prepare(encoder)(penalty), counts).sum()

        encoder = encoders[len(encoders) // 3]
        penalty = search_path(_PENALTIES, partial(compute_loss, encoder))
        encoder = search_path(encoders, lambda encoder: compute_loss(encoder, penalty))
        return encoder, search_path(_PENALTIES, partial(compute_loss, encoder))

    def predict(holdout: Holdout) -> np.ndarray:
        encoder, penalty = choices[holdout.horizon]
        return _prepare_regression(encoder, training, test, holdout, backend)(penalty)

    tuned = {holdout.horizon: holdout for holdout in reversed(holdouts)}
    choices = dict(zip(tuned, map_within_memory(tune, list(tuned.values()), 4 * tuning.y.size), strict=True))
    return map_within_memory(predict, holdouts, training.y.size)


def predict_by_smoothing(
    training: Sequences,
    test: Sequences,
    holdouts: Sequence[Holdout],
    backend: Backend,
    mean_counts: np.ndarray,
) -> list[np.ndarray]:
    """Return the rates of each holdout of `test`, by regression on the visible units' smoothed spikes."""
    fill_values = mean_counts.astype(np.float32)
    encoders = [partial(smooth_spikes, kernel_sd=sd, mean_counts=fill_values) for sd in _KERNEL_SDS]
    return _predict_tuned(encoders, training, test, holdouts, backend)


def predict_by_gaussian_model(
    training: Sequences,
    test: Sequences,
    holdouts: Sequence[Holdout],
    identifier: Identifier,
    state_count: int,
) -> list[np.ndarray]:
    """Return the rates of each holdout of `test`, by regression on a Gaussian LDS of square-root counts."""

    def take_roots(data: Sequences) -> Sequences:
        return Sequences(np.sqrt(data.y), data.u, data.trial_lengths)

    scaler = Scaler(roots := take_roots(training))
    identifier = identifier._replace(iterations=min(identifier.iterations, _MAX_GAUSSIAN_ITERATIONS))
    model = scaler.unscale_model(
        identifier.fit_standardized(scaler.transform(roots), state_count, "Gaussian baseline")
    )

    def infer_states(data: Sequences, holdout: Holdout) -> np.ndarray:
        task = Task(model, take_roots(holdout.mask_data(data)))
        return map_tasks(smooth_batch, [task], identifier.backend)[0][0].mean

    return _predict_tuned([infer_states], training, test, holdouts, identifier.backend)
