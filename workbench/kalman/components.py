"""The principal latents: uncorrelated combinations of the states, in order of the variance they explain."""

import numpy as np
import xarray as xr

from workbench.evaluation.metrics import divide_or_nan
from workbench.inference.trajectories import factor_covariance
from workbench.kalman.model import StateSpace


def compute_principal_latents(model: StateSpace, states: np.ndarray) -> xr.Dataset:
    """Return the principal components of C x over `states` (..., state), in units of each channel's noise.

    For Poisson observations, a log rate is multiplied by the root of its mean count, which is its first-order
    effect on the count, in standard deviations.
    """
    noise_sd = np.sqrt(model.R.diagonal())
    loading = model.C * (noise_sd if model.observations == "poisson" else 1 / noise_sd)[:, None]
    states = states[~np.isnan(states[..., 0])]
    root = factor_covariance(np.atleast_2d(np.cov(states.T, bias=True)))
    channel_axes, sds, _ = np.linalg.svd(loading @ root, full_matrices=False)
    # A sign convention, so that the latents do not flip between machines.
    channel_axes *= np.where(np.cos(np.arange(model.channels)) @ channel_axes < 0, -1, 1)
    return xr.Dataset(
        {
            "latent_weights": (("state", "component"), loading.T @ channel_axes),
            "variance_explained": ("component", divide_or_nan(sds**2, (sds**2).sum())),
        },
        {"component": np.arange(1, len(sds) + 1)},
    )
