"""A hash of the code and bundled data on which a study's results depend."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from workbench.core.paths import PACKAGE_DIRECTORY, get_bundled_directory, hash_file
from workbench.core.registry import ENTRY_POINT_GROUP
from workbench.core.study import Study

# The workbench's directories that affect no result. Bundled data are hashed separately.
_PRESENTATION_DIRECTORIES = frozenset(["app", "commands", "plotting", "views", "_bundled"])


def _get_run_package(study: Study) -> str:
    """Return the top-level package of `study.run`, without importing a deferred one."""
    run = vars(study)["run"]
    module = run.partition(":")[0] if isinstance(run, str) else getattr(run, "__module__", None) or ""
    return module.partition(".")[0]


def is_builtin(study: Study) -> bool:
    return _get_run_package(study) == "workbench"


def _find_plugin_paths(study: Study) -> Iterator[Path]:
    """Yield the package directories or module files of the study's entry point, settings and `run`."""
    modules = [entry.module for entry in entry_points(group=ENTRY_POINT_GROUP, name=study.name)]
    modules += [study.settings.__module__, _get_run_package(study)]
    for package in sorted({module.partition(".")[0] for module in modules} - {"workbench"}):
        with contextlib.suppress(ValueError):  # a script's `__main__` has no spec
            if spec := find_spec(package):
                yield from map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))


def _hash_files(root: Path, excluded_directories: frozenset[str] = frozenset()) -> dict[str, str]:
    """Return the hash of `root`, or of each file under it, by relative path."""
    excluded = excluded_directories | {"__pycache__"}
    return {
        path.relative_to(root).as_posix(): hash_file(path)
        for path in [root, *root.rglob("*")]
        if excluded.isdisjoint(path.relative_to(root).parts) and path.is_file()
    }


@cache
def hash_study_source(study: Study) -> str:
    """Return a hash of the workbench, its bundled data and a plugin's package, computed once per process."""
    hashes = [
        _hash_files(PACKAGE_DIRECTORY, _PRESENTATION_DIRECTORIES),
        _hash_files(get_bundled_directory("data")),
        *map(_hash_files, _find_plugin_paths(study)),
    ]
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()
