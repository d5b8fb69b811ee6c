"""DeepLabCut's HDF5 files, which pandas writes. PyTables is not used: it unpickles any attribute."""

import io
import pickle
import pickletools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import h5py
import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.io.arrays.containers import read_hdf5_dataset
from workbench.io.options import ReadOptions
from workbench.io.tables.reader import convert_dataframe


class _LiteralUnpickler(pickle.Unpickler):
    """Builds lists, tuples, text and numbers. It resolves no class or function, so it can call none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"its column names are pickled with {module}.{name}, which could run code")


def _parse_literal(content: bytes) -> Any:
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):  # it would size the memo table
            raise ValueError("its column names are corrupt")
    return _LiteralUnpickler(io.BytesIO(content), encoding="utf-8").load()


def find_pose_table(file: h5py.File) -> h5py.Group | None:
    """Return the DataFrame, in pandas' table or fixed format, that has a column level called coords."""
    for group in (file[name] for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)):
        if "pandas_type" in group.attrs:
            levels = [group[name].attrs.get("name", b"") for name in group if name.startswith("axis0_level")]
            if b"coords" in levels or b"coords" in bytes(group.attrs.get("info", b"")):
                return group
    return None


def _read_blocks(group: h5py.Group, path: Path) -> tuple[np.ndarray, list[tuple[np.ndarray, list[Any]]]]:
    """Return the row index, and the values and column labels of each block of one dtype."""
    if "table" in group:
        rows, attrs = read_hdf5_dataset(group["table"], path), group["table"].attrs
        blocks = [
            (rows[name], _parse_literal(attrs[f"{name}_kind"])) for name in (rows.dtype.names or ())[1:]
        ]
        return rows["index"], blocks

    def read_labels(axis: str) -> list[Any]:
        levels = [
            np.char.decode(read_hdf5_dataset(group[f"{axis}_level{level}"], path), "utf-8")[
                read_hdf5_dataset(group[f"{axis}_label{level}"], path)
            ]
            for level in range(group.attrs[f"{axis}_nlevels"])
        ]
        return list(zip(*levels, strict=True))

    blocks = [
        (read_hdf5_dataset(group[f"block{index}_values"], path), read_labels(f"block{index}_items"))
        for index in range(group.attrs["nblocks"])
    ]
    return read_hdf5_dataset(group["axis1"], path), blocks


@contextmanager
def open_deeplabcut(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    with h5py.File(path, "r") as file:
        index, blocks = _read_blocks(find_pose_table(file), path)
    if index.dtype.kind not in "iuf":
        raise WorkbenchError(f"the rows of {path.name} are labelled images, not the frames of a video")
    frame = pd.concat(
        [
            pd.DataFrame(values, index, pd.MultiIndex.from_tuples(labels), copy=False)
            for values, labels in blocks
        ],
        axis=1,
    )
    frame.columns = frame.columns.set_names("coords", level=-1)
    yield convert_dataframe(frame.rename_axis("frame"), options, path.name)
