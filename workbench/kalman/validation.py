"""Cross-validated forecast error, by which models and baselines are both tuned."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any, TypeVar

import numpy as np

from workbench.evaluation.autoregression import Autoregression
from workbench.inference.smoother import Posterior
from workbench.kalman.calibration import CALIBRATED_LEVEL, CALIBRATED_Z_SCORE
from workbench.kalman.memory import map_within_memory
from workbench.kalman.model import StateSpace
from workbench.kalman.parameters import compute_projected_variance
from workbench.kalman.sequences import Sequences
from workbench.kalman.splits import Split, make_folds

T = TypeVar("T")

_HORIZON_WEIGHTS = 1 / np.arange(1, 11)
_MAX_ORIGINS, _MAX_ORIGIN_VALUES = 500, 2**16  # in one fold
_MIN_CALIBRATION_VALUES = 100
_MIN_THREADED_STATES, _MIN_THREADED_CHANNELS = 16, 64
FOLD_COVARIANCE_TOLERANCE = 1e-4  # far below a tie; large models then converge in half the steps


def iterate_forecast_means(
    model: StateSpace, data: Sequences, filtered: Posterior, trial: np.ndarray, origin: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the forecasts (origin, channel) 1, 2, ... steps after each (`trial`, `origin`)."""
    mean, last_step = filtered.mean[trial, origin], data.y.shape[1] - 1
    for horizon in count(1):
        u, next_u = (data.u[None, trial, np.minimum(origin + h, last_step)] for h in (horizon - 1, horizon))
        mean = mean @ model.A.T + model.compute_offset("B", "b", u)[0]
        yield mean @ model.C.T + model.compute_offset("D", "d", next_u)[0]


