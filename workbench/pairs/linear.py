"""The linear baselines of each task, and the full-rank fits that initialise the pair operator."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.evaluation.ridge import PENALTIES, Moments, RidgeFit, RidgePath, select_best_fit
from workbench.inference.dense import compute_cholesky, make_identity, solve_linear
from workbench.pairs.layers import get_lagged_views, shift_steps
from workbench.pairs.priors import (
    build_haemodynamic_priors,
    build_lag_priors,
    build_prior_factor,
    combine_ridges,
)
from workbench.pairs.split import Span
from workbench.pairs.tasks import STIMULUS_WINDOW, Task

_BLOCK_STEPS = 2048  # rows in one float32 product
Refit = Callable[[Moments], Tensor]


@dataclass
class LinearFit:
    """Weights are (regressor, horizon × parcel), on the regressors of `Task.build_design_matrix`."""

    baselines: dict[str, Tensor]
    unpaired: Tensor  # the best fit with no path between parcels
    refits: list[Refit]  # candidate solvers for the fit with every path, applicable to any moments
    tuning: dict[str, Any] = field(default_factory=dict)
    adaptive_candidates: dict[str, Tensor] = field(default_factory=dict)  # initial weights for adaptive_var
    autoregression: Tensor | None = None  # (horizon, lag, parcel)


def compute_moments(task: Task, spans: Sequence[Span], *, reverse_time: bool = False) -> Moments:
    """Return the regression moments of `spans`, in float32.

    With `reverse_time`, the one-step target is regressed on the subsequent steps and the same stimulus.
    """

    def iterate_blocks() -> Iterator[tuple[Tensor, Tensor]]:
        for group in task.partition_spans(spans, _BLOCK_STEPS):
            batch = task.build_batch(group)
            usable = task.find_usable_steps(batch.is_target)
            x = task.build_design_matrix(task.impute_inputs(batch.signal), batch.stimulus)
            y, is_scored = (a.permute(1, 2, 0, 3).flatten(2) for a in (batch.target, batch.is_scored))
            if task.imputation_weights is not None:
                y = torch.where(is_scored, y, x @ task.imputation_weights)
            if reverse_time:
                reversed_signal = shift_steps(task.impute_inputs(batch.signal.flip(1)), 2)
                later = torch.cat(get_lagged_views(reversed_signal, task.lags), dim=2)
                x[..., : task.signal_column_count], y = later.flip(1), y[..., : task.dataset.parcels]
                stops = np.array([[span.steps - task.lags - 1] for span in group])
                usable = usable & (np.arange(usable.shape[1]) < stops)
            rows = task.to_device(np.flatnonzero(usable))
            yield x.flatten(0, 1).index_select(0, rows), y.flatten(0, 1).index_select(0, rows)

    return Moments.from_blocks(iterate_blocks()).astype("float32")


def has_missing_targets(task: Task, spans: Sequence[Span]) -> bool:
    """Return whether a row of the moments lacks some of its targets."""
    return any(
        int(batch.is_scored.all(dim=3).all(dim=0).sum()) < task.find_usable_steps(batch.is_target).sum()
        for batch in task.iterate_batches(spans)
    )


def get_self_weights(task: Task, weights: Tensor) -> Tensor:
    """Return a view of the entries of `weights` from each parcel to itself, (horizon, lag, parcel)."""
    parcels = task.dataset.parcels
    blocks = weights[: task.signal_column_count].unflatten(0, (-1, parcels)).unflatten(2, (-1, parcels))
    return blocks.diagonal(dim1=1, dim2=3).transpose(0, 1)


def _get_self_moments(task: Task, moments: Moments) -> tuple[Tensor, Tensor]:
    """Return the moments of each parcel's autoregression: (parcel, lag, lag) and (parcel, lag, horizon)."""
    xx, xy = moments.xx[:, : task.signal_column_count], moments.xy
    return get_self_weights(task, xx).permute(2, 1, 0), get_self_weights(task, xy).permute(2, 1, 0)


