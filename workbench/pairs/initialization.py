"""Factor the tuned linear fit into the pair operator's paths, and refit it without each fold.

A network that is trained on in-sample linear predictions overweights them. So each training
window is shown with the weights that were fitted without its fold. The same refits give the jackknife.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.core.backend import to_numpy
from workbench.core.errors import WorkbenchError
from workbench.core.progress import Progress
from workbench.evaluation.ridge import Moments
from workbench.pairs import linear
from workbench.pairs.linear import LinearFit, get_self_weights
from workbench.pairs.rls import RlsPrior
from workbench.pairs.split import Span
from workbench.pairs.tasks import Task, make_missing_data_error

MAX_FOLDS = 10
RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
Weights = dict[str, Tensor]  # named as the pair operator's parameters


@dataclass
class Initialization:
    weights: Weights
    shifts: Weights  # from `weights` to each fold's refit, with a leading axis of folds
    dense: Tensor  # the same prediction, on `Task.build_design_matrix`'s regressors
    rank_groups: np.ndarray | None = None  # for masking: the group of parcels that each factor predicts
    resampled: np.ndarray | None = None  # (fold, target, source): the map at full rank
    resample_time_reversed: Callable[[], np.ndarray] | None = None  # like `resampled`, for a forecast
    rls_prior: RlsPrior | None = None  # for a forecast with pairs


def make_folds(task: Task) -> list[list[Span]]:
    label = "segment" if task.name == "stimulus" else "subject"
    units = list(task.group_spans("train", label, min_level_count=4).values())
    if len(units) < 2:
        raise make_missing_data_error("training")
    return [[p for unit in units[n::MAX_FOLDS] for p in unit] for n in range(min(len(units), MAX_FOLDS))]


def split_weights(task: Task, weights: Tensor) -> tuple[Weights, Tensor]:
    """Return the self-lag and stimulus weights by name, and the remaining weights between parcels."""
    cross_weights = weights.clone()
    named_weights = {"drive": weights[task.signal_column_count :]} if task.features else {}
    cross_weights[task.signal_column_count :] = 0
    if task.name == "forecast":
        named_weights["own"] = get_self_weights(task, weights)
        get_self_weights(task, cross_weights).zero_()
    elif task.name == "stimulus":
        named_weights["own"] = weights.new_ones(1, 1, task.dataset.parcels)
    return named_weights, cross_weights


def sum_lags(task: Task, weights: Tensor) -> Tensor:
    """Return the nearest horizon's weights between parcels, summed over lags, as (target, source)."""
    parcels = task.dataset.parcels
    return weights[: task.signal_column_count, :parcels].unflatten(0, (-1, parcels)).sum(dim=0).T


def _compute_log_variance(task: Task, train: Moments, weights: Tensor) -> Tensor:
    variance = train.residualize(weights).yy / train.row_count
    return variance.clamp(min=1e-4).log().reshape(-1, task.dataset.parcels)


def initialize_without_pairs(
    task: Task, fit: LinearFit, train: Moments, paired: Initialization | None
) -> Initialization:
    weights = split_weights(task, fit.unpaired)[0] | {
        "log_variance": _compute_log_variance(task, train, fit.unpaired)
    }
    return Initialization(weights, paired.shifts if paired and task.name == "stimulus" else {}, fit.unpaired)


class Reduction(NamedTuple):
    """Weights W become (W·encode)·decodeᵀ. Both are (output, rank)."""

    encode: Tensor
    decode: Tensor
    groups: np.ndarray | None = None

    def apply(self, weights: Tensor) -> Tensor:
        return weights @ self.encode @ self.decode.T


def reduce_rank(
    weights: Tensor, train: Moments, residual: Moments, rank: int | None, covariance: Tensor | None = None
) -> Reduction:
    """Fit a reduced-rank regression: keep the output directions in which `weights` predict most.

    Outputs are first whitened by the parcels' `covariance`, or strong shared noise would dominate weak
    coupling. Without a `rank`, it is the one that best predicts the validation `residual`.
    """
    if covariance is None:
        covariance = torch.eye(weights.shape[1], device=weights.device)
    parcels, (eigenvalues, eigenvectors) = len(covariance), torch.linalg.eigh(covariance.double())
    whiten, unwhiten = (
        (eigenvectors * (eigenvalues + 0.3) ** power @ eigenvectors.T).to(weights.dtype)
        for power in (-0.5, 0.5)
    )
    whitened = (weights.reshape(-1, parcels) @ whiten).reshape(weights.shape)
    leading = torch.linalg.eigh(whitened.T @ (train.xx @ whitened))[1].flip(1)
    leading = leading[:, : rank or min(parcels, RANKS[-1])]
    blocks = leading.reshape(-1, parcels, leading.shape[1])
    encode, decode = ((matrix @ blocks).reshape(leading.shape) for matrix in (whiten, unwhiten))
    if rank is None:
        sources, ranks = weights @ encode, np.minimum(RANKS, leading.shape[1])
        terms = (sources.T @ residual.xx @ sources) * (decode.T @ decode)
        terms -= 2 * torch.diag((sources * (residual.xy @ decode)).sum(dim=0))
        errors = to_numpy(terms.double().cumsum(0).cumsum(1).diagonal())
        rank = int(ranks[errors[ranks - 1].argmin()])
    return Reduction(encode[:, :rank], decode[:, :rank])


