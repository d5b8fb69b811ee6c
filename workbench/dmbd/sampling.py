"""Draw data from the model."""

import numpy as np
import xarray as xr

from workbench.dmbd.labelling import PART_DIMS
from workbench.inference.trajectories import factor_covariance, propagate_states


def sample_recording(
    parameters: xr.Dataset, u: np.ndarray, r: np.ndarray, part_count: int, rng: np.random.Generator
) -> xr.Dataset:
    """Return a sample. `u` is (trial, time, control) and `r` is (trial, time, part or 1, regressor)."""
    A, B, b, Q, m0, P0, C, D, d, R, P, p0 = (
        parameters[name].values for name in ("A", "B", "b", "Q", "m0", "P0", "C", "D", "d", "R", "P", "p0")
    )
    trial_count, step_count = u.shape[:2]
    noise = rng.standard_normal((trial_count, step_count, len(A)))
    role = np.empty((trial_count, step_count, part_count), np.int16)
    state_input = np.roll(noise, -1, axis=1) @ factor_covariance(Q).T + u @ B.T + b
    x = propagate_states(A[None], m0 + noise[:, 0] @ factor_covariance(P0).T, state_input)
    role[:, 0] = rng.choice(len(p0), (trial_count, part_count), p=p0)
    cumulative = P.cumsum(axis=-1)
    cumulative = np.broadcast_to(cumulative / cumulative[..., -1:], (part_count, len(p0), len(p0)))
    for t in range(1, step_count):
        thresholds = cumulative[np.arange(part_count), role[:, t - 1]]
        role[:, t] = (rng.random((trial_count, part_count, 1)) >= thresholds).sum(axis=2)

    y, r = rng.standard_normal((*role.shape, d.shape[1])), np.broadcast_to(r, (*role.shape, r.shape[3]))
    for k, noise_factor in enumerate(factor_covariance(R)):
        index = np.nonzero(role == k)
        y[index] = y[index] @ noise_factor.T + (x @ C[k].T)[index[:2]] + r[index] @ D[k].T + d[k]
    variables = {
        "signal": ((*PART_DIMS, "feature"), y),
        "true_label": (PART_DIMS, parameters["role_class"].values[role]),
        "true_role": (PART_DIMS, role),
        "true_latent": (("trial", "time", "latent"), x),
    }
    return xr.Dataset(variables, {"feature": parameters["feature"].values}, {"simulated": 1})
