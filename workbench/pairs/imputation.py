"""Causal imputation of missing inputs, each from the same parcel's latest observation.

It uses no later step and no other parcel, so it leaks into neither a forecast nor a masked parcel.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

IMPUTATION_LAGS = 8  # a value further than this from an observation is imputed as the mean
_OBSERVED_ZERO = 1e-12


def encode_missing(values: np.ndarray) -> np.ndarray:
    """Return centred `values` with 0 for each NaN, and for nothing else."""
    return np.where(np.isnan(values), 0, np.where(values == 0, _OBSERVED_ZERO, values))


def compute_autocorrelation(blocks: Iterable[Tensor]) -> Tensor:
    """Return the autocorrelation at lags 1 to `IMPUTATION_LAGS`, (lag, parcel), over observed pairs of steps.

    `blocks` are centred, (window, time, parcel), with 0 for a missing value.
    """

    def compute_sums(block: Tensor) -> Tensor:
        values = torch.stack([block, block.square(), block.sign().abs()])
        partners = values[[0, 2, 1]]
        lags = range(1, IMPUTATION_LAGS + 1)
        return torch.stack([(values[:, :, lag:] * partners[:, :, :-lag]).sum(dim=(1, 2)) for lag in lags], 1)

    products, later_squares, earlier_squares = torch.stack(list(map(compute_sums, blocks))).sum(dim=0)
    return 2 * products / (later_squares + earlier_squares).clamp(min=1e-30)


def impute_missing(signal: Tensor, autocorrelation: Tensor) -> Tensor:
    """Return `signal`, (..., time, parcel), with each 0 replaced by its conditional mean.

    That is the parcel's latest observation, times the `autocorrelation` at its lag.
    """
    if signal.is_cpu and signal.count_nonzero() == signal.numel():  # on a GPU, the check would synchronise
        return signal
    steps = torch.arange(signal.shape[-2], device=signal.device)[:, None]
    latest_steps = (steps * (signal != 0)).cummax(dim=-2).values
    one = torch.ones_like(autocorrelation[:1])
    gains, parcels = torch.cat([one, autocorrelation, 0 * one]), torch.arange(one.shape[1], device=one.device)
    return signal.gather(-2, latest_steps) * gains[(steps - latest_steps).clamp(max=len(gains) - 1), parcels]
