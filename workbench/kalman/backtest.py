"""Rolling-origin forecasts of steps that the model was not fitted to."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np
import xarray as xr
from scipy.special import chdtrc, ndtri

from workbench.core.errors import WorkbenchError
from workbench.evaluation.baselines import forecast_persistence
from workbench.evaluation.comparison import MAX_BLOCK_COUNT, estimate_ratios
from workbench.evaluation.metrics import divide_or_nan
from workbench.kalman.autoregressive import MAX_VAR_REGRESSORS, AutoregressionOptions, tune_autoregression
from workbench.kalman.calibration import adapt_interval_factors
from workbench.kalman.model import StateSpace
from workbench.kalman.poisson.model import PoissonStateSpace
from workbench.kalman.scaling import Scaler
from workbench.kalman.sequences import Sequences
from workbench.kalman.splits import Split
from workbench.kalman.validation import (
    CrossValidation,
    iterate_forecast_means,
    iterate_forecast_sds,
    iterate_targets,
)

COVERAGE_LEVELS = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
MAX_ORIGINS = 5000
MAX_LAG = 10
SPANS = ("all horizons", "one step")
_MIN_BLOCK_COUNT = 4
_HISTORY_STEPS = 1000  # that the baselines see before a trial's first origin


def compute_whiteness(innovations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the within-trial autocorrelation (lag, channel), and each channel's Ljung-Box p-value."""
    is_observed = ~np.isnan(innovations)
    centred = np.where(
        is_observed, innovations - divide_or_nan(np.nansum(innovations, (0, 1)), is_observed.sum((0, 1))), 0
    )
    variance = divide_or_nan((centred**2).sum((0, 1)), is_observed.sum((0, 1)))
    lags = range(1, MAX_LAG + 1)
    pair_counts = np.array([(is_observed[:, lag:] & is_observed[:, :-lag]).sum((0, 1)) for lag in lags])
    products = np.array([np.einsum("btc,btc->c", centred[:, lag:], centred[:, :-lag]) for lag in lags])
    correlation = divide_or_nan(products, pair_counts * variance)
    lag_count = (pair_counts > 0).sum(axis=0)
    return correlation, chdtrc(
        np.where(lag_count, lag_count, np.nan), np.nansum(pair_counts * correlation**2, axis=0)
    )


def _gather_history(
    data: Sequences, trial: np.ndarray, origin: np.ndarray
) -> tuple[Sequences, np.ndarray, np.ndarray]:
    """Return the steps around the origins, and the origins' (trial, step) indices in them."""
    trials, first_index, block = np.unique(trial, return_index=True, return_inverse=True)
    start = np.maximum(origin[first_index] - _HISTORY_STEPS, 0)
    return data.gather_blocks(trials, start, data.trial_lengths[trials]), block, origin - start[block]


def _forecast_baselines(
    training: Sequences, scaler: Scaler, y: np.ndarray, trial: np.ndarray, origin: np.ndarray,
    validation: CrossValidation | None,
) -> tuple[dict[str, Iterator[np.ndarray]], dict[str, AutoregressionOptions]]:  # fmt: skip
    """Return each baseline's forecasts of `y` by horizon, and the options that `training` selects."""
    training, standardizer = scaler.transform(training), scaler.signal
    validation = validation or CrossValidation(training)
    options = {"AR": tune_autoregression(validation, per_channel=True)}
    if 1 < validation.channel_count <= MAX_VAR_REGRESSORS:
        options["VAR"] = tune_autoregression(validation, per_channel=False)
    z_scores = standardizer.transform(y)
    forecasts: dict[str, Iterator[np.ndarray]] = {
        "persistence": repeat(forecast_persistence(y, standardizer.mean)[trial, origin]),
        "mean": repeat(standardizer.mean),
    }
    for name, option in options.items():
        forecasts[name] = map(
            standardizer.inverse_transform, option.fit(training.y).iterate_forecasts(z_scores, trial, origin)
        )
    return forecasts, options


