"""Fast construction of the Datasets that short filters and plans return.

The Dataset constructor merges and validates its variables, which takes longer than a 100-step filter.
"""

import numpy as np
import pandas as pd
import xarray as xr

from workbench.inference.smoother import Posterior, gather_covariances
from workbench.kalman.sequences import Sequences

Variables = dict[str, tuple[tuple[str, ...], np.ndarray]]


def build_dataset(variables: Variables, numbered_axis: str | None = None) -> xr.Dataset:
    """Return a Dataset of `variables`, whose axes must agree. `numbered_axis` is labelled from 1."""
    arrays: dict = {name: xr.Variable(*variable, fastpath=True) for name, variable in variables.items()}
    sizes: dict = {}
    for axes, values in variables.values():
        sizes.update(zip(axes, values.shape, strict=True))
    indexes: dict = {}
    if numbered_axis:
        labels = pd.Index(np.arange(1, sizes[numbered_axis] + 1), name=numbered_axis)
        indexes[numbered_axis] = xr.indexes.PandasIndex(labels, numbered_axis)
        arrays |= indexes[numbered_axis].create_variables()
    return xr.Dataset._construct_direct(arrays, set(indexes), sizes, indexes=indexes)


def label_states(data: Sequences, posterior: Posterior, loglik: float) -> xr.Dataset:
    """Return the Dataset of a filter or a smoother, with NaN on padding. It modifies `posterior`."""
    posterior.cov[0], cov_index = np.nan, posterior.cov_index
    if np.count_nonzero(cov_index[:, -1]) < len(cov_index):
        posterior.mean[~data.mask.is_valid] = np.nan
    if len(cov_index) > 1 and (cov_index == cov_index[0]).all():  # trials with the same gaps share one copy
        cov = gather_covariances(posterior.cov, cov_index[0])
        cov = np.broadcast_to(cov, (len(cov_index), *cov.shape))
    else:
        cov = gather_covariances(posterior.cov, cov_index)
    states = build_dataset(
        {
            "state_mean": (("trial", "time", "state"), posterior.mean),
            "state_cov": (("trial", "time", "state", "state_column"), cov),
            "loglik": ((), np.array(loglik)),
        }
    )
    return states.assign_coords(data.get_coords("trial", "time")) if data.coords else states
