"""Errors, correlations, rollouts and calibration on held-out spans."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from workbench.core.backend import to_numpy
from workbench.evaluation.metrics import divide_or_nan
from workbench.pairs.layers import apply_autoregression
from workbench.pairs.split import Span
from workbench.pairs.tasks import STIMULUS_WINDOW, WARM_UP_STEPS, Batch, Task

LEVELS = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
UNIT_AXIS, PARCEL_AXIS = 0, 2  # axes of an `ErrorStatistics`
_CALIBRATION_VALUES = 2_000_000
_ROLLOUTS, _ROLLOUT_CONTEXT = 30, 96


class Predictor(NamedTuple):
    """A model's prediction functions, each of which takes the signal and the stimulus.

    `predict` returns the mean, (horizon, window, time, parcel), and its SD or None. `predict_next_step`
    returns only the one-step forecast from the last step, (window, parcel). `predict_fed_back`, if given,
    replaces it where the last step is itself a forecast.
    """

    predict: Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]
    predict_next_step: Callable[[Tensor, Tensor], Tensor]
    predict_fed_back: Callable[[Tensor, Tensor], Tensor] | None = None


def make_linear_predictor(task: Task, weights: Tensor) -> Predictor:
    def predict(signal: Tensor, stimulus: Tensor) -> tuple[Tensor, None]:
        flat = task.build_design_matrix(task.impute_inputs(signal), stimulus) @ weights
        return flat.unflatten(2, (-1, task.dataset.parcels)).movedim(2, 0).contiguous(), None

    def predict_next_step(signal: Tensor, stimulus: Tensor) -> Tensor:
        context = np.s_[:, -max(task.lags, STIMULUS_WINDOW * bool(task.features)) :]
        design = task.build_design_matrix(task.impute_inputs(signal)[context], stimulus[context])
        return design[:, -1] @ weights[:, : task.dataset.parcels]

    return Predictor(predict, predict_next_step)


def make_autoregressive_predictor(task: Task, weights: Tensor) -> Predictor:
    """Return the predictor from each parcel's own lags, with `weights` (horizon, lag, parcel)."""

    def predict_next_step(signal: Tensor, stimulus: Tensor) -> Tensor:
        history = task.impute_inputs(signal)[:, -weights.shape[1] :].flip(1)
        return (history * weights[0, : history.shape[1]]).sum(dim=1)

    return Predictor(
        lambda signal, _: (apply_autoregression(weights, task.impute_inputs(signal)), None), predict_next_step
    )


def calibrate_intervals(task: Task, model: Predictor) -> tuple[Predictor, np.ndarray]:
    """Return the model with its SD scaled for 90% validation coverage, and the scale by horizon."""
    spans, ratios = task.dataset.split.spans["validation"], []
    stride = 1 + sum(p.steps for p in spans) * task.dataset.parcels // _CALIBRATION_VALUES
    for batch in task.iterate_batches(spans):
        mean, sd = model.predict(batch.signal, batch.stimulus)
        assert sd is not None
        ratio = torch.where(batch.is_scored, (batch.target - mean).abs() / sd, torch.nan)
        ratios.append(ratio[:, :, ::stride].flatten(1))
    factor = (np.nanquantile(to_numpy(torch.cat(ratios, dim=1)), 0.9, axis=1) / ndtri(0.95)).astype(
        np.float32
    )

    def predict(signal: Tensor, stimulus: Tensor) -> tuple[Tensor, Tensor]:
        mean, sd = model.predict(signal, stimulus)
        assert sd is not None
        return mean, sd * task.to_device(factor)[:, None, None, None]

    return model._replace(predict=predict), factor


def _compute_correlation(xy: Any, xx: Any, yy: Any) -> Any:
    """Return the correlation from sums of products, or 0 for a constant prediction."""
    return np.where(xx * yy > 1e-12, xy, 0 * xy) / np.sqrt(np.maximum(xx * yy, 1e-12))


class ErrorStatistics(NamedTuple):
    """Sums with axes (unit, horizon, parcel). Products are about each span's own means."""

    counts: np.ndarray
    squares: np.ndarray
    products: np.ndarray  # prediction × target, prediction² and target², along a leading axis
    calibration: dict[str, Any]  # at the nearest horizon; empty for a model without a variance

    def compute_mse(self, axes: tuple[int, ...]) -> np.ndarray:
        return divide_or_nan(self.squares.sum(axis=axes), self.counts.sum(axis=axes))

    def compute_correlation(self, axes: tuple[int, ...]) -> np.ndarray:
        """Return each parcel's correlation over time, averaged if `axes` includes the parcel axis."""
        r = _compute_correlation(*(self.products.sum(axis=1) if UNIT_AXIS in axes else self.products))
        is_scored = (self.counts.sum(axis=0) if UNIT_AXIS in axes else self.counts) > 0
        if PARCEL_AXIS in axes:
            return divide_or_nan(r.sum(axis=-1), is_scored.sum(axis=-1))
        return np.where(is_scored, r, np.nan)