def _assign_blocks(trial_rank: np.ndarray, horizon: int) -> np.ndarray:
    """Return each origin's jackknife block: whole trials if there are enough, else consecutive origins."""
    if (trial_count := trial_rank[-1] + 1) >= _MIN_BLOCK_COUNT:
        return trial_rank * min(trial_count, MAX_BLOCK_COUNT) // trial_count
    origin_count = len(trial_rank)
    block_count = np.clip(origin_count // (2 * horizon), _MIN_BLOCK_COUNT, MAX_BLOCK_COUNT)
    return np.arange(origin_count) * min(block_count, origin_count) // origin_count


def run_backtest(
    model: StateSpace,
    split: Split,
    horizon: int,
    channel_sd: np.ndarray,
    validation: CrossValidation | None = None,
) -> xr.Dataset:
    """Return errors by horizon, over the channels that vary in training. Future inputs are known.

    Pooled errors are in units of `channel_sd`. `validation` holds the training part's folds, if a search
    has made them.
    """
    no_values = WorkbenchError(
        "the last part of the recording has no values to backtest on; trim it, or raise held_out"
    )
    # Keep the latest origins, which are consecutive, so that their one-step errors form a time series.
    trial, origin = (index[-MAX_ORIGINS:] for index in split.find_origins())
    if not len(trial):
        raise no_values
    scaler = Scaler(split.training)
    history, block, step = _gather_history(split.test, trial, origin)
    history.y[..., ~(varies := scaler.signal.varies)] = np.nan
    baselines, options = _forecast_baselines(split.training, scaler, history.y, block, step, validation)
    filtered, _ = model.infer_posterior(split.test, smooth=False)
    means = iterate_forecast_means(model, split.test, filtered, trial, origin)
    sds = iterate_forecast_sds(model, filtered, trial, origin)
    names = ["kalman", *baselines]

    squared_errors, counts = (
        np.zeros((len(names), horizon, model.channels)),
        np.zeros((horizon, model.channels)),
    )
    covered_counts, innovations = np.zeros((horizon, len(COVERAGE_LEVELS))), np.full(history.y.shape, np.nan)
    final_factors = np.ones((horizon, model.channels))
    # For each of SPANS and each origin, the standardised squared errors of each forecaster, and their count.
    origin_sums, weights = np.zeros((len(SPANS), len(names) + 1, len(trial))), np.zeros(model.channels)
    weights[varies] = channel_sd[varies] ** -2.0
    for h, actual in zip(range(horizon), iterate_targets(history, block, step), strict=False):
        is_observed = ~np.isnan(actual)
        with np.errstate(over="ignore", invalid="ignore"):  # an unstable baseline overflows at a long horizon
            mean, sd = next(means), next(sds)
            if isinstance(model, PoissonStateSpace):
                distribution = model.build_count_distribution(mean, sd)
                mean, sd = distribution.mean, distribution.sd
            z_score = (actual - mean) / sd
            for index, forecast in enumerate([mean, *map(next, baselines.values())]):
                squares = np.where(is_observed, (actual - forecast) ** 2, 0)
                squared_errors[index, h] = squares.sum(axis=0)
                origin_sums[0, index] += squares @ weights
        origin_sums[0, -1] += is_observed.sum(axis=1)
        counts[h] = is_observed.sum(axis=0)
        if isinstance(model, PoissonStateSpace):
            covered_counts[h] = distribution.compute_coverage(actual, COVERAGE_LEVELS)
        else:
            factors = adapt_interval_factors(np.ascontiguousarray(z_score), h + 1)
            final_factors[h], adapted = factors[-1], np.abs(z_score) / factors[:-1]
            covered_counts[h] = [np.count_nonzero(adapted <= z) for z in ndtri((1 + COVERAGE_LEVELS) / 2)]
        if h == 0:
            innovations[block, step + 1], origin_sums[1] = z_score, origin_sums[0]
    if not counts.any():
        raise no_values

    correlation, p_value = compute_whiteness(innovations)
    standardized_errors = squared_errors @ weights
    first_origins = np.unique(_assign_blocks(block, horizon), return_index=True)[1]
    spans = [estimate_ratios(s[:-1], s[-1], 0.5) for s in np.add.reduceat(origin_sums, first_origins, axis=2)]
    total_counts = counts.sum(axis=1)
    return xr.Dataset(
        {
            "backtest_error": (
                ("model", "horizon"),
                np.sqrt(divide_or_nan(standardized_errors, total_counts)),
                {"units": "SD"},
            ),
            "backtest_rmse": (
                ("model", "horizon", "channel"),
                np.sqrt(divide_or_nan(squared_errors, counts)),
            ),
            **{
                f"backtest{suffix}": (("span", "model"), [span[suffix] for span in spans], {"units": "SD"})
                for suffix in ("_low", "_high", "_margin")
            },
            "backtest_count": ("horizon", total_counts),
            "baseline_order": (
                "model",
                [options[name].order if name in options else 0 for name in names],
            ),
            "coverage": (("horizon", "level"), divide_or_nan(covered_counts, total_counts[:, None])),
            "interval_factor": (("horizon", "channel"), final_factors),
            "innovation_autocorrelation": (("lag", "channel"), correlation),
            "whiteness_p": ("channel", p_value),
        },
        {"model": names, "span": list(SPANS), "level": COVERAGE_LEVELS, "lag": np.arange(1, MAX_LAG + 1)},
    )