def _fit_reduction(
    task: Task, full: Tensor, train: Moments, validation: Moments, rank: int | None
) -> Reduction:
    parcels, cross_weights = task.dataset.parcels, split_weights(task, full)[1]
    if task.name == "stimulus":
        return reduce_rank(full, train, validation, rank)
    if task.groups is None:
        covariance = train.xx[:parcels, :parcels] / train.row_count
        return reduce_rank(
            cross_weights, train, validation.residualize(full - cross_weights), rank, covariance
        )
    # Each hidden group has factors of its own, by default as many as it has parcels.
    blocks, factor_groups = [], []
    for group in np.unique(task.groups):
        hidden = task.to_device(np.flatnonzero(task.groups == group))
        encode, decode, _ = reduce_rank(
            cross_weights[:, hidden], train, validation.select_outputs(hidden), rank or parcels
        )
        blocks.append(full.new_zeros(2, parcels, encode.shape[1]))
        blocks[-1][:, hidden] = torch.stack([encode, decode])
        factor_groups += [group] * encode.shape[1]
    encode, decode = torch.cat(blocks, dim=2)
    return Reduction(encode, decode, np.array(factor_groups))


def _factorize(
    task: Task, full: Tensor, train: Moments, validation: Moments, rank: int | None
) -> tuple[Initialization, Reduction]:
    parcels, (weights, cross_weights) = task.dataset.parcels, split_weights(task, full)
    reduction = _fit_reduction(task, full, train, validation, rank)
    if task.name == "stimulus":
        # The pair path pools the drive across parcels: it shrinks the drive towards its leading components.
        change = reduction.apply(full) - full
        fraction = min(
            (0, 0.25, 0.5, 0.75, 1), key=lambda fraction: validation.compute_mse(full + fraction * change)
        )
        weights |= {"own": (1 - fraction) * weights["own"], "right": fraction * reduction.encode[None]}
        dense = full + fraction * change
    else:
        weights["right"] = (cross_weights[: task.signal_column_count] @ reduction.encode).reshape(
            task.lags, parcels, -1
        )
        dense = full - cross_weights + reduction.apply(cross_weights)
    weights["left"] = reduction.decode.reshape(-1, parcels, reduction.decode.shape[1])
    return Initialization(weights, {}, dense, reduction.groups), reduction


def _resample_time_reversed_map(task: Task, refit: linear.Refit, folds: list[list[Span]]) -> np.ndarray:
    """Return the full-rank map of the time-reversed signal without each fold, (fold, target, source)."""
    train = linear.compute_moments(task, task.dataset.split.spans["train"], reverse_time=True)
    held_out = (linear.compute_moments(task, fold, reverse_time=True) for fold in folds)
    return to_numpy(torch.stack([sum_lags(task, refit(train - moments)) for moments in held_out]))


def initialize_with_pairs(
    task: Task,
    fit: LinearFit,
    train: Moments,
    validation: Moments,
    rank: int | None,
    folds: list[list[Span]],
    progress: Progress,
) -> Initialization:
    """Return the best reduced-rank fit, with its refits without each of `folds`."""
    parcels = task.dataset.parcels
    if rank and rank > parcels:
        raise WorkbenchError(
            f"pair_rank={rank} is more than the {parcels} parcels; choose {parcels} or fewer"
        )
    candidates = ((*_factorize(task, refit(train), train, validation, rank), refit) for refit in fit.refits)
    best, reduction, refit = min(candidates, key=lambda candidate: validation.compute_mse(candidate[0].dense))
    best.weights["log_variance"] = _compute_log_variance(task, train, best.dense)

    shifts: dict[str, list[Tensor]] = {}
    resampled = []
    for index, fold in enumerate(folds):
        progress(f"{task.name}: resampling", index, len(folds))
        refitted, cross_weights = split_weights(task, refit(train - linear.compute_moments(task, fold)))
        if task.name != "stimulus":
            sources = cross_weights[: task.signal_column_count] @ reduction.encode
            refitted["right"] = sources.unflatten(0, (task.lags, parcels))
            resampled.append(sum_lags(task, cross_weights))
        for name in refitted.keys() & {"drive", "right"}:
            shifts.setdefault(name, []).append(refitted[name] - best.weights[name])
    best.shifts = {name: torch.stack(values) for name, values in shifts.items()}
    best.resampled = to_numpy(torch.stack(resampled)) if resampled else None
    if task.name == "forecast":
        best.resample_time_reversed = partial(_resample_time_reversed_map, task, refit, folds)
    return best
