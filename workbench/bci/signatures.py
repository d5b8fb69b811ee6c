"""The paper's signatures, computed from the observable somas, dendrites and error alone."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from workbench.bci.residuals import compute_residuals
from workbench.bci.summary import average_by_population
from workbench.core.compilation import jit
from workbench.evaluation.metrics import compute_stratified_auroc, divide_or_nan
from workbench.evaluation.surrogates import shift_circularly

_RIDGE_PENALTY = 0.01  # of a z-scored predictor's variance
_MIN_TRIALS_TO_SPLIT = 10
_MIN_FOLD_SIZE = 4  # samples on each side of a split, and trials of each outcome


@jit()
def _sum_observed(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total, count = np.zeros(values.shape[1]), np.zeros(values.shape[1])
    for i in range(len(values)):
        for j in range(len(total)):
            total[j] += 0.0 if np.isnan(values[i, j]) else values[i, j]
            count[j] += not np.isnan(values[i, j])
    return total, count


def _average_observed(values: np.ndarray) -> np.ndarray:
    """Return the mean of each column's non-NaN entries."""
    return divide_or_nan(*_sum_observed(np.ascontiguousarray(values, float)))


class Session(NamedTuple):
    """One day's samples in trial order, without each trial's first step."""

    soma: np.ndarray  # (sample, cell): z-scored, and 0 where missing
    residual: np.ndarray  # of dendrite on soma, likewise
    error: np.ndarray
    error_change: np.ndarray  # |e[t]| - |e[t-1]|
    outcome: np.ndarray  # a trial's success at its last step but one, and NaN elsewhere
    position: np.ndarray  # from 0 to 1 through the day, by whole trials if there are enough
    activity: np.ndarray  # (cell,): the mean soma

    @classmethod
    def from_traces(
        cls, soma: np.ndarray, dendrite: np.ndarray, error: np.ndarray, success: np.ndarray, rows: np.ndarray
    ) -> Self:
        """Build a session. `error` is (trial, time), and `rows` orders the traces as its non-NaN entries."""
        is_active, error_change = ~np.isnan(error), compute_error_change(error)
        is_sample, steps_left = np.isfinite(error_change), is_active[:, ::-1].cumsum(axis=1)[:, ::-1]
        outcome = np.where(steps_left == 2, success[:, None], np.nan)
        s, residual = compute_residuals(soma, dendrite, rows[is_sample[is_active]])
        trials, trial_index = np.unique(is_sample.nonzero()[0], return_inverse=True)
        splits_by_trial = len(trials) >= _MIN_TRIALS_TO_SPLIT
        position = trial_index / len(trials) if splits_by_trial else np.arange(len(s)) / max(len(s), 1)
        return cls(
            s,
            residual,
            error[is_sample],
            error_change[is_sample],
            outcome[is_sample],
            position,
            _average_observed(soma[: len(rows)]),
        )

    def select_samples(self, mask: np.ndarray) -> Self:
        return self._replace(**{name: getattr(self, name)[mask] for name in self._fields[:-1]})

    def shift_residuals(self, rng: np.random.Generator) -> Self:
        """Return the surrogate session, whose residuals are shifted circularly in time."""
        return self._replace(residual=shift_circularly(self.residual, rng))


def compute_error_change(error: np.ndarray) -> np.ndarray:
    """Return |e[t]| - |e[t-1]| along the last axis, which is NaN at the first step."""
    return np.diff(np.abs(error), prepend=np.nan)


def _cross_validate_ridge(
    x: np.ndarray, y: np.ndarray, is_second_half: np.ndarray, exclude_own_column: bool = False
) -> np.ndarray:
    """Return the two-fold cross-validated ridge prediction of y from x.

    With `exclude_own_column`, column i of y is predicted without column i of x, from one shared inverse.
    """
    predicted, split = np.empty(y.shape), np.count_nonzero(~is_second_half)
    # Contiguous halves are indexed by slices, which avoids copies.
    halves = (
        (slice(split), slice(split, None))
        if is_second_half[split:].all()
        else (~is_second_half, is_second_half)
    )
    for train, test in (halves, halves[::-1]):
        # The columns are standardised, so centring their products loses no precision, and copies nothing.
        inputs, targets = x[train], y[train]
        weights = np.full(len(inputs), 1 / len(inputs))
        centre, penalty = weights @ inputs, _RIDGE_PENALTY * np.eye(x.shape[1])
        covariance = inputs.T @ inputs / len(inputs) - np.outer(centre, centre) + penalty
        cross = inputs.T @ targets / len(inputs) - np.multiply.outer(centre, weights @ targets)
        if exclude_own_column:
            inverse = np.linalg.inv(covariance)
            coefficients = inverse @ cross
            coefficients -= inverse * (coefficients.diagonal() / inverse.diagonal())
        else:
            coefficients = np.linalg.solve(covariance, cross)
        # No intercept: the halves lie on opposite sides of the day's mean, so it would bias the score.
        prediction = x[test] @ coefficients
        predicted[test] = np.subtract(prediction, centre @ coefficients, out=prediction)
    return predicted


