"""Detect the format of a directory, and open a zip archive as the directory that it contains."""

import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.paths import get_workspace_directory, hash_file
from workbench.io.options import ReadOptions
from workbench.io.provenance import add_manifest
from workbench.io.registry import (
    ALGONAUTS_FILE_NAME,
    ALGONAUTS_READER,
    PARCELS_READER,
    PHY_READER,
    READERS,
    SUITE2P_READER,
    TEXT_SUFFIXES,
    open_path,
    validate_path_exists,
)
from workbench.io.text import decode_file

MAX_FILES = 200_000
MAX_UNPACKED_BYTES = 20 * 10**9

_PHY_FILE_NAMES = ("spike_times.npy", "spike_clusters.npy", "spike_templates.npy")
_MAX_COMPRESSION_RATIO = 200  # real recordings shrink by far less than this
_MAX_NOTE_BYTES = 2**16
_SIDE_FILE_NAME = re.compile(r"readme|notes?|licen[cs]e|changes|changelog|log|metadata", re.IGNORECASE)
_NUMERIC_ROW = re.compile(r"^\W*(\d|nan|n/a)|\d[\s,;]+-?[\d.]", re.IGNORECASE)
_IGNORED_NAME = re.compile(r"\..*|__MACOSX|sourcedata|code|logs?")


def list_files(directory: Path) -> list[Path]:
    """Return the files and symbolic links under `directory`, recursively, except hidden ones."""
    files: list[Path] = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not _IGNORED_NAME.fullmatch(name)]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_FILES:
            raise WorkbenchError(
                f"{directory} holds more than the limit of {MAX_FILES:,} files; open a subdirectory"
            )
    return sorted(files)


def is_side_file(path: Path) -> bool:
    """Return whether a text file holds notes or settings: by its name, or because it is mostly words."""
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return False
    if _SIDE_FILE_NAME.fullmatch(path.stem):
        return True
    if path.suffix.lower() != ".txt" or not path.is_file() or path.stat().st_size > _MAX_NOTE_BYTES:
        return False
    lines = [line for line in str(decode_file(path).unicode_markup).splitlines() if line.strip()]
    return sum(bool(_NUMERIC_ROW.search(line)) for line in lines) < len(lines) / 2


def find_first_file(directory: Path, *names: str) -> Path | None:
    """Return the path of the first of `names` that exists in `directory`, or None."""
    for path in (directory / name for name in names):
        if os.path.lexists(path):
            validate_path_exists(path)
            return path
    return None


def _detect_format(directory: Path) -> tuple[str, Path]:
    """Return the reader's import name, and the subdirectory or file that it should open."""
    if find_first_file(directory, *_PHY_FILE_NAMES):
        return PHY_READER, directory
    files = list_files(directory)
    if any(ALGONAUTS_FILE_NAME.fullmatch(path.name) for path in files):
        return ALGONAUTS_READER, directory
    readers = {path.parent: PHY_READER for path in files if path.name in _PHY_FILE_NAMES}
    for plane in (path.parent for path in files if path.name == "F.npy"):
        is_plane = plane != directory and re.fullmatch(r"plane\d+|combined", plane.name)
        readers[plane.parent if is_plane else plane] = SUITE2P_READER
    if len(readers) > 1:
        subdirectories = format_name_list(path.relative_to(directory) for path in readers)
        raise WorkbenchError(
            f"{directory.name} holds several recordings, in {subdirectories}; open one of them"
        )
    if readers:
        return next((name, path) for path, name in readers.items())
    readable = [path for path in files if path.suffix.lower() in READERS and not is_side_file(path)]
    if len(readable) == 1 and (suffix := readable[0].suffix.lower()) not in (*TEXT_SUFFIXES, ".zip"):
        return READERS[suffix], readable[0]
    return PARCELS_READER, directory


@contextmanager
def open_directory(directory: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    reader_name, data_path = _detect_format(directory)
    with resolve_name(reader_name)(data_path, options) as dataset:
        yield (add_manifest(dataset, [data_path]) if data_path.is_file() else dataset)


def reject_repeated_members(archive: zipfile.ZipFile, source: str) -> None:
    """Raise if members with different contents would be extracted to one path."""
    checksums: dict[str, int] = {}
    for member in archive.infolist():
        name = "/".join(part for part in member.filename.split("/") if part not in ("", ".", ".."))
        if checksums.setdefault(name, member.CRC) != member.CRC:
            raise WorkbenchError(
                f"{source} holds more than one file called {name}; create it again with distinct names"
            )


def extract_archive(path: Path) -> Path:
    """Extract to the workspace and return the directory. It persists, because lazy readers reopen files."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        size = sum(member.file_size for member in members)
        max_bytes = min(MAX_UNPACKED_BYTES, max(2**28, _MAX_COMPRESSION_RATIO * path.stat().st_size))
        if size > max_bytes or len(members) > MAX_FILES:
            raise WorkbenchError(
                f"{path.name} unpacks to {len(members):,} files and {size / 1e9:.1f} GB, beyond the limit "
                "for an archive of its size; unpack it, and open the directory"
            )
        if any(member.flag_bits & 1 for member in members):
            raise WorkbenchError(f"{path.name} has a password; unpack it, and open the directory")
        reject_repeated_members(archive, path.name)
        directory = get_workspace_directory("unpacked", hash_file(path)[:32]) / (
            path.stem.strip(".") or "archive"
        )
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                contents = Path(temporary_directory, "contents")
                contents.mkdir()
                archive.extractall(contents)  # sanitises absolute paths and `..`
                if not directory.exists():
                    contents.rename(directory)
    return directory


@contextmanager
def open_zip(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    root = extract_archive(path)
    while len(entries := [entry for entry in root.iterdir() if not _IGNORED_NAME.fullmatch(entry.name)]) == 1:
        if (root := entries[0]).is_file():
            break
    if root.suffix.lower() == ".zip":
        raise WorkbenchError(f"{path.name} holds only another archive; open that one")
    with open_path(root, options) as dataset:
        yield dataset
