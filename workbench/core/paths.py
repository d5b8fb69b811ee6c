"""Locations of the bundled files and the workspace, file hashes, and atomic writes."""

import contextlib
import hashlib
import itertools
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

import platformdirs

from workbench.core.errors import WorkbenchError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
RUN_INPUT_NAME = "input.nc"  # the source of a run whose data came from memory
PARTIAL_FILE_PATTERN = ".*.partial*"  # the temporary files of `write_atomically`
_SHAREABLE_DIRECTORIES = ("cache", "data", "queue")  # these hold none of the user's data

_partial_paths: set[Path] = set()  # those that this process is writing


def get_bundled_directory(name: str) -> Path:
    """Return `data`, `notebooks` or `dashboards`: inside the package in a wheel, beside it in a clone."""
    root = PACKAGE_DIRECTORY / "_bundled"
    return (root if root.is_dir() else PACKAGE_DIRECTORY.parent) / name


def get_workspace_path() -> Path:
    """Return the absolute path of the workspace, which may not exist."""
    home = os.environ.get("WORKBENCH_HOME") or platformdirs.user_data_path("neuro-workbench")
    return Path(home).expanduser().resolve()


def get_workspace_directory(*parts: str) -> Path:
    """Return a directory under WORKBENCH_HOME, and create it if necessary.

    A top-level directory that holds the user's data is made private, whatever the workspace's own mode.
    """
    home = get_workspace_path()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if parts and parts[0] not in _SHAREABLE_DIRECTORIES:
        (private_directory := home / parts[0]).mkdir(mode=0o700, exist_ok=True)
        if (mode := private_directory.stat().st_mode) & 0o077:
            with contextlib.suppress(OSError):  # it has another owner, or its file system is read-only
                private_directory.chmod(stat.S_IMODE(mode) & ~0o077)
    directory = home.joinpath(*parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def relocate_source(source: str) -> str:
    """Return `source`, or its current path if it is a run's input or an upload in a moved workspace."""
    path = Path(source)
    if not path.is_absolute() or path.parent.parent.name not in ("runs", "uploads") or os.path.lexists(path):
        return source
    moved_path = get_workspace_path().joinpath(*path.parts[-3:])
    return str(moved_path) if moved_path.exists() else source


@lru_cache(maxsize=10_000)
def _compute_sha256(path: Path, _file_state: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file, cached until the file changes."""
    status = path.stat()
    return _compute_sha256(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def find_unused_path(stem: str, suffix: str, *companion_suffixes: str) -> Path:
    """Return the first of `stem.suffix`, `stem-2.suffix` and so on that is unused, with every suffix."""
    stems = (f"{stem}-{count}" if count > 1 else stem for count in itertools.count(1))
    suffixes = suffix, *companion_suffixes
    return next(Path(name + suffix) for name in stems if not any(os.path.lexists(name + s) for s in suffixes))


def validate_output_path(
    path: str | os.PathLike[str], source: str | os.PathLike[str] | None = None, *, suffix: str | None = None
) -> Path:
    """Return `path` expanded. Raise if it cannot be written, or if it is the input, `source`."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise WorkbenchError(f"{target} is a directory; give a file name")
    if not target.parent.is_dir():
        raise WorkbenchError(f"the directory {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise WorkbenchError(f"the directory {target.parent.absolute()} is read-only; save to another")
    source_path = Path(source).expanduser() if source else None
    if source_path and target.exists() and source_path.exists() and target.samefile(source_path):
        raise WorkbenchError(f"{target} is the input; choose another name for the output")
    if suffix and target.suffix.lower() != suffix:
        raise WorkbenchError(f"{target.name} must end in {suffix}")
    return target


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the group and mode. If the group cannot be kept, the group's permissions are dropped."""
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    if status.st_gid != destination.stat().st_gid:
        try:
            os.chown(destination, -1, status.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    with contextlib.suppress(OSError):  # some file systems have no modes
        destination.chmod(mode)


@contextlib.contextmanager
def write_atomically(
    path: str | os.PathLike[str], claim_path: Callable[[], Path] | None = None
) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` only if the block succeeds.

    A replaced file keeps its permissions. `claim_path` is called just before the rename, and returns the
    final path or raises.
    """
    target = validate_output_path(path)
    temporary_path = target.with_name(f".{secrets.token_hex(6)}.partial{target.suffix}")
    _partial_paths.add(temporary_path)
    try:
        if is_replacement := target.exists():
            temporary_path.touch(mode=0o600)  # the target may be private
        yield temporary_path
        if is_replacement:
            with contextlib.suppress(FileNotFoundError):
                _copy_permissions(target, temporary_path)
        temporary_path.replace(claim_path() if claim_path else target)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise WorkbenchError(f"could not write {target}: {reason}") from error
    finally:
        temporary_path.unlink(missing_ok=True)
        _partial_paths.discard(temporary_path)


def remove_partial_files() -> None:
    """Remove the temporary files of unfinished `write_atomically` blocks, before the process ends."""
    for path in list(_partial_paths):
        path.unlink(missing_ok=True)
