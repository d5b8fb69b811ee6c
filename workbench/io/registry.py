"""Map paths to readers. A reader's module is imported on first use.

A reader is a context manager, ``reader(path, options)``, that yields a Dataset with a ``signal``. The caller
selects channels and times and loads the values inside the block, so they may be lazy. Other packages add
readers in the entry-point group ``workbench.readers``, named by the suffix without its dot.
"""

import csv
import pickle
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.io.options import ReadOptions

Reader = Callable[[Path, ReadOptions], AbstractContextManager[xr.Dataset]]

ENTRY_POINT_GROUP = "workbench.readers"
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".1d")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
EEG_SUFFIXES = (".edf", ".bdf", ".fif", ".set")
READERS = {
    **dict.fromkeys(TEXT_SUFFIXES, "workbench.io.tables.reader:open_text_table"),
    **dict.fromkeys(WORKBOOK_SUFFIXES, "workbench.io.tables.excel:open_workbook"),
    **dict.fromkeys((".npy", ".npz", ".mat"), "workbench.io.arrays.reader:open_arrays"),
    **dict.fromkeys((".h5", ".hdf5"), "workbench.io.arrays.reader:open_hdf5"),
    **dict.fromkeys(EEG_SUFFIXES, "workbench.io.eeg:open_eeg"),
    ".slp": "workbench.io.poses.sleap:open_labels",
    ".nc": "workbench.io.netcdf:open_netcdf",
    ".nwb": "workbench.io.nwb.reader:open_nwb",
    ".zip": "workbench.io.directories:open_zip",
}
ALGONAUTS_READER = "workbench.io.fmri.algonauts:open_algonauts"
PARCELS_READER = "workbench.io.fmri.parcels:open_parcels"
PHY_READER = "workbench.io.phy:open_phy"
SUITE2P_READER = "workbench.io.suite2p:open_suite2p"
ALGONAUTS_FILE_NAME = re.compile(r"(sub-[A-Za-z0-9]+)_task-([A-Za-z0-9]+)_.*atlas-Schaefer18_.*_bold\.h5")

_DIRECTORY_READER = "workbench.io.directories:open_directory"
# These take precedence over the suffix.
_READERS_BY_FILE_NAME = {
    ALGONAUTS_FILE_NAME: ALGONAUTS_READER,
    re.compile(r"sub-.*_timeseries\.tsv"): PARCELS_READER,  # XCP-D
}
# Files that cannot be read correctly alone: the reader of their directory, and the siblings that identify it.
_READERS_BY_SIBLINGS = {
    "spike_times.npy": (PHY_READER, ("spike_clusters.npy",)),
    **dict.fromkeys(
        ("F.npy", "Fneu.npy", "spks.npy", "F_chan2.npy"), (SUITE2P_READER, ("F.npy", "iscell.npy"))
    ),
}
# What the parsing libraries raise on truncated or corrupt files.
_PARSE_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    RuntimeError,
    EOFError,
    OverflowError,
    SyntaxError,
    tokenize.TokenError,
    csv.Error,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
)


def validate_path_exists(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise WorkbenchError(f"{path.name} is a link to a file not yet downloaded; run `datalad get {path}`")
    if not path.exists():
        raise WorkbenchError(f"there is no file {path}")


def find_readers() -> dict[str, str]:
    """Return every reader's import name by suffix. A plugin cannot replace a built-in reader."""
    return {
        f".{entry.name.lower()}": entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)
    } | READERS


def _choose_reader(path: Path) -> str:
    """Return the import name of the reader for `path`."""
    if path.is_dir():
        return _DIRECTORY_READER
    for pattern, reader_name in _READERS_BY_FILE_NAME.items():
        if pattern.fullmatch(path.name):
            return reader_name
    if path.name in _READERS_BY_SIBLINGS:
        reader_name, siblings = _READERS_BY_SIBLINGS[path.name]
        if all(path.with_name(name).exists() for name in siblings):
            return reader_name
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        raise WorkbenchError(
            f"{path.name} is a pickle, which can run code when opened; save its arrays as .npz"
        )
    reader_name = READERS.get(suffix) or find_readers().get(suffix, "")  # scanning entry points is slow
    if not reader_name or not path.is_file():
        suffixes = ", ".join(sorted(find_readers()))
        raise WorkbenchError(f"{path.name} is not a kind of file that can be read; use {suffixes}")
    return reader_name


def _import_reader(path: Path) -> Reader:
    reader_name = _choose_reader(path)
    try:
        return resolve_name(reader_name)
    except Exception as error:  # a plugin's module can raise anything
        raise WorkbenchError(
            f"the reader of {path.name} ({reader_name}) failed to import: {error!r}"
        ) from error


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Validate that `path` exists, and raise the block's parsing errors as `WorkbenchError`."""
    validate_path_exists(path)
    try:
        yield
    except WorkbenchError:
        raise
    except _PARSE_ERRORS as error:
        raise WorkbenchError(f"{path.name} could not be read: {str(error).strip()[:300]}") from error


@contextmanager
def open_path(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    """Yield the contents of a file or directory. Lazy values are readable until the block ends."""
    with translate_parse_errors(path), _import_reader(path)(path, options) as dataset:
        yield dataset
