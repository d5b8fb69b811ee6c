"""A fitted model as plain arrays: its parameters in the data's units, and its sufficient statistics."""

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.dmbd.data import Standardizers
from workbench.dmbd.parameters import STORED_STATISTIC_NAMES, ModelSpec, SufficientStatistics
from workbench.evaluation.scaling import Standardizer

_STATISTIC_DIMS = {
    "emission": ("role", "emission_term", "emission_term_column"),
    "dynamics": ("dynamics_term", "dynamics_term_column"),
    "start": ("start_term", "start_term_column"),
    "moves": ("matrix", "role", "next_role"),
    "first_roles": ("role",),
}
_STANDARDIZER_DIMS = ("feature", "control", "regressor")
_LATENT_MATRIX_DIMS, _TRANSITION_DIMS = ("latent", "latent_column"), ("role", "next_role")


def _unstandardize_affine(
    slope: np.ndarray, bias: np.ndarray, standardizer: Standardizer
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope and bias of the same affine map, for inputs in the data's units."""
    varies, full_slope = standardizer.varies, np.zeros((*slope.shape[:-1], len(standardizer.scale)))
    full_slope[..., varies] = slope / standardizer.scale[varies]
    return full_slope, bias - full_slope[..., varies] @ standardizer.mean[varies]


def compute_parameters(
    spec: ModelSpec, statistics: SufficientStatistics, standardizers: Standardizers
) -> xr.Dataset:
    """Return the posterior means. A covariance is the inverse of the mean precision."""
    emission, dynamics, initial_state, transitions, initial_roles = spec.compute_posterior(statistics)
    n, to_data_units = spec.latent_count, np.diag(standardizers.y.scale)[:, standardizers.y.varies]
    emission_weights, dynamics_weights = to_data_units @ emission.mean, dynamics.mean
    D, d = _unstandardize_affine(
        emission_weights[..., n:-1], emission_weights[..., -1] + standardizers.y.mean, standardizers.r
    )
    B, b = _unstandardize_affine(dynamics_weights[:, n:-1], dynamics_weights[:, -1], standardizers.u)
    R = to_data_units @ np.linalg.inv(emission.precision) @ to_data_units.T
    per_part = spec.settings.transitions == "per_part"
    return xr.Dataset(
        {
            "A": (_LATENT_MATRIX_DIMS, dynamics_weights[:, :n]),
            "B": (("latent", "control"), B),
            "b": ("latent", b),
            "Q": (_LATENT_MATRIX_DIMS, np.linalg.inv(dynamics.precision)),
            "m0": ("latent", initial_state.mean[:, 0]),
            "P0": (_LATENT_MATRIX_DIMS, np.linalg.inv(initial_state.precision)),
            "C": (("role", "feature", "latent"), emission_weights[..., :n]),
            "D": (("role", "feature", "regressor"), D),
            "d": (("role", "feature"), d),
            "R": (("role", "feature", "feature_column"), R),
            "P": (("channel", *_TRANSITION_DIMS), transitions.mean)
            if per_part
            else (_TRANSITION_DIMS, transitions.mean[0]),
            "p0": ("role", initial_roles.mean),
        },
        {
            "role_class": ("role", spec.structure.role_class),
            "latent_class": ("latent", spec.structure.latent_class),
        },
    )


def pack_statistics(
    statistics: SufficientStatistics,
    standardizers: Standardizers,
    earlier_statistics: SufficientStatistics | None,
) -> xr.Dataset:
    """Return the arrays that `unpack_statistics` reads."""
    variables = {
        f"{prefix}_{name}": (_STATISTIC_DIMS[name], value)
        for prefix, sums in (("sum", statistics), ("earlier", earlier_statistics))
        if sums
        for name, value in zip(STORED_STATISTIC_NAMES, sums, strict=True)
    }
    for axis, standardizer in zip(_STANDARDIZER_DIMS, standardizers, strict=True):
        variables |= {
            f"{axis}_centre": ((axis,), standardizer.mean),
            f"{axis}_spread": ((axis,), standardizer.scale),
        }
    return xr.Dataset(variables)


def unpack_statistics(
    dataset: xr.Dataset,
) -> tuple[SufficientStatistics, Standardizers, SufficientStatistics | None]:
    if "sum_emission" not in dataset or "model_format" not in dataset.attrs:
        raise WorkbenchError("this dataset holds no DMBD model; give a result of dmbd, or of DMBD.to_dataset")
    standardizers = (
        Standardizer(dataset[f"{axis}_centre"].values, dataset[f"{axis}_spread"].values)
        for axis in _STANDARDIZER_DIMS
    )

    def read_statistics(prefix: str) -> SufficientStatistics:
        return SufficientStatistics(*(dataset[f"{prefix}_{name}"].values for name in STORED_STATISTIC_NAMES))

    return (
        read_statistics("sum"),
        Standardizers(*standardizers),
        read_statistics("earlier") if "earlier_emission" in dataset else None,
    )
