"""The example recordings: the bundled real ones, and each study's own."""

from functools import cache

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.paths import get_bundled_directory
from workbench.core.registry import get_studies
from workbench.core.study import Example


def _read_bundled_table(file_name: str, time_units: str, units: str) -> xr.Dataset:
    table = pd.read_csv(get_bundled_directory("data") / file_name, index_col=0)
    coords = {"time": ("time", table.index.to_numpy(), {"units": time_units}), "channel": list(table.columns)}
    return xr.Dataset({"signal": (("time", "channel"), table.to_numpy(np.float64), {"units": units})}, coords)


_BUNDLED_EXAMPLES = {
    "resting-fmri": Example(
        "Resting fMRI, 31 signals",
        "From nitime (BSD 3-clause), the NIPY developers.",
        lambda: _read_bundled_table("resting-fmri.csv", "s", "a.u."),
    ),
    "nile": Example(
        "The Nile's yearly flow",
        "Public domain, as distributed with statsmodels.",
        lambda: _read_bundled_table("nile.csv", "year", "10⁸ m³"),
    ),
}


@cache
def get_examples() -> dict[str, Example]:
    """Return the bundled examples and those of every installed study, by name."""
    study_examples = [study.examples for study in get_studies().values()]
    return _BUNDLED_EXAMPLES | {name: example for group in study_examples for name, example in group.items()}
