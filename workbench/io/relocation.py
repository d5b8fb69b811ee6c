"""List the input paths of a result or a run, and find them after a move. It imports nothing slow."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from workbench.core.paths import hash_file, relocate_source
from workbench.io.options import IN_MEMORY, PATH_OPTIONS

INPUTS_DIRECTORY_NAME = "inputs"  # in a run that was exported with its inputs

_MAX_PARENT_LEVELS = 3


def get_option_paths(read_options: Mapping[str, Any]) -> dict[str, str]:
    """Return the read options that name a file or a directory."""
    return {
        name: os.fspath(value)
        for name, value in read_options.items()
        if name in PATH_OPTIONS and isinstance(value, str | os.PathLike) and value != IN_MEMORY
    }


def list_input_paths(data: Any, read_options: Mapping[str, Any]) -> list[str]:
    """Return `data` if it is a path or a name, and the paths among `read_options`."""
    sources = [os.fspath(data)] if isinstance(data, str | os.PathLike) and data else []
    return [*sources, *get_option_paths(read_options).values()]


def list_recorded_inputs(attrs: Mapping[Any, Any]) -> list[str]:
    """Return the input paths in the attributes of a recording, a result or a sweep."""
    paths = list_input_paths(attrs.get("source"), json.loads(attrs.get("read_options", "{}")))
    return [*paths, *json.loads(attrs.get("grid", "{}")).get("data", ())]


def _iterate_candidates(path: Path, directory: Path) -> Iterator[Path]:
    """Yield the existing paths that end like `path`, under `directory`, longest first."""
    candidates = (directory.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
    return filter(os.path.exists, candidates)


def find_moved_input(source: str, directory: Path, digest: str | None = None) -> str:
    """Return the current path of an input of the result in `directory`, or `source` if none is found.

    An exported run's own copy comes first, then `source`, then the neighbours of `directory` that end like
    `source` and have the SHA-256 `digest`, if that is known.
    """
    if not (path := Path(source)).is_absolute():
        return source
    if (directory / "request.json").exists():
        for candidate in _iterate_candidates(path, directory / INPUTS_DIRECTORY_NAME):
            return str(candidate)
    if os.path.lexists(current_path := relocate_source(source)):
        return current_path
    for base in [directory, *directory.parents][: _MAX_PARENT_LEVELS + 1]:
        for candidate in _iterate_candidates(path, base):
            if digest is None or (candidate.is_file() and hash_file(candidate) == digest):
                return str(candidate)
    return source


def relocate_inputs(attrs: Mapping[Any, Any], directory: Path) -> dict[str, str]:
    """Return a result's `source` and `read_options`, with the paths that its inputs now have."""
    manifest, options = (json.loads(attrs.get(name, "{}")) for name in ("manifest", "read_options"))

    def find_path(path: str) -> str:
        return find_moved_input(path, directory, manifest.get(path))

    moved = {name: new for name, old in get_option_paths(options).items() if (new := find_path(old)) != old}
    changes = {"source": find_path(attrs["source"])} if attrs.get("source") else {}
    return changes | ({"read_options": json.dumps(options | moved)} if moved else {})
