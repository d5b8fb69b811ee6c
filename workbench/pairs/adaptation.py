"""Online adaptation to the earlier errors of the same run.

It fits differences between subjects. An error made at step s for horizon h is known at s + h, and
only from then on is it used. These functions have no trainable parameters: the network gates each correction.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.pairs.layers import get_lagged_views, shift_steps

_PRIOR_STEPS = 100  # the weight, in steps, of the prior that a run is like the training set
_PRIOR_ERRORS = 20  # the same, for the size of errors
_ATTENTION_STEPS = 1024  # the attention window is between one and two times this length
_QUERY_CHUNK_STEPS = 128  # queries in one product; smaller chunks compute fewer masked entries


def compute_observed_errors(signal: Tensor, forecast: Tensor, horizons: Sequence[int]) -> Tensor:
    """Return the errors observed at each step, (horizon, window, time, parcel), with 0 where missing."""
    delayed_forecast = torch.stack(
        [
            shift_steps(horizon_forecast, horizon)
            for horizon_forecast, horizon in zip(forecast, horizons, strict=True)
        ]
    )
    return (signal - delayed_forecast) * (signal != 0)


def _compute_step_sizes(signal: Tensor) -> Tensor:
    return 1 / (torch.arange(signal.shape[1], device=signal.device)[:, None] + _PRIOR_STEPS)


def compute_autoregressive_correction(
    signal: Tensor, errors: Tensor, horizons: Sequence[int], lags: int
) -> Tensor:
    """Return the effect of one gradient step on each parcel's autoregression, over the run so far."""
    corrections, lagged = torch.zeros_like(errors), get_lagged_views(signal, max(horizons) + lags)
    for index, horizon in enumerate(horizons):
        for lag in range(lags):
            gradient = (errors[index] * lagged[horizon + lag]).cumsum(dim=1)
            corrections[index].addcmul_(gradient, lagged[lag])
    return corrections * _compute_step_sizes(signal)


def compute_cross_parcel_correction(signal: Tensor, errors: Tensor, horizons: Sequence[int]) -> Tensor:
    """Return past errors, weighted by the similarity of their input patterns to the present one.

    This is a gradient step on the weights between parcels, written as attention so that no
    parcels × parcels matrix is formed.
    """
    pattern = signal.tanh()
    pattern = torch.nn.functional.normalize(pattern - pattern.mean(dim=2, keepdim=True), dim=2)
    keys = torch.stack([shift_steps(pattern, horizon) for horizon in horizons])
    chunks = []
    for start in range(0, signal.shape[1], _QUERY_CHUNK_STEPS):
        key_start, stop = max(0, start // _ATTENTION_STEPS - 1) * _ATTENTION_STEPS, start + _QUERY_CHUNK_STEPS
        similarity = (pattern[:, start:stop] @ keys[:, :, key_start:stop].mT).tril(start - key_start)
        chunks.append(similarity @ errors[:, :, key_start:stop])
    # The similarity of unrelated patterns falls as 1/√parcels; this normalises the correction's magnitude.
    return torch.cat(chunks, dim=2) * (_compute_step_sizes(signal) * signal.shape[2] ** 0.5)


def compute_running_variance(squares: Tensor, counts: Tensor) -> Tensor:
    """Return the cumulative mean of normalised squared errors, shrunk towards a prior of 1."""
    return (squares.cumsum(dim=-2) + _PRIOR_ERRORS) / (counts.cumsum(dim=-2) + _PRIOR_ERRORS)


def compute_visible_variance(
    signal: Tensor, left: Tensor, right: Tensor, groups: Tensor, group_count: int, variance: Tensor
) -> Tensor:
    """Return, for each hidden parcel, the running error variance among the visible parcels.

    A hidden parcel's errors are unobserved, but the noise level of a subject or volume is common to parcels.
    """
    levels = []
    for is_visible in groups != torch.arange(group_count, device=groups.device)[:, None]:
        visible = signal * is_visible
        squares = (signal - visible @ right @ left.T).square() / variance
        step_squares, count = (
            (squares * (visible != 0)).sum(2, keepdim=True),
            (visible != 0).sum(2, keepdim=True),
        )
        levels.append(
            (step_squares + _PRIOR_STEPS * compute_running_variance(step_squares, count))
            / (count + _PRIOR_STEPS)
        )
    return torch.cat(levels, dim=2)[..., groups]
