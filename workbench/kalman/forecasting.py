"""Forecasts after each trial's end, by filtering through future steps whose observations are missing."""

from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_size
from workbench.kalman.labels import align_inputs
from workbench.kalman.parameters import PARAMETER_AXES, Parameters, compute_projected_variance
from workbench.kalman.sequences import Sequences, validate_inputs


def _append_future(model: Parameters, past: Sequences, future: tuple, future_u: Any) -> Sequences:
    """Return `past` with missing observations and `future_u` at the (trial, step) indices `future`."""
    (trial_count, steps), past_steps = future[1].shape, int(past.trial_lengths.max())
    shape = trial_count, past_steps + steps
    y, u = np.full((*shape, model.channels), np.nan), np.zeros((*shape, model.inputs))
    y[:, :past_steps], u[:, :past_steps] = past.y[:, :past_steps], past.u[:, :past_steps]
    y[future] = np.nan
    if future_u is not None:
        inputs = validate_inputs(
            align_inputs(future_u, model.schema), np.full(trial_count, steps), steps, "future_u"
        )
        if inputs.shape[2] != model.inputs:
            raise WorkbenchError(f"the model takes {model.inputs} inputs but future_u has {inputs.shape[2]}")
        u[future] = inputs
    elif model.inputs:
        raise WorkbenchError(f"the model has inputs, so a forecast needs future_u with {steps} rows")
    return Sequences(y, u, past.trial_lengths + steps)


def compute_forecast(
    model: Parameters, past: Sequences, steps: int, future_u: Any, full_cov: bool
) -> xr.Dataset:
    """Return the Dataset of `StateSpace.forecast`."""
    largest_shape = len(past.y), steps, model.channels, model.channels if full_cov else model.states
    advice = "forecast fewer steps" + (", or set full_cov=False" if full_cov else "")
    validate_size(largest_shape, "the forecast", advice=advice)
    future = np.arange(len(past.y))[:, None], past.trial_lengths[:, None] + np.arange(steps)
    data = _append_future(model, past, future, future_u)
    model.validate_data(data, allow_extra_steps=True)
    posterior, _ = model.infer_posterior(data, smooth=False)
    mean, cov = posterior.mean[future], posterior.cov[posterior.cov_index[future]]
    if not np.isfinite(cov).all():
        raise WorkbenchError("there are too few observations to determine the diffuse initial state")
    C, R = (getattr(model, name)[future[1] if name in model.varying else ...] for name in "CR")
    offset = np.broadcast_to(model.compute_offset("D", "d", data.u), data.y.shape)[future]
    if "C" in model.varying:
        variance = (C @ cov * C).sum(axis=-1)
    else:  # trials with the same gaps share their covariances
        used_indices, index = np.unique(posterior.cov_index[future], return_inverse=True)
        variance = compute_projected_variance(C, posterior.cov[used_indices])[index]
    axes = ("trial", "horizon")
    variables = {
        "state_mean": ((*axes, "state"), mean),
        "state_cov": ((*axes, *PARAMETER_AXES["Q"]), cov),
        "observation_mean": ((*axes, "channel"), (C @ mean[..., None])[..., 0] + offset),
        "observation_sd": ((*axes, "channel"), np.sqrt(variance + np.diagonal(R, 0, -2, -1))),
    }
    if full_cov:
        variables["observation_cov"] = (*axes, *PARAMETER_AXES["R"]), C @ cov @ C.mT + R
    return xr.Dataset(variables, {"horizon": np.arange(1, steps + 1), **past.get_coords("trial", "channel")})