def fit_autoregression(task: Task, train: Moments, validation: Moments) -> Tensor:
    """Return each parcel's ridge autoregression, (horizon, lag, parcel), tuned for each horizon."""
    xx, xy, validation_xx, validation_xy = (
        array.double() for moments in (train, validation) for array in _get_self_moments(task, moments)
    )
    penalties = task.to_device(PENALTIES * train.row_count)[:, None, None, None]
    fits = solve_linear(xx + penalties * make_identity(xx), xy[None])
    best = (fits * (validation_xx @ fits - 2 * validation_xy)).sum(dim=(1, 2), keepdim=True).argmin(0, True)
    return fits.take_along_dim(best, dim=0)[0].permute(2, 1, 0).to(train.xx.dtype).contiguous()


def solve_with_unpenalized_self_lags(task: Task, moments: Moments, ridge: RidgeFit) -> Tensor:
    """Solve ridge with each parcel's own lags unpenalised, for all parcels from one factorisation.

    Eliminating the penalised weights leaves each parcel a small system in its own coefficients.
    """
    basis, column_count = ridge.basis, task.signal_column_count
    cross = basis.T @ moments.xx
    gram = cross @ basis
    gram.diagonal().add_(ridge.penalty * moments.row_count)
    factor = compute_cholesky(gram)
    columns = torch.cat([cross[:, :column_count], basis.T @ moments.xy], dim=1)
    whitened = torch.linalg.solve_triangular(factor, columns, upper=False).T.contiguous()
    whitened = whitened.unflatten(0, (task.lags + 1, -1)).transpose(0, 1)  # (parcel, lag and target, ·)
    products, (self_xx, self_xy) = whitened @ whitened.mT, _get_self_moments(task, moments)
    system = self_xx - products[:, :-1, :-1] + PENALTIES[0] * moments.row_count * make_identity(self_xx)
    self_weights = solve_linear(system, self_xy - products[:, :-1, -1:])
    unexplained = whitened[:, -1] - (self_weights.mT @ whitened[:, :-1])[:, 0]
    weights = basis @ torch.linalg.solve_triangular(factor.T, unexplained.T, upper=True)
    get_self_weights(task, weights).add_(self_weights.permute(2, 1, 0))
    return weights


def _build_stimulus_paths(task: Task, train: Moments, validation: Moments, peak: int) -> list[RidgePath]:
    return [
        RidgePath(train, validation, build_prior_factor(task, [], kernel))
        for kernel in build_haemodynamic_priors(peak)
    ]


def _refit_forecast(task: Task, ridges: Sequence[RidgeFit], moments: Moments) -> Tensor:
    """Solve for each horizon with its own ridge. Time-reversed `moments` have the first horizon only."""
    parcels = task.dataset.parcels
    return torch.hstack(
        [
            solve_with_unpenalized_self_lags(
                task, moments.select_outputs(slice(start, start + parcels)), ridge
            )
            for start, ridge in zip(range(0, len(moments.yy), parcels), ridges, strict=False)
        ]
    )


