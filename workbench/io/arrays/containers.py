"""List the named arrays of NumPy and HDF5 files, lazily where the format allows."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.validation import validate_size
from workbench.io.directories import reject_repeated_members
from workbench.io.selection import make_lazy_array, validate_declared_size


class CellArray(list[xr.Variable]):
    """A MATLAB cell array, in column-major order."""

    row_count = 1


Contents = dict[str, xr.Variable | CellArray]

_CONVERSION_ADVICE = """If you trust the file and it is a dictionary of arrays, like Algonauts' features:
    features = np.load({path!r}, allow_pickle=True).item()
    with h5py.File("features_{kind}.h5", "w") as file:
        for segment, values in features.items():
            file[f"{{segment}}/{kind}"] = values"""


def list_object_arrays(contents: Contents) -> list[str]:
    """Return the names of pickled arrays, and of MATLAB objects that are not decoded."""
    arrays = {name: entry for name, entry in contents.items() if isinstance(entry, xr.Variable)}
    return [name for name, array in arrays.items() if array.dtype.kind == "O" and array.size > 1]


def make_pickle_error(path: Path, advice: str = "") -> WorkbenchError:
    kind = path.parent.name if path.parent.name in ("visual", "audio", "language") else "values"
    return WorkbenchError(
        f"{path.name} holds pickled objects, which are never opened because they can run code. {advice}"
        + _CONVERSION_ADVICE.format(path=str(path), kind=kind)
    )


def make_variable(values: Any) -> xr.Variable:
    return xr.Variable([f"dim_{axis}" for axis in range(len(values.shape))], values)


def _make_lazy_variable(
    shape: tuple[int, ...], dtype: np.dtype, read_values: Callable, name: str, path: Path
) -> xr.Variable:
    validate_declared_size(shape, dtype.itemsize, name, path)
    native_dtype = dtype.newbyteorder("=")
    return make_variable(
        make_lazy_array(
            shape, native_dtype, lambda index: np.require(read_values(index), native_dtype, ["E", "W", "O"])
        )
    )


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return shape, dtype


def open_npy_array(path: Path) -> xr.Variable:
    with path.open("rb") as stream:
        shape, dtype = _read_npy_header(stream)
    if dtype.hasobject:
        raise make_pickle_error(path)
    return _make_lazy_variable(
        shape, dtype, lambda index: np.load(path, "r", allow_pickle=False)[index], "the array", path
    )


@contextmanager
def open_npy_contents(path: Path) -> Iterator[Contents]:
    array = open_npy_array(path)
    fields = array.dtype.names or ()
    yield {name: make_variable(array.values[name]) for name in fields} or {path.stem: array}


@contextmanager
def open_npz_contents(path: Path) -> Iterator[Contents]:
    """Yield the archive's arrays. Pickled arrays are listed, but reading one raises."""

    def read_member(member: str, shape: tuple[int, ...], itemsize: int, index: tuple) -> np.ndarray:
        validate_size(shape, f"{member}, which can only be read whole from {path.name},", itemsize)
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)[index]

    with zipfile.ZipFile(path) as archive:
        reject_repeated_members(archive, path.name)
        contents: dict[str, Any] = {}
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as stream:
                shape, dtype = _read_npy_header(stream)
            name = member.removesuffix(".npy")
            contents[name] = _make_lazy_variable(
                shape, dtype, partial(read_member, member, shape, dtype.itemsize), name, path
            )
        if contents and all(array.dtype.hasobject for array in contents.values()):
            raise make_pickle_error(path)
        yield contents


def is_self_contained(dataset: Any) -> bool:
    """Return whether an HDF5 dataset has a shape and references no other file."""
    return dataset.shape is not None and not dataset.external and not dataset.is_virtual


def _validate_hdf5_dataset(dataset: Any, path: Path) -> None:
    if Path(dataset.file.filename) != path or not is_self_contained(dataset):
        raise WorkbenchError(f"{dataset.name} in {path.name} is empty or refers to another file")
    validate_declared_size(dataset.shape, dataset.dtype.itemsize, dataset.name, path)
    validate_size(dataset.shape, f"{dataset.name} in {path.name}", dataset.dtype.itemsize)


def read_hdf5_dataset(dataset: Any, path: Path) -> np.ndarray:
    """Return a whole dataset of the file at `path`, after validating its size."""
    _validate_hdf5_dataset(dataset, path)
    return dataset[()]


def validate_hdf5_datasets(file: Any, path: Path) -> None:
    """Raise if a library that reads `file` whole would exceed a limit, or read another file."""
    import h5py

    def visit_link(name: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):
            raise WorkbenchError(f"{name} in {path.name} refers to another file")
        if isinstance(item := file.get(name), h5py.Dataset) and item.shape is not None:
            _validate_hdf5_dataset(item, path)

    file.visititems_links(visit_link)


def wrap_hdf5_dataset(dataset: Any, path: Path) -> xr.Variable:
    import h5py

    if h5py.check_string_dtype(dataset.dtype):
        validate_declared_size(dataset.shape, 8, dataset.name, path)
        return make_variable(np.asarray(dataset.asstr(errors="replace")[()], str))
    array = _make_lazy_variable(dataset.shape, dataset.dtype, dataset.__getitem__, dataset.name, path)
    units = dataset.attrs.get("units", dataset.attrs.get("unit"))
    if isinstance(units, str | bytes):
        array.attrs["units"] = units if isinstance(units, str) else units.decode(errors="replace")
    return array


@contextmanager
def open_hdf5_contents(path: Path) -> Iterator[Contents]:
    """Yield the file's datasets, and its scalar attributes (such as a sampling rate) as owner/name."""
    import h5py

    def visit_item(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and is_self_contained(item):
            contents[name] = wrap_hdf5_dataset(item, path)
        for key in item.attrs:
            if (attribute := item.attrs.get_id(key)).shape in ((), (1,)) and attribute.dtype.kind in "iuf":
                contents.setdefault(f"{name}/{key}".lstrip("/"), make_variable(np.squeeze(item.attrs[key])))

    with h5py.File(path, "r") as file:
        contents: Contents = {}
        visit_item("", file)
        file.visititems(visit_item)
        yield contents
