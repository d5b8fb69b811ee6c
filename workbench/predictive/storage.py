"""The stored format of a network: one variable for each parameter, and its constructor options as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.validation import validate_format_version

FORMAT_VERSION = 1


def encode_network(name: str, options: Mapping[str, Any], parameters: Mapping[str, np.ndarray]) -> xr.Dataset:
    """Return `parameters` as variables prefixed by `name`, so that a result can hold several networks."""
    variables = {}
    for key, array in parameters.items():
        parameter, level = key.split("_")
        row_dim = f"{name}_layer_{level}"
        column_dim = f"{name}_layer_{int(level) - 1}" if parameter == "weights" else f"{row_dim}_column"
        variables[f"{name}_{key}"] = xr.Variable((row_dim, column_dim)[: array.ndim], array)
    layout = json.dumps({"version": FORMAT_VERSION, **options}, default=np.generic.item)
    variables[f"{name}_bias_0"].attrs["layout"] = layout
    return xr.Dataset(variables)


def decode_network(dataset: xr.Dataset, name: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the constructor options and the parameters of the network called `name`."""
    names = [str(key).removesuffix("_bias_0") for key in dataset if "layout" in dataset[key].attrs]
    if not names:
        raise WorkbenchError("this dataset holds no network")
    if name not in names:
        raise make_choice_error("network", name, names)
    options = json.loads(dataset[f"{name}_bias_0"].attrs["layout"])
    validate_format_version("network", options.pop("version"), FORMAT_VERSION)
    keys = [str(key) for key in dataset if str(key).startswith(f"{name}_")]
    return options, {key.removeprefix(f"{name}_"): dataset[key].values for key in keys}