def fit_forecast(task: Task, train: Moments, validation: Moments, peak: int) -> LinearFit:
    parcels, autoregression = task.dataset.parcels, fit_autoregression(task, train, validation)
    paths = [
        RidgePath(train, validation, build_prior_factor(task, scales))
        for scales in build_lag_priors(task.lags)
    ]
    stimulus_paths = _build_stimulus_paths(task, train, validation, peak) if task.features else []
    unpaired = torch.zeros_like(train.xy)
    get_self_weights(task, unpaired).copy_(autoregression)
    var_weights, ar_var_weights, stimulus_weights = (torch.zeros_like(unpaired) for _ in range(3))
    candidates, tuning = [], {}
    for index, horizon in enumerate(task.horizons):
        part = slice(index * parcels, (index + 1) * parcels)
        moments = train.select_outputs(part), validation.select_outputs(part)
        var = select_best_fit(path.select_penalty(*moments) for path in paths)
        residuals = [role_moments.residualize(unpaired[:, part]) for role_moments in moments]
        by_prior = [path.select_penalty(*residuals) for path in paths]
        var_weights[:, part] = var.solve(moments[0])
        ar_var_weights[:, part] = unpaired[:, part] + select_best_fit(by_prior).solve(residuals[0])
        for name, ridge in (("var_ridge", var), ("ar_var", select_best_fit(by_prior))):
            lags = len(ridge.basis.scales) // parcels
            tuning[f"{name}, {horizon} ahead"] = {"penalty": ridge.penalty, "lags": lags}
        # Rank reduction also regularises, so the candidates include a penalty below the full-rank optimum.
        ridges = [
            c._replace(penalty=c.penalty * multiplier) for c in by_prior[-2:] for multiplier in (0.3, 1)
        ]
        if task.features:
            drive = select_best_fit(path.select_penalty(*residuals) for path in stimulus_paths)
            unpaired[:, part] += drive.solve(residuals[0])
            residuals = [role_moments.residualize(ar_var_weights[:, part]) for role_moments in moments]
            drive = select_best_fit(path.select_penalty(*residuals) for path in stimulus_paths)
            stimulus_weights[:, part] = ar_var_weights[:, part] + drive.solve(residuals[0])
            ridges = [combine_ridges(ridge, drive) for ridge in ridges]
        candidates.append(ridges)

    baselines = {"var_ridge": var_weights, "ar_var": ar_var_weights}
    refits: list[Refit] = [partial(_refit_forecast, task, ridges) for ridges in zip(*candidates, strict=True)]
    with_stimulus = {"ar_var with the stimulus": stimulus_weights} if task.features else {}
    return LinearFit(baselines, unpaired, refits, tuning, baselines | with_stimulus, autoregression)


def fit_masked(task: Task, train: Moments, validation: Moments, peak: int) -> LinearFit:
    """Fit the Gaussian conditional mean, as a tuned ridge regression on the current step."""
    masks = [task.groups == group for group in np.unique(np.asarray(task.groups))]
    hidden = [task.to_device(np.flatnonzero(mask)) for mask in masks]

    def tune_groups(scales: np.ndarray) -> list[RidgeFit]:
        paths = (
            RidgePath(train, validation, build_prior_factor(task, scales, None, ~mask)) for mask in masks
        )
        return [
            path.select_penalty(train.select_outputs(group), validation.select_outputs(group))
            for path, group in zip(paths, hidden, strict=True)
        ]

    def solve(moments: Moments, ridges: list[RidgeFit]) -> Tensor:
        weights = torch.zeros_like(moments.xy)
        for group, ridge in zip(hidden, ridges, strict=True):
            weights[:, group] = ridge.solve(moments.select_outputs(group))
        return weights

    present = tune_groups(np.ones(1))
    decaying_priors = [
        np.append(1, scale / np.arange(1, task.lags)) for scale in (0.15, 0.5) if task.lags > 1
    ]
    best = min([present, *map(tune_groups, decaying_priors)], key=lambda ridges: sum(c.error for c in ridges))
    tuning = {"gaussian_conditional": {"penalty": [ridge.penalty for ridge in present]}}
    baselines = {"gaussian_conditional": solve(train, present)}
    return LinearFit(baselines, torch.zeros_like(train.xy), [partial(solve, ridges=best)], tuning)


def fit_stimulus(task: Task, train: Moments, validation: Moments, peak: int) -> LinearFit:
    windows = [np.eye(STIMULUS_WINDOW)[:, first:stop] for first in (0, 1, 2) for stop in (4, 7, 10, 16)]
    lagged = select_best_fit(
        RidgePath(train, validation, build_prior_factor(task, [], window)).select_penalty(train, validation)
        for window in windows
    )
    smooth = (
        path.select_penalty(train, validation)
        for path in _build_stimulus_paths(task, train, validation, peak)
    )
    best = select_best_fit([lagged, *smooth])
    lags = lagged.basis.stimulus.shape[1] // task.features
    tuning = {"lagged_ridge": {"penalty": lagged.penalty, "lags": lags}}
    return LinearFit({"lagged_ridge": lagged.solve(train)}, best.solve(train), [best.solve], tuning)


FIT_FUNCTIONS = {"forecast": fit_forecast, "masked": fit_masked, "stimulus": fit_stimulus}
