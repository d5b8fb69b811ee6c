"""The `long_ar` baseline: each parcel's autoregression, plus a long filter that all parcels share.

A high-pass filter makes a signal predictable from its distant past, in the same way in every parcel.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.evaluation.ridge import Moments, RidgePath, select_best_fit
from workbench.pairs.layers import apply_autoregression
from workbench.pairs.scoring import Predictor, make_autoregressive_predictor
from workbench.pairs.tasks import Task

_LAG_COUNTS = (8, 16, 32, 64)
_MAX_FITTED_PARCELS = 64  # enough rows for the shared weights


def fit_long_ar(task: Task, autoregression: Tensor) -> tuple[Predictor, dict[str, Any]]:
    """Return `autoregression` with a ridge filter fitted to its residuals, and the filter's tuning."""
    max_lags = _LAG_COUNTS[-1]
    fitted = ..., slice(None, None, -(-task.dataset.parcels // _MAX_FITTED_PARCELS))

    def iterate_blocks(role: str) -> Iterator[tuple[Tensor, Tensor]]:
        for span in task.dataset.split.spans[role]:
            batch = task.build_batch([span])
            signal, is_scored = task.impute_inputs(batch.signal)[fitted], batch.is_scored[fitted]
            residuals = batch.target[fitted] - apply_autoregression(autoregression[fitted], signal)
            padded = functional.pad(signal, (0, 0, max_lags - 1, 0)).flatten()
            history = padded.unfold(0, signal.numel(), signal.shape[2])  # (lag, time × parcel), oldest first
            yield (history * is_scored[0].flatten().float()).T, (residuals * is_scored).flatten(1).T

    train, validation = (Moments.from_blocks(iterate_blocks(role)) for role in ("train", "validation"))
    newest_first = torch.eye(max_lags, dtype=torch.float64, device=task.device).flip(0)
    ridge = select_best_fit(
        RidgePath(train, validation, newest_first[:, :count]).select_penalty(train, validation)
        for count in _LAG_COUNTS
    )
    lags = ridge.basis.shape[1]
    shared = ridge.solve(train).flip(0)[:lags].T.float()
    weights = functional.pad(autoregression, (0, 0, 0, lags - task.lags)) + shared[..., None]
    return make_autoregressive_predictor(task, weights), {"penalty": ridge.penalty, "lags": lags}