def _sum_errors(mean: Tensor, target: Tensor, scored: Tensor) -> Tensor:
    """Return the counts, squares and products of `ErrorStatistics`, as (5, horizon, window, parcel)."""
    count = scored.sum(dim=2, keepdim=True)
    x, y = ((a - (a * scored).sum(dim=2, keepdim=True) / count.clamp(min=1)) * scored for a in (mean, target))
    error = (mean - target) * scored
    factors = (error, error), (x, y), (x, x), (y, y)
    return torch.stack([count[:, :, 0], *((a * b).sum(dim=2) for a, b in factors)])


def _sum_calibration(mean: Tensor, sd: Tensor, target: Tensor, scored: Tensor) -> Tensor:
    """Return the 3 × 3 moments of 1, the SD and the absolute error, then the count covered at each level."""
    size = (mean - target).abs()
    rows = torch.stack([scored, sd * scored, size * scored]).flatten(1).double()
    covered_counts = [(scored * (size <= z * sd)).sum() for z in ndtri(0.5 + LEVELS / 2).tolist()]
    return torch.cat([(rows @ rows.T).flatten(), torch.stack(covered_counts)])


def compute_test_statistics(
    task: Task, model: Predictor, units: Mapping[str, Sequence[Span]]
) -> ErrorStatistics:
    span_sums, calibration_sums = [], []
    for batch in task.iterate_batches([span for spans in units.values() for span in spans]):
        (mean, sd), scored = model.predict(batch.signal, batch.stimulus), batch.is_scored.float()
        span_sums.append(_sum_errors(mean, batch.target, scored))
        if sd is not None:
            calibration_sums.append(_sum_calibration(mean[0], sd[0], batch.target[0], scored[0]))
    starts = np.cumsum([0, *map(len, units.values())])[:-1]
    sums = np.add.reduceat(to_numpy(torch.cat(span_sums, dim=2).double()), starts, axis=2).swapaxes(1, 2)
    calibration = {}
    if calibration_sums and (totals := to_numpy(torch.stack(calibration_sums).sum(dim=0)))[0]:
        moments = totals[:9].reshape(3, 3)
        covariance = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:]) / totals[0]
        calibration = {
            "coverage": totals[9:] / totals[0],
            "mean_sd": moments[0, 1] / totals[0],
            "correlation": _compute_correlation(covariance[0, 1], *covariance.diagonal()),
        }
    return ErrorStatistics(sums[0], sums[1], sums[2:], calibration)


def _roll_out(model: Predictor, batch: Batch, steps: int) -> Tensor:
    """Return the squared errors and their counts at the last `steps`, as (window, 2, step)."""
    signal, context = batch.signal.clone(), batch.signal.shape[1] - steps
    for step in range(context, context + steps):
        predict = (model.predict_fed_back if step > context else None) or model.predict_next_step
        signal[:, step] = predict(signal[:, :step], batch.stimulus[:, :step])
    scored = batch.is_scored[0, :, context - 1 : -1].float()
    squares = (signal[:, context:] - batch.signal[:, context:]).square() * scored
    return torch.stack([squares.sum(dim=2), scored.sum(dim=2)], dim=1)


def compute_rollout_errors(
    task: Task, model: Predictor, units: Mapping[str, Sequence[Span]], steps: int, seed: int
) -> np.ndarray:
    """Return the error at each step when a model is fed its own one-step forecasts. The stimulus is known.

    It is the mean over the units that have a value at that step, and NaN if none has.
    """
    origins_per_unit, rng = max(4, _ROLLOUTS // len(units)), np.random.default_rng(seed)
    windows_by_size: dict[int, list[tuple[int, Span]]] = {}
    for unit, spans in enumerate(units.values()):
        context = min(_ROLLOUT_CONTEXT, (max(p.steps for p in spans) - steps) * 2 // 3)
        if context >= WARM_UP_STEPS:
            size = context + steps
            starts = [(p.trial, start) for p in spans for start in range(p.start, p.stop - size + 1)]
            chosen = (starts[i] for i in rng.permutation(len(starts))[:origins_per_unit])
            windows_by_size.setdefault(size, []).extend((unit, Span(t, s, s + size)) for t, s in chosen)
    sums = np.zeros((len(units), 2, steps))
    for unit_windows in windows_by_size.values():
        unit_indices, windows = zip(*unit_windows, strict=True)
        window_sums = torch.cat([_roll_out(model, batch, steps) for batch in task.iterate_batches(windows)])
        np.add.at(sums, list(unit_indices), to_numpy(window_sums))
    squares, counts = sums.swapaxes(0, 1)
    return divide_or_nan((squares / np.maximum(counts, 1)).sum(axis=0), (counts > 0).sum(axis=0))