def _compute_slope(x: np.ndarray, y: np.ndarray) -> float:
    """Return the slope of y on z-scored x. For a z-scored y, it is their correlation."""
    is_observed = np.isfinite(x + y)
    if is_observed.sum() < 3:
        return np.nan
    x = x[is_observed] - x[is_observed].mean()
    return float(divide_or_nan(x @ y[is_observed], np.sqrt(len(x) * (x @ x))))


@jit()
def _compute_sign_accuracy(predicted: np.ndarray, residual: np.ndarray) -> float:
    """Return the fraction of the nonzero residuals whose sign is predicted."""
    correct_count = count = 0
    for i in range(len(residual)):
        for j in range(residual.shape[1]):
            correct_count += predicted[i, j] * residual[i, j] > 0
            count += residual[i, j] != 0
    return correct_count / count if count else np.nan


@jit()
def _sum_by_direction(residual: np.ndarray, error_change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum and the count of each cell's nonzero residuals, while the error falls and rises."""
    total, count = np.zeros((2, residual.shape[1])), np.zeros((2, residual.shape[1]))
    for i, change in enumerate(error_change):
        direction = int(change > 0)
        for j in range(residual.shape[1] if change else 0):
            total[direction, j] += residual[i, j]
            count[direction, j] += residual[i, j] != 0
    return total, count


class SessionStatistics(NamedTuple):
    """The statistics of a session, which replace its samples so that memory does not grow with days."""

    surround: float
    error: float
    contrast: np.ndarray
    activity: np.ndarray
    final_residual: np.ndarray  # (trial, cell): the residuals one step before the end
    success: np.ndarray
    is_second_half: np.ndarray

    @classmethod
    def from_session(cls, session: Session) -> Self:
        residual, is_second_half = session.residual, session.position >= 0.5
        surround = error = np.nan
        if min(is_second_half.sum(), (~is_second_half).sum()) >= _MIN_FOLD_SIZE:
            predicted = _cross_validate_ridge(session.soma, residual, is_second_half, exclude_own_column=True)
            if residual.shape[1] > 1:
                surround = _compute_sign_accuracy(predicted, residual)
            decoded = _cross_validate_ridge(residual, session.error, is_second_half)
            error = float(divide_or_nan(_compute_slope(decoded, session.error), session.error.std()))
        falling, rising = divide_or_nan(*_sum_by_direction(residual, session.error_change))
        is_final = np.isfinite(session.outcome)
        final_residual = residual[is_final], session.outcome[is_final] > 0, is_second_half[is_final]
        return cls(surround, error, falling - rising, session.activity, *final_residual)


def _compute_outcome_auc(days: Sequence[SessionStatistics]) -> float:
    """Return the AUC stratified by day and fold, since training time alone predicts success."""
    mixed_days = [day for day in days if 0 < day.success.sum() < len(day.success)]
    if not mixed_days:
        return np.nan
    success, is_second_half = (
        np.concatenate([day.success for day in mixed_days]),
        np.concatenate([day.is_second_half for day in mixed_days]),
    )
    if np.bincount(2 * is_second_half + success, minlength=4).min() < _MIN_FOLD_SIZE:
        return np.nan
    final_residual = np.concatenate(
        [day.final_residual - day.final_residual.mean(axis=0) for day in mixed_days]
    )
    score = _cross_validate_ridge(
        final_residual,
        np.concatenate([day.success - day.success.mean() for day in mixed_days]),
        is_second_half,
    )
    group = (
        2 * np.repeat(np.arange(len(mixed_days)), [len(day.is_second_half) for day in mixed_days])
        + is_second_half
    )
    masks = (group == index for index in np.unique(group))
    return compute_stratified_auroc((score[mask & success], score[mask & ~success]) for mask in masks)


def compute_cell_contrast(days: Sequence[SessionStatistics]) -> np.ndarray:
    """Return each cell's mean contrast over the days after the first, or on the only day."""
    return _average_observed(np.array([day.contrast for day in days[1:] or days]))


def compute_signatures(days: Sequence[SessionStatistics], population: np.ndarray) -> dict[str, float]:
    """Return every signature except learning, from the days after the first; NaN if it is undefined."""
    scored_days, contrast = days[1:] or days, compute_cell_contrast(days)
    surround, error = _average_observed(np.array([(day.surround, day.error) for day in scored_days]))
    plus, minus, _ = average_by_population(contrast, population)
    return {
        "surround": surround,
        "error": error,
        "outcome": _compute_outcome_auc(scored_days),
        "contrast_plus": plus,
        "contrast_minus": minus,
        "activity_change": _compute_slope(days[-1].activity - days[0].activity, contrast),
    }
