"""Writing results and recordings."""

import os
from pathlib import Path

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.io.netcdf import dump_netcdf, get_dataset_kind
from workbench.io.output_file import OutputFile
from workbench.io.relocation import list_recorded_inputs


def save(result: xr.Dataset, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a result or a recording as one netCDF-4 file, which `workbench.load` reads back.

    Parameters
    ----------
    result : xarray.Dataset
        A result or a recording. Its attributes must be numbers or text.
    path : str or path
        The output file. An existing one of the same kind (result, sweep, model or recording) is replaced
        atomically, so a failed write leaves it unchanged.
    overwrite : bool, default False
        Also replace a file of another kind, or a read-only one.

    Returns
    -------
    pathlib.Path
        The path of the written file.

    Raises
    ------
    WorkbenchError
        If ``path`` is the file that the data were read from, or needs ``overwrite``, or an attribute cannot
        be stored.
    """
    if not isinstance(result, xr.Dataset):
        raise WorkbenchError(
            f"save takes a result or a recording, then a path; it got {type(result).__name__}"
        )
    for attrs in (result.attrs, *(variable.attrs for variable in result.variables.values())):
        for name, value in attrs.items():
            if np.asarray(value).dtype.kind in "bO":
                raise WorkbenchError(f"the attribute {name}={value!r} cannot be saved; use a number or text")
    inputs = list_recorded_inputs(result.attrs)
    output = OutputFile(path, get_dataset_kind(result), inputs, overwrite=overwrite, suffix=".nc")
    with output.write() as temporary_path:
        dump_netcdf(result, temporary_path)
    return output.path
