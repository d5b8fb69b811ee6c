"""netCDF files, which hold both recordings and results."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import H5NetCDFStore
from xarray.backends.locks import HDF5_LOCK

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.paths import relocate_source, write_atomically
from workbench.core.recording import AUXILIARY_AXES
from workbench.core.results import is_result, is_sweep
from workbench.core.validation import validate_size
from workbench.io.checksum import append_checksum, verify_checksum
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.selection import validate_declared_size

_SAMPLE_VALUES = 4096
_CHUNK_BYTES = 2**20
_MAX_VERIFIED_RECORDING_BYTES = 2**30  # a larger recording is read in part, and a checksum needs every byte


@contextmanager
def _open_lazily(path: Path) -> Iterator[xr.Dataset]:
    """Yield the file's Dataset with only its coordinates loaded, after verifying its checksum."""
    if is_verified := path.stat().st_size <= _MAX_VERIFIED_RECORDING_BYTES:
        verify_checksum(path)
    try:
        stored = xr.open_dataset(path, decode_timedelta=False, create_default_indexes=False, cache=False)
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"{path.name} is not a readable netCDF file") from error
    with stored:
        if is_result(stored) and not is_verified:
            verify_checksum(path)
        for name, variable in stored.variables.items():
            validate_declared_size(variable.shape, variable.dtype.itemsize, str(name), path)
            if name in stored.coords:
                validate_size(variable.shape, f"{name} in {path.name}")
        dataset = xr.Dataset(stored.variables, attrs=stored.attrs).set_coords(stored.coords)
        for variable in dataset.variables.values():
            variable.encoding = {}
        yield dataset


def read_netcdf(path: Path) -> xr.Dataset:
    """Return the whole file as a Dataset in memory."""
    with _open_lazily(path) as dataset:
        for name, variable in dataset.variables.items():
            validate_size(variable.shape, f"{name} in {path.name}", variable.dtype.itemsize)
        try:
            return dataset.load()
        except (OSError, ValueError) as error:
            raise WorkbenchError(f"{path.name} is not a readable netCDF file") from error


def get_dataset_kind(dataset: xr.Dataset) -> str:
    """Return the kind of `dataset`. An output replaces only a file of the same kind."""
    if is_result(dataset):
        return "sweep" if is_sweep(dataset) else "result"
    if "model_format" in dataset.attrs:
        return "model"
    if "signal" in dataset:
        return "recording"
    return f"dataset of {', '.join(sorted(map(str, dataset.data_vars))) or 'no variables'}"


def read_dataset_kind(path: Path) -> str:
    with _open_lazily(path) as dataset:
        return get_dataset_kind(dataset)


def read_attributes(path: Path) -> dict[str, Any]:
    with _open_lazily(path) as dataset:
        return dataset.attrs


def choose_variable(dataset: xr.Dataset, options: ReadOptions, source: str) -> xr.Dataset:
    """Return `dataset` with `options.variable`, or its only candidate variable, renamed to `signal`."""
    name = options.variable
    if name is None:
        if "signal" in dataset:
            return dataset
        candidates = {
            key: variable
            for key, variable in dataset.data_vars.items()
            if variable.ndim and key not in (*AUXILIARY_AXES, "length")
        }
        if len(candidates) != 1:
            description = (
                format_name_list(f"{key} {variable.shape}" for key, variable in candidates.items())
                or "no arrays"
            )
            raise WorkbenchError(
                f"{source} holds {description}, and nothing called 'signal'; choose with variable="
            )
        name = next(iter(candidates))
    if name not in dataset.data_vars:
        raise make_option_error("variable", name, "variable", dataset.data_vars)
    if name == "signal":
        return dataset
    selected = dataset[
        [name, *(key for key in (*AUXILIARY_AXES, "length") if key in dataset and key != name)]
    ]
    if name in AUXILIARY_AXES and AUXILIARY_AXES[name] in selected.dims:
        selected = selected.drop_vars("channel", errors="ignore").rename({AUXILIARY_AXES[name]: "channel"})
    return selected.rename({name: "signal"})


@contextmanager
def open_netcdf(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    with _open_lazily(path) as dataset:
        if is_result(dataset) and isinstance(source := dataset.attrs.get("source"), str):
            dataset.attrs["source"] = relocate_source(source)
        yield dataset if "format_version" in dataset.attrs else choose_variable(dataset, options, path.name)


def _choose_chunk_shape(variable: xr.Variable) -> tuple[int, ...]:
    chunks, remaining_values = [], _CHUNK_BYTES // variable.dtype.itemsize
    for length in reversed(variable.shape):
        chunk_count = -(-length // max(remaining_values, 1))
        chunks.append(-(-length // chunk_count))
        remaining_values //= chunks[-1]
    return tuple(chunks[::-1])


def _choose_compression(variable: xr.Variable) -> dict[str, Any]:
    """Return a lossless netCDF encoding, or none if a sample of `variable` shrinks by less than 30%."""
    if variable.dtype.kind not in "biuf" or variable.nbytes < 2**15 or variable.chunks:
        return {}
    values = variable.values
    starts = np.linspace(0, max(values.size - _SAMPLE_VALUES, 0), 1 + min(values.size // 2**16, 3), dtype=int)
    sample = np.concatenate([values.flat[start : start + _SAMPLE_VALUES] for start in starts])
    value_bytes = sample.view(np.uint8).reshape(len(sample), -1)
    plain_size, shuffled_size = (
        len(zlib.compress(order.tobytes(), 1)) for order in (value_bytes, value_bytes.T)
    )
    if min(plain_size, shuffled_size) > 0.7 * sample.nbytes:
        return {}
    return {
        "zlib": True,
        "complevel": 1,
        "shuffle": shuffled_size < plain_size,
        "chunksizes": _choose_chunk_shape(variable),
    }


def dump_netcdf(dataset: xr.Dataset, path: Path) -> None:
    """Write `dataset` and its checksum directly to `path`."""
    encoding = {name: _choose_compression(variable) for name, variable in dataset.variables.items()}
    if dataset.nbytes > _MAX_VERIFIED_RECORDING_BYTES // 2:  # HDF5 then verifies each chunk that it reads
        for name, variable in dataset.variables.items():
            if variable.dtype.kind in "biuf" and variable.size > 1:
                encoding[name] |= {"fletcher32": True, "chunksizes": _choose_chunk_shape(variable)}
    if any(variable.chunks for variable in dataset.variables.values()):  # it may not fit in memory
        dataset.to_netcdf(path, engine="h5netcdf", encoding=encoding)
    else:  # HDF5 crashes the process after a write has failed, so it writes to memory
        # `to_netcdf` would import dask.distributed, only to choose this lock.
        with H5NetCDFStore.open(buffer := io.BytesIO(), "w", lock=HDF5_LOCK) as store:
            dataset.dump_to_store(store, encoding=encoding)
        path.write_bytes(buffer.getbuffer())
    append_checksum(path)


def write_netcdf(dataset: xr.Dataset, path: Path) -> None:
    """Write `dataset` and its checksum to `path` atomically, replacing any file there."""
    with write_atomically(path) as temporary_path:
        dump_netcdf(dataset, temporary_path)
