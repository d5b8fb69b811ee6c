"""Recursive least squares (RLS) on a forecast's errors within one run, in its dual form.

With regressors X and X·Xᵀ + penalty·I = L·Lᵀ, ridge on the errors e of rows 0 to s predicts row t as
Σ_{r ≤ s} L[t, r] (L⁻¹e)[r]. One Cholesky factor thus replaces the recursion, at a cost linear in parcels.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.pairs.layers import shift_steps
from workbench.pairs.tasks import Batch

WHITENING_RANK = 128
FED_BACK_GAIN = 0.5  # of the correction in a rollout's later steps, where its estimation error compounds
_SIGNAL_WEIGHT, _VARIANCE_FLOOR = 0.5, 0.2
_WHITENING_POWER = 0.25  # 0.5 would whiten fully
_BLOCK_STEPS = 1024  # a correction uses its own block and the previous one
_MASKED_PENALTY = 1e12  # gives a row no weight
_LAG_DECAYS = (0, 1, 2, 3)
_PENALTIES = (0.25, 0.5, 1.0, 1.5, 2.5, 5.0, 10.0, 30.0, 100.0, None)


class RlsPrior(NamedTuple):
    lag_variances: Sequence[float]  # the prior variance of the weights at each lag
    penalties: Sequence[float | None]  # by horizon; None is no correction


def fit_whitening(covariance: Tensor) -> Tensor:
    """Return B, (parcel, rank), such that x − x·B·Bᵀ has its leading principal components attenuated."""
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.double())
    variances = eigenvalues[-WHITENING_RANK:] + 0.1
    gains = (variances / variances[0]) ** -_WHITENING_POWER
    return (eigenvectors[:, -WHITENING_RANK:] * (1 - gains).clamp(min=0).sqrt()).float()


def build_regressors(signal: Tensor, errors: Tensor, whitening: Tensor) -> Tensor:
    """Return the operator's regressors: the observed one-step `errors` and the imputed `signal`.

    Both are partly whitened. Each step is then normalised, so that a motion spike has bounded leverage.
    """
    parts = torch.stack([errors, _SIGNAL_WEIGHT * signal], dim=2)
    regressors = (parts - parts @ whitening @ whitening.T).flatten(2)
    return regressors * (regressors.square().mean(dim=2, keepdim=True) + _VARIANCE_FLOOR).rsqrt()


def _compute_gram(regressors: Tensor, lag_variances: Sequence[float]) -> Tensor:
    """Return X·Xᵀ, (window, time, time), where X holds `regressors` at each lag."""
    products = regressors.double() @ regressors.double().mT
    gram = lag_variances[0] * products
    for lag, variance in enumerate(lag_variances[1:], 1):
        gram[:, lag:, lag:].add_(products[:, :-lag, :-lag], alpha=variance)
    return gram


def _solve_block(gram: Tensor, signal: Tensor, forecast: Tensor, horizon: int, penalty: float) -> Tensor:
    """Only the factorisation needs float64, because an outlier can make `gram` ill-conditioned."""
    target = shift_steps(signal, -horizon)
    is_observed = target.sign().abs_()
    penalized = gram.clone()
    penalized.diagonal(dim1=1, dim2=2).add_(torch.where(is_observed.sum(dim=2) > 0, penalty, _MASKED_PENALTY))
    factor = torch.linalg.cholesky_ex(penalized.mT).L.to(signal.dtype)  # .mT is LAPACK's layout
    innovations = torch.linalg.solve_triangular(factor, (target - forecast) * is_observed, upper=False)
    return factor.mT.triu(horizon).mT @ innovations


@torch.no_grad()
def compute_rls_correction(
    signal: Tensor, regressors: Tensor, forecast: Tensor, horizons: Sequence[int], prior: RlsPrior
) -> Tensor:
    """Return the correction to `forecast`, (horizon, window, time, parcel), from the errors known by then.

    `signal` and `regressors` are (window, time, parcel). A zero in `signal` is a missing value.
    """
    correction = signal.new_zeros(forecast.shape)
    penalties = {index: penalty for index, penalty in enumerate(prior.penalties[: len(horizons)]) if penalty}
    for start in range(0, signal.shape[1] if penalties else 0, _BLOCK_STEPS):
        steps = slice(max(0, start - _BLOCK_STEPS), start + _BLOCK_STEPS)
        gram = _compute_gram(regressors[:, steps], prior.lag_variances)
        for index, penalty in penalties.items():
            block = _solve_block(gram, signal[:, steps], forecast[index, :, steps], horizons[index], penalty)
            correction[index, :, start : steps.stop] = block[:, start - steps.start :]
    return correction


def select_prior(
    batch: Batch, regressors: Tensor, forecasts: Sequence[Tensor], horizons: Sequence[int], lags: int
) -> tuple[int, RlsPrior]:
    """Return the index of the forecast with the least corrected one-step error on `batch`, and its prior.

    The error has one minimum in the penalty, so each search descends from the previous one's result.
    """
    total_variance = float(regressors.square().sum() / (batch.signal != 0).any(dim=2).sum())
    profiles = (np.arange(1.0, lags + 1) ** -decay for decay in _LAG_DECAYS)
    priors = dict.fromkeys(tuple((profile / profile.sum() / total_variance).tolist()) for profile in profiles)
    get_gram = lru_cache(1)(lambda lag_variances: _compute_gram(regressors, lag_variances))

    def select_penalty(
        forecast: Tensor, variances: Sequence[float], index: int, best: int
    ) -> tuple[float, int]:
        @cache
        def compute_error(penalty: float | None) -> float:
            mean = forecast[index]
            if penalty:
                mean = mean + _solve_block(get_gram(variances), batch.signal, mean, horizons[index], penalty)
            return float(((mean - batch.target[index]) * batch.is_scored[index]).square().sum())

        for direction in (-1, 1):
            while 0 <= best + direction < len(_PENALTIES) and (
                compute_error(_PENALTIES[best + direction]) < compute_error(_PENALTIES[best])
            ):
                best += direction
        return compute_error(_PENALTIES[best]), best

    fits, best = [], len(_PENALTIES) - 1
    for variances in priors:
        for candidate, forecast in enumerate(forecasts):
            error, best = select_penalty(forecast, variances, 0, best)
            fits.append((error, candidate, variances, best))
    _, candidate, variances, best = min(fits)
    penalties = [_PENALTIES[best]]
    for index in range(1, len(horizons)):
        best = select_penalty(forecasts[candidate], variances, index, best)[1]
        penalties.append(_PENALTIES[best])
    return candidate, RlsPrior(list(variances), penalties)