def iterate_forecast_sds(
    model: StateSpace, filtered: Posterior, trial: np.ndarray, origin: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the standard deviations of the forecasts of `iterate_forecast_means`."""
    used_indices, cov_index = np.unique(filtered.cov_index[trial, origin], return_inverse=True)
    cov, loading, noise = filtered.cov[used_indices], model.C, model.R.diagonal()
    while True:
        noise = noise + (loading @ model.Q * loading).sum(axis=1)
        loading = loading @ model.A
        yield np.sqrt(compute_projected_variance(loading, cov) + noise)[cov_index]


def iterate_targets(data: Sequences, trial: np.ndarray, origin: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the values 1, 2, ... steps after each (`trial`, `origin`), which are NaN past a trial's end."""
    for horizon in count(1):
        is_in_trial = origin + horizon < data.trial_lengths[trial]
        if not is_in_trial.any():
            return
        yield np.where(is_in_trial[:, None], data.y[trial, (origin + horizon) * is_in_trial], np.nan)


def search_path(values: Iterable[T], compute_error: Callable[[T], float], tolerance: float = 0.0) -> T:
    """Return the value with the least error, stopping after two in a row fail to lower it by `tolerance`."""
    errors: dict[T, float] = {}
    failure_count = 0
    for value in values:
        least_error = min(errors.values(), default=np.inf)
        errors[value] = compute_error(value)
        failure_count = failure_count + 1 if errors[value] > least_error * (1 - tolerance) else 0
        if failure_count == 2:
            break
    return min(errors, key=errors.__getitem__)


class CrossValidation:
    """The folds of z-scored data.

    The z-scores include the held-out steps, so a channel that is nearly silent in one fold's training
    steps has a bounded error there, and cannot dominate the others.
    """

    def __init__(self, data: Sequences) -> None:
        self.folds, self.channel_count = make_folds(data), data.y.shape[2]
        max_origins = min(_MAX_ORIGINS, _MAX_ORIGIN_VALUES // self.channel_count)
        self._origins, self._targets = [], []
        for fold in self.folds:
            trial, origin = fold.find_origins()
            index = np.linspace(0, len(trial) - 1, min(len(trial), max_origins)).round().astype(int)
            self._origins.append((trial[index], origin[index]))
            all_targets = iterate_targets(fold.test, *self._origins[-1])
            self._targets.append(list(islice(all_targets, len(_HORIZON_WEIGHTS))))
        self._counts = np.zeros(len(_HORIZON_WEIGHTS))
        for targets in self._targets:
            self._counts[: len(targets)] += [np.count_nonzero(~np.isnan(target)) for target in targets]
        self.autoregression_errors: dict[Any, float] = {}  # shared by the search and the baselines
        self.transition_count = min(fold.training.count_transitions() for fold in self.folds)
        self.block_length = max(fold.test.y.shape[1] for fold in self.folds)
        # Relative differences in error below this are ties. Its second term matters in short recordings.
        self.tolerance = 1e-3 + 1 / max(self._counts[0], 2)

    def compute_error(self, models: Iterable[StateSpace | Autoregression]) -> float:
        """Return the RMS error of one model per fold: its geometric mean over horizons h, weighted by 1/h."""

        def sum_squared_errors(index: int) -> np.ndarray:
            sums = np.zeros(len(_HORIZON_WEIGHTS))
            with np.errstate(over="ignore", invalid="ignore"):  # an unstable model has infinite error
                forecasts = self._iterate_forecasts(fitted[index], self.folds[index], *self._origins[index])
                for h, (target, forecast) in enumerate(zip(self._targets[index], forecasts, strict=False)):
                    sums[h] = np.sum((target - forecast) ** 2, where=~np.isnan(target))
            return sums

        fitted, indices = list(models), range(len(self.folds))
        is_slow = self.channel_count >= _MIN_THREADED_CHANNELS or (
            isinstance(fitted[0], StateSpace) and fitted[0].states >= _MIN_THREADED_STATES
        )
        if is_slow:
            squares = np.sum(
                map_within_memory(sum_squared_errors, indices, self.folds[0].test.y.size), axis=0
            )
        else:
            squares = np.sum(list(map(sum_squared_errors, indices)), axis=0)
        is_scored = self._counts > 0
        if not (is_scored.any() and np.isfinite(squares).all()):
            return np.inf
        log_errors = np.log(squares[is_scored] / self._counts[is_scored] + 1e-20) / 2
        return float(np.exp(np.average(log_errors, weights=_HORIZON_WEIGHTS[is_scored])))

    def compute_interval_scale(self, models: Iterable[StateSpace]) -> float:
        """Return the factor on the forecast SD with which 90% intervals cover 90% of the held-out values.

        It is at least 1, or the zeros of sparse channels would narrow the intervals of all the others.
        """
        z_scores = [np.empty(0)]
        for model, fold, origins, targets in zip(
            models, self.folds, self._origins, self._targets, strict=True
        ):
            filtered, _ = model.infer_posterior(fold.test, smooth=False, tolerance=FOLD_COVARIANCE_TOLERANCE)
            means = iterate_forecast_means(model, fold.test, filtered, *origins)
            sds = iterate_forecast_sds(model, filtered, *origins)
            for target, mean, sd in zip(targets, means, sds, strict=False):
                z_scores.append(np.abs((target - mean) / sd)[~np.isnan(target)])
        if len(pooled := np.concatenate(z_scores)) < _MIN_CALIBRATION_VALUES:
            return 1.0
        return max(1.0, float(np.quantile(pooled, CALIBRATED_LEVEL) / CALIBRATED_Z_SCORE))

    @staticmethod
    def _iterate_forecasts(
        model: StateSpace | Autoregression, fold: Split, trial: np.ndarray, origin: np.ndarray
    ) -> Iterator[np.ndarray]:
        if isinstance(model, Autoregression):
            return model.iterate_forecasts(fold.test.y, trial, origin)
        filtered, _ = model.infer_posterior(fold.test, smooth=False, tolerance=FOLD_COVARIANCE_TOLERANCE)
        return iterate_forecast_means(model, fold.test, filtered, trial, origin)
