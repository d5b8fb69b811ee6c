"""List the arrays of MATLAB files. SciPy reads v5, h5py reads v7.3 lazily, and mat-io decodes objects."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_size
from workbench.io.arrays.containers import (
    CellArray,
    Contents,
    is_self_contained,
    list_object_arrays,
    make_variable,
    validate_hdf5_datasets,
    wrap_hdf5_dataset,
)
from workbench.io.extras import import_extra
from workbench.io.selection import make_lazy_array, validate_declared_size

_MAX_CELLS = 1_000_000


def _make_object_placeholder() -> xr.Variable:
    """Return the entry for a MATLAB string, table or other object. Its stored numbers are only a handle."""
    return make_variable(np.full(2, None))


def _squeeze_matlab_array(array: xr.Variable) -> xr.Variable:
    """Drop the singleton axes with which MATLAB stores scalars and vectors."""
    if array.ndim == 2 and 0 in array.shape:
        return make_variable(np.empty(0))
    return array.squeeze() if array.ndim == 2 else array


def _add_cell_array(contents: Contents, name: str, cells: list[Any], row_count: int) -> None:
    """Add a cell array, or a field of a struct array, to `contents` if all its cells are arrays."""
    if cells and all(isinstance(cell, xr.Variable) for cell in cells):
        if all(cell.dtype.kind == "U" and cell.size == 1 for cell in cells):
            contents[name] = make_variable(np.array([cell.values.item() for cell in cells]))
        else:
            contents[name] = entry = CellArray(cells)
            entry.row_count = row_count


def _convert_v5_array(value: Any, name: str) -> xr.Variable | None:
    if hasattr(value, "toarray"):
        validate_size(value.shape, name)
        value = value.toarray()
    if isinstance(value, pd.DataFrame):
        numbers = make_variable(value.select_dtypes(["number", "bool"]).to_numpy(float))
        numbers.attrs["table"] = value
        return numbers
    if isinstance(value, pd.Categorical) or (isinstance(value, np.ndarray) and value.dtype.kind == "T"):
        value = np.array(value.tolist(), str)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufUmM":
        return _squeeze_matlab_array(
            make_variable(np.char.rstrip(value) if value.dtype.kind == "U" else value)
        )
    return None


def _add_v5_variable(contents: Contents, name: str, value: Any) -> None:
    if type(value).__name__ in ("MatlabOpaque", "MatlabOpaqueArray", "MatlabFunction"):  # SciPy's or mat-io's
        contents[name] = _make_object_placeholder()
    elif (array := _convert_v5_array(value, name)) is not None:
        contents[name] = array
    elif isinstance(value, np.ndarray) and value.dtype.names:
        for field in value.dtype.names:
            _add_v5_variable(
                contents, f"{name}/{field}", value[field].item() if value.size == 1 else value[field]
            )
    elif isinstance(value, np.ndarray) and value.dtype == object:
        _add_cell_array(
            contents, name, [_convert_v5_array(cell, name) for cell in value.ravel(order="F")], len(value)
        )


def _wrap_v73_sparse_matrix(group: Any) -> xr.Variable | None:
    """Return a compressed sparse column matrix, which is made dense only when it is read."""
    import scipy.sparse

    if "data" not in group or group["data"].dtype.kind not in "biuf":
        return None
    if not all(is_self_contained(group[name]) for name in ("data", "ir", "jc")):
        return None
    shape = (int(group.attrs["MATLAB_sparse"]), group["jc"].size - 1)

    def read_values(index: tuple) -> np.ndarray:
        validate_size(shape, group.name)
        validate_size([sum(group[name].size for name in ("data", "ir", "jc"))], group.name)
        matrix = scipy.sparse.csc_array(tuple(group[name][:] for name in ("data", "ir", "jc")), shape)
        matrix.check_format()
        return matrix.toarray()[index]

    return _squeeze_matlab_array(make_variable(make_lazy_array(shape, group["data"].dtype, read_values)))


def _convert_v73_array(item: Any, path: Path) -> xr.Variable | None:
    import h5py

    if "MATLAB_sparse" in item.attrs:
        return _wrap_v73_sparse_matrix(item)
    if not isinstance(item, h5py.Dataset) or not is_self_contained(item) or item.dtype.kind not in "biuf":
        return None
    if item.attrs.get("MATLAB_empty"):
        return make_variable(np.empty(0))
    if "MATLAB_object_decode" in item.attrs:
        return None
    array = wrap_hdf5_dataset(item, path).T  # MATLAB is column-major
    if item.attrs.get("MATLAB_class") in (b"char", "char"):
        rows = np.atleast_2d(array.values).astype("<u2")
        return make_variable(np.array([row.tobytes().decode("utf-16-le").rstrip() for row in rows]))
    return _squeeze_matlab_array(array)


def _load_v5_variables(path: Path) -> dict[str, Any]:
    """Return the variables of a MATLAB v5 file, after validating their declared sizes."""
    import scipy.io

    def validate_variables(file: Any) -> None:
        for name, shape, matlab_class in scipy.io.whosmat(file):
            if matlab_class != "sparse":
                validate_declared_size(shape, 8, name, path)
                validate_size(shape, f"{name} in {path.name}")

    try:
        validate_variables(path)
    except TypeError:  # whosmat fails on an object, which has no shape
        with path.open("rb") as file:
            for _, stream in scipy.io.matlab.varmats_from_mat(file):
                with suppress(TypeError):
                    validate_variables(stream)
    with warnings.catch_warnings(action="ignore", category=scipy.io.matlab.MatReadWarning):
        variables = scipy.io.loadmat(path)  # it names every top-level object None, and warns of duplicates
    return {"an object" if name == "None" else name: value for name, value in variables.items()}


def _decode_objects(contents: Contents, path: Path, names: list[str] | None) -> Contents:
    """Return `contents` with the variables `names`, or all, read again with their objects decoded."""
    try:
        matio = import_extra("matio", f"the MATLAB objects in {path.name}")
        with warnings.catch_warnings(action="ignore"):
            variables = matio.load_from_mat(path, variable_names=names)
    except Exception as error:  # the format of objects is undocumented; the plain arrays stay readable
        for name in list_object_arrays(contents):
            contents[name].attrs["error"] = str(error)[:300]  # type: ignore[union-attr]
        return contents
    decoded = {name: entry for name, entry in contents.items() if names and name.split("/")[0] not in names}
    for name, value in variables.items():
        if not name.startswith("__"):
            _add_v5_variable(decoded, name, value)
    return decoded


@contextmanager
def open_matlab_contents(path: Path) -> Iterator[Contents]:
    import h5py
    import scipy.io

    def visit_item(name: str, item: Any) -> None:
        if name.startswith("#") or "MATLAB_sparse" in item.parent.attrs:
            return
        if "MATLAB_object_decode" in item.attrs:
            contents[name] = _make_object_placeholder()
        elif (array := _convert_v73_array(item, path)) is not None:
            contents[name] = array
        elif isinstance(item, h5py.Dataset) and h5py.check_ref_dtype(item.dtype) and item.size <= _MAX_CELLS:
            cells = [_convert_v73_array(item.file[cell], path) for cell in item[()].ravel()]
            _add_cell_array(contents, name, cells, item.shape[-1])

    contents: Contents = {}
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            file.visititems(visit_item)
            if names := sorted({name.split("/")[0] for name in list_object_arrays(contents)}):
                with suppress(WorkbenchError):  # too large to read whole
                    validate_hdf5_datasets(file, path)
                    contents = _decode_objects(contents, path, names)
            yield contents
        return
    try:
        variables = _load_v5_variables(path)
    except (scipy.io.matlab.MatReadError, NotImplementedError, TypeError, IndexError) as error:
        raise WorkbenchError(f"{path.name} is not a readable MATLAB file: {error}") from None
    for name, value in variables.items():
        if not name.startswith("__"):
            _add_v5_variable(contents, name, value)
    yield _decode_objects(contents, path, None) if "__function_workspace__" in variables else contents
