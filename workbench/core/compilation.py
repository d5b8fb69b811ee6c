"""numba compilation, with a disk cache that a change to any callee invalidates."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache, IndexDataCacheFile

_FROM_IMPORT = re.compile(rb"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def _find_imported_files(source: bytes, source_root: Path) -> list[Path]:
    """Return the files under `source_root` that `source` imports with `from ... import` at module level."""
    candidates = []
    for module, names in _FROM_IMPORT.findall(source):
        path = source_root.joinpath(*module.decode().split("."))
        candidates += [path, *(path / name for name in re.findall(r"\w+", names.decode()))]
    return [file for path in candidates if (file := path.with_suffix(".py")).is_file()]


@cache
def _read_module(path: Path, source_root: Path) -> tuple[bytes, list[Path]]:
    source = path.read_bytes()
    return hashlib.sha256(source).digest(), _find_imported_files(source, source_root)


def hash_module_sources(path: Path, source_root: Path) -> str:
    """Return a hash of the module at `path` and of every module that it imports, directly or not."""
    digests: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()) not in digests:
            digests[file], imported_files = _read_module(file, source_root)
            pending += imported_files
    return hashlib.sha256(b"".join(sorted(digests.values()))).hexdigest()


class _DependencyCache(FunctionCache):
    """numba stamps a cache entry with the function's own file, so a caller would keep a stale callee."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        path = Path(function.__code__.co_filename)
        source_stamp = hash_module_sources(path, path.parents[function.__module__.count(".")])
        self._cache_file = IndexDataCacheFile(self._cache_path, self._impl.filename_base, source_stamp)


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a `numba.njit` decorator whose functions release the GIL and are cached on disk."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(function, **({"nogil": True} | options))
        if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function itself
            dispatcher._cache = _DependencyCache(function)
        return dispatcher

    return decorate
