"""The metrics that are stored for each day."""

import math

import numpy as np

from workbench.bci import rule
from workbench.bci.model import Learner
from workbench.bci.rule import (
    DENDRITE,
    FALL_COUNT,
    FALLING,
    RISE_COUNT,
    RISING,
    SAMPLE_COUNT,
    SOMA,
    DayState,
    short_kernel,
)
from workbench.bci.settings import Settings
from workbench.evaluation.metrics import divide_or_nan

DAILY_METRICS = {
    "success_rate": "the share of episodes that reached the target",
    "innovation_cosine": "mean cosine between the innovation and the exact direction, e · role",
    "predictor_error": "root mean square of the ordinary traffic that the soma fails to predict",
    "vectorizer_cosine": "cosine between the error's column of A and the roles, at the day's end",
    "error": "mean size of the error e over active steps",
}
VARIANCE_TOLERANCE = (
    1e-12  # a residual variance below this fraction of the dendrite's mean square is rounding error
)


@short_kernel
def _add_contrast(day: DayState, contrasts: np.ndarray) -> None:
    """Add each cell's error contrast to row 0 of `contrasts`, and 1 to row 1, where it is defined."""
    n, fall_count, rise_count = (
        day.totals[SAMPLE_COUNT] - len(day.success_step),
        day.totals[FALL_COUNT],
        day.totals[RISE_COUNT],
    )
    if not (fall_count and rise_count):
        return
    for cell in range(contrasts.shape[1]):
        sums = day.sums[:, cell]
        soma, dendrite, mean_square = sums[SOMA] / n, sums[DENDRITE] / n, sums[rule.DENDRITE_SQUARED] / n
        variance, covariance = sums[rule.SOMA_SQUARED] / n - soma**2, sums[rule.PRODUCT] / n - soma * dendrite
        slope = covariance / variance if variance > VARIANCE_TOLERANCE * soma**2 else 0.0
        residual_variance = mean_square - dendrite**2 - slope * covariance
        if residual_variance > VARIANCE_TOLERANCE * mean_square:
            soma_contrast = sums[FALLING + SOMA] / fall_count - sums[RISING + SOMA] / rise_count
            dendrite_contrast = sums[FALLING + DENDRITE] / fall_count - sums[RISING + DENDRITE] / rise_count
            contrasts[0, cell] += (dendrite_contrast - slope * soma_contrast) / math.sqrt(residual_variance)
            contrasts[1, cell] += 1


@short_kernel
def _compute_daily_metrics(day: DayState, A: np.ndarray, role: np.ndarray, out: np.ndarray) -> None:
    """Write the DAILY_METRICS to `out`, followed by each population's mean activity."""
    n, role_norm = day.totals[SAMPLE_COUNT], math.sqrt((role**2).sum())
    out[0] = (day.success_step >= 0).mean()
    out[1] = day.totals[rule.COSINE] / (n * role_norm)
    out[2] = math.sqrt(max(day.totals[rule.PREDICTOR_SQUARED_ERROR], 0.0) / (n * len(role)))
    out[3] = (A * role).sum() / (math.sqrt((A**2).sum() + 1e-300) * role_norm)
    out[4] = day.totals[rule.ABSOLUTE_ERROR] / n
    activity = day.sums[rule.ACTIVITY, : len(role)] / n
    out[5], out[6], out[7] = activity[role > 0].mean(), activity[role < 0].mean(), activity[role == 0].mean()


def average_by_population(values: np.ndarray, population: np.ndarray) -> np.ndarray:
    """Return the mean of the finite `values` in each population. `population` indexes POPULATIONS."""
    is_finite = np.isfinite(values)
    return divide_or_nan(
        np.bincount(population[is_finite], values[is_finite], 3),
        np.bincount(population[is_finite], minlength=3),
    )


class DailySummary:
    """A learner's daily metrics, NaN for the days not yet run. Attribute names are checkpoint keys."""

    def __init__(self, settings: Settings) -> None:
        self.population = np.repeat(np.arange(3), settings.population_sizes)
        self.days = np.full((settings.days, len(DAILY_METRICS) + 3), np.nan)
        self.contrasts = np.zeros((2, settings.cell_count))

    def record_day(self, day: int, learner: Learner) -> None:
        _compute_daily_metrics(learner.day_state, learner.A[:, 0], learner.role, self.days[day])
        if day:
            _add_contrast(learner.day_state, self.contrasts)

    def to_variables(self) -> dict[str, tuple]:
        daily = zip(DAILY_METRICS.items(), self.days.T, strict=False)
        contrast = average_by_population(divide_or_nan(*self.contrasts), self.population)
        return {
            name: (("day",), values, {"description": description}) for (name, description), values in daily
        } | {
            "activity": (("day", "population"), self.days[:, len(DAILY_METRICS) :]),
            "error_contrast": (("population",), contrast, {"units": "z"}),
        }
